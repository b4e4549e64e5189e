"""The console and the log files."""

import os
import pty
import re
import select
import subprocess

import pytest
from launching import sh, wait_until

BOTH = sh("echo out $RANK; echo err $RANK >&2")


def lines(text):
    return sorted(text.splitlines())


def test_each_stream_goes_tagged_to_the_console_and_plain_to_the_log(run, tmp_path):
    launcher = run("--nproc=2", *BOTH)
    assert lines(launcher.out) == ["[rank 0] out 0", "[rank 1] out 1"]
    assert lines(launcher.err) == ["[rank 0] err 0", "[rank 1] err 1"]
    assert lines((tmp_path / "log/workerlog.1").read_text()) == ["err 1", "out 1"]


def test_lines_written_in_pieces_stay_whole(run):
    script = "for i in $(seq 2000); do printf a$RANK; printf b$RANK; echo c$RANK; done; printf end"
    counted = lines(run("--nproc=3", *sh(script)).out)
    assert counted == sorted(
        f"[rank {r}] {text}" for r in range(3) for text in [f"a{r}b{r}c{r}"] * 2000 + ["end"]
    )


def test_logs_are_appended_unless_overwritten_and_a_restart_keeps_them(run, tmp_path):
    for flags, expected in [([], 2), ([], 4), (["--log_overwrite=true"], 2)]:
        run(*flags, "--max-restarts=1", *sh("echo x; exit 1"), code=1)
        assert (tmp_path / "log/workerlog.0").read_text() == "x\n" * expected


def test_torchruns_redirects_tees_filters_and_prefixes(run, tmp_path):
    flags = ["-r", "0:1", "-t1:3", "--local-ranks-filter=0,1", "--duplicate-stderr-filters=r 1,x"]
    launcher = run("--nproc=3", *flags, *BOTH)
    assert (lines(launcher.out), lines(launcher.err)) == (
        ["[default1]:out 1"],
        ["[default1]:err 1", "[rank 0] err 0"],
    )
    own = tmp_path / "log/convoy"
    files = {str(path.relative_to(own)): path.read_text() for path in own.rglob("*.log")}
    assert files == {
        "0/stdout.log": "out 0\n",
        "1/stdout.log": "out 1\n",
        "1/stderr.log": "err 1\n",
        "filtered_stderr.log": "[default1]:err 1\n",
    }
    assert (
        run("--role=w", "--log-line-prefix-template=${role_name}-${rank}> ", *BOTH).out
        == "w-0> out 0\n"
    )


def test_secrets_of_the_environment_are_never_written(run, tmp_path):
    secrets = {
        "CONVOY_TOKEN": "t0ken-value",
        "AWS_SECRET_ACCESS_KEY": "k3y-value",
        "DSN": "db-value",
    }
    arguments = ["--log-level=debug", *sh("exit 1"), "--key=k3y-value"]
    launcher, dry = run(*arguments, env=secrets, code=1), run("--dry-run", *arguments, env=secrets)
    written = "".join(p.read_text() for p in tmp_path.glob("log/**/*") if p.is_file())
    assert "--key=[secret]" in written
    assert "-value" not in written + launcher.err + dry.out


def test_a_secret_does_not_show_where_a_long_line_is_cut(run, tmp_path):
    run(*sh("printf '%490s%s' . $API_KEY; exit 1"), env={"API_KEY": "beginning-and-end"}, code=1)
    events = "".join(path.read_text() for path in tmp_path.glob("log/convoy/events.*"))
    assert (".[secret]" in events, "beginning" in events) == (True, False)


def test_a_full_disk_does_not_stop_training(run, tmp_path):
    (tmp_path / "log").mkdir()
    (tmp_path / "log/workerlog.0").symlink_to("/dev/full")
    launcher = run("seq", "300000")
    assert launcher.out.endswith("[rank 0] 300000\n")
    assert launcher.err.count("No space left on device") == 1


def test_a_log_directory_that_cannot_be_made_is_an_error(run):
    assert "cannot make the log directory" in run("--log-dir=/dev/null/x", "true", code=2).err


def test_a_console_that_nobody_reads_does_not_stop_training(launch, tmp_path):
    launcher = launch(*sh("seq 4000000; touch done"), stdout=subprocess.PIPE)
    wait_until((tmp_path / "done").exists)
    with launcher.process.stdout as console:
        shown = console.read().decode()
    launcher.finish()
    assert "the console was too slow" in shown
    assert all(re.fullmatch(r"\[rank 0\] \d+|convoy: .*", line) for line in shown.splitlines())
    assert (tmp_path / "log/workerlog.0").read_text().count("\n") == 4000000


def test_a_console_that_is_closed_does_not_stop_training(launch, tmp_path):
    launcher = launch("seq", "300000", stdout=subprocess.PIPE)
    launcher.process.stdout.close()
    launcher.finish()
    assert (tmp_path / "log/workerlog.0").read_text().endswith("\n300000\n")


@pytest.fixture
def terminal(launch):
    ours, theirs = pty.openpty()

    class Terminal:
        shown = ""

        def start(self, *arguments):
            return launch(*arguments, stdin=theirs, stdout=theirs, stderr=theirs)

        def expect(self, text):
            while text not in self.shown:
                assert select.select([ours], [], [], 120)[0], self.shown
                self.shown += os.read(ours, 4096).decode()

        def type(self, text):
            os.write(ours, text.encode())

    yield Terminal()
    os.close(ours)
    os.close(theirs)


def test_a_debugger_works(terminal, tmp_path):
    (tmp_path / "bug.py").write_text(
        "import os\nx = 6\nif os.environ['RANK'] == '1':\n    breakpoint()\nx = 0"
    )
    launcher = terminal.start("--nproc=2", "bug.py")
    terminal.expect("[rank 1] (Pdb) ")
    terminal.type("p x * 7\n")
    terminal.expect("42\r\n[rank 1] (Pdb) ")
    terminal.type("c\n")
    launcher.finish()


def test_a_progress_bar_is_redrawn_in_place(terminal):
    launcher = terminal.start(*sh(r"printf '\r10%%'; read go; printf '\r20%%'; read go"))
    terminal.expect("[rank 0] 10%")
    terminal.type("\n")
    terminal.expect("\r\033[K[rank 0] 20%")
    terminal.type("\n")
    launcher.finish()


def test_secrets_stay_hidden_when_quoted_cut_short_or_inside_a_url(run, tmp_path):
    key = "\n".join(f"key-line-{n}" for n in range(28))
    secrets = {"MY_PRIVATE_KEY": key, "DB_PASS": "it's-hidden", "DB_URL": "pg://me:url-hidden@db"}
    script = sh('echo "$MY_PRIVATE_KEY"; exit 1')
    run(
        *script,
        "it's-hidden",
        secrets["DB_URL"],
        "1000000",
        env={**secrets, "MAX_TOKENS": "100000"},
        code=1,
    )
    pod_log = next(tmp_path.glob("log/default.*")).read_text()
    assert ("-hidden" in pod_log, "key-line" in pod_log, "1000000" in pod_log) == (
        False,
        False,
        True,
    )


def test_dev_null_as_the_log_directory_means_no_logs(run):
    assert run("--log-dir=/dev/null", "true").err == ""
