"""`convoy run --hosts`, with a real sshd on each of three hosts."""

import json
import os
import re
import signal
import subprocess
from pathlib import Path

import pytest
from elastic import WORKER, starts
from launching import CONVOY, DUMP, column, dumps, repeats, sh, wait_until
from ssh_hosts import NAMES, SshHosts
from test_example import EXAMPLES, digest_in

pytestmark = pytest.mark.slow


@pytest.fixture
def cluster(network, tmp_path_factory):
    with SshHosts(network, tmp_path_factory.mktemp("ssh")) as hosts:
        yield hosts


@pytest.fixture
def start(launch, cluster):
    def from_desk(*arguments, hosts="--hosts=a,b,c", env=None, **options):
        return launch(hosts, *arguments, **cluster.from_desk(**env or {}), **options)

    return from_desk


def wait_for_team(job, size, after=0):
    """Waits until all workers of a later generation of that size have started, and returns it."""

    def generation():
        found = [int(entry[0]) for entry in starts(job) if entry[1].endswith(f"/{size}")]
        assert job.process.poll() is None, job.err
        return next((each for each in found if each > after and found.count(each) == size), None)

    return wait_until(generation, lambda: job.out + job.err)


def command_line(pid):
    try:
        return Path(f"/proc/{pid}/cmdline").read_text(errors="replace")
    except (FileNotFoundError, ProcessLookupError):
        return ""


def kill_ssh(cluster, name):
    (ssh,) = [pid for pid in cluster.processes("desk") if f"\0--\0{name}\0" in command_line(pid)]
    os.kill(ssh, signal.SIGKILL)


def test_a_host_file_gives_the_ranks_and_the_workers_of_each_host(start, cluster, tmp_path):
    (tmp_path / "hostfile").write_text("c slots=2\nroot@a port=2222\nb\nb\n")
    job = start(*DUMP, hosts="--hostfile=hostfile").finish()
    workers = dumps(tmp_path)
    assert column(workers, "RANK") == list("01234")
    assert [each["SSH_CONNECTION"].split()[2][-1] for each in workers] == list("33122")
    assert set(column(workers, "MASTER_ADDR")) == {cluster.hosts["c"].address}
    assert len(list(tmp_path.glob("log/hosts/*/workerlog.*"))) == 5
    assert not re.search("Welcome|warning|note", job.out + job.err)
    assert not list(tmp_path.glob("log/convoy/job-*"))
    cluster.wait_until_idle()


def test_arguments_the_directory_and_chosen_variables_arrive_unchanged(start, tmp_path):
    words = ["two words", "it's", '"$HOME"', "$(touch x)", "`id`;*", "", "a\nb\\", "--hosts=z"]
    words += ["größe\udcff", "x" * 100_000]
    real, folder = tmp_path / "real", tmp_path / "it's a $dir"
    real.mkdir()
    folder.symlink_to(real)
    (folder / "show me.py").write_text(
        "import json, os, sys\nprint(json.dumps([sys.argv[1:], dict(os.environ)]))"
    )
    sent = {"PWD": str(folder), "MINE": "a 'b' $c\n", "AWS_X": "", "NCCL_DEBUG": "INFO"}
    flags = "--export=MINE", "--export", "AWS_*", "--log-line-prefix-template=${hostname} "
    job = start(*flags, "show me.py", *words, env={**sent, "OTHER": "1"}, cwd=folder).finish()
    lines = dict(line.split(" ", 1) for line in job.out.splitlines())
    assert sorted(lines) == [f"machine-{name}" for name in NAMES]
    for arguments, variables in map(json.loads, lines.values()):
        assert arguments == words
        assert sent.items() <= variables.items()
        assert "OTHER" not in variables


def test_a_failure_is_reported_once_with_its_traceback(start, cluster, tmp_path):
    (tmp_path / "train.py").write_text(
        "import os, signal\nif os.environ['RANK'] == '1':\n    raise KeyError('lr')\nsignal.pause()"
    )
    job = start("train.py").finish(1)
    report = "the job failed: rank 1 on machine-b (node 1, 10.77.0.2) exited with code 1"
    assert job.err.count(f"convoy: {report}\n    Traceback") == 1, job.err
    assert "\n    KeyError: 'lr'" in job.err
    cluster.wait_until_idle()


def test_the_token_is_on_no_command_line_and_lets_the_user_stop_the_job(start, cluster, tmp_path):
    job = start(*WORKER)
    wait_for_team(job, 3)
    config = Path(re.search(r"--config (\S+)", job.err)[1])
    token = config.with_suffix(".token").read_text().strip()
    assert (len(token), config.with_suffix(".token").stat().st_mode & 0o777) == (64, 0o600)
    commands = [command_line(pid) for name in cluster.hosts for pid in cluster.processes(name)]
    assert sum("ssh-node" in command for command in commands) >= 6
    assert not any(token in command for command in commands)

    def call(*words):
        command = [*cluster.hosts["desk"].prefix, CONVOY, *words, "--config", config]
        return subprocess.run(command, capture_output=True, text=True)

    assert "token" in call("stop", "--token-file", cluster.home / ".bashrc").stderr
    assert len(json.loads(call("status", "--json").stdout)["nodes"]) == 3
    assert call("drain", "machine-c").returncode == 0
    cluster.wait_until_idle("c")
    assert call("stop").returncode == 0
    assert job.finish().err.count("stopped by `convoy stop`") == 1


def test_ctrl_c_stops_the_whole_job(start, cluster):
    job = start("--shutdown-timeout=9999", *WORKER, start_new_session=True)
    wait_for_team(job, 3)
    os.killpg(job.process.pid, signal.SIGINT)  # As a terminal does.
    job.finish(130)
    cluster.wait_until_idle()


def test_ctrl_c_reaches_every_worker_and_a_second_signal_kills_them(start, cluster):
    # A host may hear that another has left before it gets the signal, and then sends SIGTERM.
    script = 'trap "echo saving" INT TERM; echo up; while :; do sleep 0.1; done'
    job = start("--shutdown-timeout=9999", *sh(script), start_new_session=True).wait_for("] up", 3)
    os.killpg(job.process.pid, signal.SIGINT)
    job.wait_for("] saving", 3)
    assert job.process.poll() is None
    os.killpg(job.process.pid, signal.SIGTERM)
    assert job.finish(130).err.count("stopping on SIGINT") == 1
    cluster.wait_until_idle()


def test_a_terminal_shows_progress_bars_and_closing_it_stops_the_job(start, cluster, tmp_path):
    controller, terminal = os.openpty()
    with open(controller, "rb", buffering=0) as screen, open(terminal):
        bar = sh(
            "printf '\\r10%%'; until [ -f next ]; do sleep 0.05; done; printf '\\r20%%'; sleep 9999"
        )
        job = start(*bar, hosts="--hosts=a", stdout=terminal)
        shown = b""
        for text in (b"10%", b"20%"):
            while text not in shown:
                shown += screen.read(1000)
            (tmp_path / "next").touch()
        assert b"\n" not in shown
        job.signal(signal.SIGHUP).finish(129)
    cluster.wait_until_idle()


def test_a_killed_driver_leaves_nothing_on_any_host(start, cluster):
    job = start(*sh("setsid sleep 9999 & echo up; sleep 9999")).wait_for("] up", 3)
    job.signal(signal.SIGKILL).finish(-signal.SIGKILL)
    cluster.wait_until_idle()


@pytest.mark.parametrize("name", ["a", "b"][: repeats(1, 2)])  # The store is on a.
def test_a_killed_ssh_leaves_no_orphan_and_its_host_rejoins(start, cluster, tmp_path, name):
    job = start(*WORKER)
    generation = wait_for_team(job, 3)
    for _ in range(repeats(1, 10)):
        old = cluster.processes(name)
        kill_ssh(cluster, name)
        generation = wait_for_team(job, 3, after=generation)
        assert not old & cluster.processes(name)
    assert f"lost the connection to {name}: ssh was killed by SIGKILL" in job.err
    (tmp_path / "finish").touch()
    job.finish()
    cluster.wait_until_idle()


def test_a_host_never_runs_new_workers_beside_old_ones(start, cluster, tmp_path):
    script = 'trap "touch saving" TERM; echo up; until [ -f saved ]; do sleep 0.05; done'
    job = start("--shutdown-timeout=9999", *sh(script), hosts="--hosts=a").wait_for("] up")
    kill_ssh(cluster, "a")
    job.wait_for("a: waiting for the workers of the lost connection to stop")
    wait_until((tmp_path / "saving").exists)
    assert job.signal(signal.SIGINT).finish(130).out.count("up") == 1
    (tmp_path / "saved").touch()
    cluster.wait_until_idle()


def test_a_host_that_is_cut_off_stops_its_workers_and_rejoins(start, cluster, tmp_path):
    job = start("--nnodes=2:3", "--lease-time=2", "--elastic-timeout=0.5", *WORKER)
    generation = wait_for_team(job, 3)
    cluster.set_connected("c", False)
    generation = wait_for_team(job, 2, after=generation)
    job.wait_for("lost the connection to c: no answer for 6 s")
    wait_until(lambda: all("sshd" in command_line(pid) for pid in cluster.processes("c")))
    cluster.set_connected("c", True)
    wait_for_team(job, 3, after=generation)
    (tmp_path / "finish").touch()
    assert "c is back" in job.finish().err


@pytest.mark.soak
def test_a_job_waits_for_its_first_host_to_boot_again(start, cluster, tmp_path):
    job = start("--lease-time=2", *WORKER)
    generation = wait_for_team(job, 3)
    cluster.power_off("a")
    job.wait_for("b: the workers go on without")
    cluster.power_on("a")
    wait_for_team(job, 3, after=generation)
    (tmp_path / "finish").touch()
    job.finish()


def test_a_job_that_cannot_begin_names_the_host_and_the_cause(start, cluster, tmp_path):
    (tmp_path / "hostfile").write_text("a\nb username=nobody\n")
    job = start(*WORKER, hosts="--hostfile=hostfile").finish(1)
    assert re.search(r"cannot start on b: ssh exited with code 255\n.*Permission denied", job.err)
    assert ": cannot run missing.py: it does not exist" in start("missing.py").finish(2).err
    with (cluster.home / ".bashrc").open("a") as login_script:
        login_script.write(f"mount -t tmpfs tmpfs {tmp_path}\n")  # Seen on the hosts only.
    (tmp_path / "here").mkdir()
    job = start(*WORKER, cwd=tmp_path / "here").finish(2)
    assert f": cannot enter the directory {tmp_path}/here: No such file" in job.err
    cluster.wait_until_idle()


def test_a_range_begins_without_a_host_that_is_down(start, cluster):
    job = start("--nnodes=1:2", "--elastic-timeout=0", *sh("echo $WORLD_SIZE"), hosts="--hosts=a,x")
    assert job.finish().out == "[rank 0] 1\n"


def test_a_late_host_that_lacks_the_directory_does_not_end_the_job(start, cluster, tmp_path):
    def hide_folder(hidden):
        (cluster.home / "next").write_text(f"umount {tmp_path}; {hidden}")
        (cluster.home / "next").replace(cluster.home / ".bashrc")

    cluster.power_off("b")
    cluster.set_connected("b", True)
    (tmp_path / "here").mkdir()
    flags = "--nnodes=1:2", "--elastic-timeout=0"
    job = start(*flags, *WORKER, hosts="--hosts=a,b", cwd=tmp_path / "here")
    generation = wait_for_team(job.wait_for("cannot start on b"), 1)
    hide_folder(f"mount -t tmpfs tmpfs {tmp_path}")
    cluster.power_on("b")
    job.wait_for("b: cannot enter the directory")
    hide_folder("")
    wait_for_team(job, 2, after=generation)
    (tmp_path / "here/finish").touch()
    job.finish()


def test_a_launcher_that_cannot_start_again_is_not_tried_for_ever(start, cluster, tmp_path):
    (tmp_path / "train.py").write_text("import signal\nprint('up')\nsignal.pause()")
    job = start("--join-timeout=5", "train.py", hosts="--hosts=a").wait_for("] up")
    (tmp_path / "train.py").unlink()
    kill_ssh(cluster, "a")
    assert "gave up after 5 s" in job.finish(1).err
    cluster.wait_until_idle()


def test_a_launcher_that_a_signal_ends_at_every_start_is_given_up(start, cluster):
    # The worker's parent is the reaper, whose parent is the launcher.
    script = "kill -9 $(awk '/^PPid/ { print $2 }' /proc/$PPID/status); sleep 9999"
    job = start(*sh(script), hosts="--hosts=a").finish(137)
    assert job.err.count("starting it again") == 4
    assert "5 times in a row within 30 s of its start" in job.err
    cluster.wait_until_idle()


@pytest.mark.soak
def test_the_example_keeps_its_weights_when_an_ssh_is_killed(start, run, cluster):
    example = EXAMPLES["python"], "--steps", 200
    job = start("--export=CUDA_VISIBLE_DEVICES", *example).wait_for("step 20/")
    kill_ssh(cluster, "b")
    assert digest_in(job.finish().out) == digest_in(run(*example).out)
