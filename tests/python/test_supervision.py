"""Signals, failures, restarts and clean-up on one node."""

import os
import re
import signal
import subprocess
from pathlib import Path

import pytest
from launching import CONVOY, DUMP, SCRIPTS, column, dumps, is_alive, sh, wait_until


def family_of(launcher):
    return [int(pid) for pid in re.findall(r"pid (\d+)", launcher.out)]


def test_the_launcher_is_native_and_links_neither_python_nor_torch():
    assert Path(CONVOY).read_bytes().startswith(b"\x7fELF")
    assert not re.search("python|torch|c10", subprocess.check_output(["ldd", CONVOY], text=True))


@pytest.mark.parametrize("code", [0, 3])
def test_no_descendant_outlives_a_job_that_ends(run, code):
    pids = family_of(run(SCRIPTS / "family.py", code, code=code))
    assert (len(pids), any(map(is_alive, pids))) == (3, False)


@pytest.mark.parametrize("victim", ["launcher", "process group", "reaper"])
def test_no_descendant_outlives_a_sigkill(launch, victim):
    launcher = launch("--nproc=2", SCRIPTS / "family.py", start_new_session=True).wait_for("pid", 6)
    reaper = launcher.reaper
    pid = launcher.process.pid
    os.kill({"launcher": pid, "process group": -pid, "reaper": reaper}[victim], signal.SIGKILL)
    launcher.finish(1 if victim == "reaper" else -signal.SIGKILL)
    wait_until(lambda: not any(map(is_alive, [reaper, *family_of(launcher)])))


@pytest.mark.parametrize("name", ["TERM", "INT", "HUP", "QUIT"])
def test_a_stop_signal_reaches_the_workers_and_gives_128_plus_its_number(launch, name):
    script = f"trap 'echo got {name}; exit 0' {name}; echo up; while :; do sleep 0.05; done"
    number = signal.Signals[f"SIG{name}"]
    launcher = launch(
        "--nproc=2", *sh(script), preexec_fn=lambda: signal.signal(number, signal.SIG_DFL)
    )
    launcher.wait_for("up", 2).signal(number).finish(128 + number)
    assert launcher.out.count(f"got {name}") == 2


def test_sigusr1_is_passed_on_and_stops_nothing(launch):
    launcher = launch(*sh("trap 'exit 0' USR1; echo up; while :; do sleep 0.05; done")).wait_for(
        "up"
    )
    assert "stopping" not in launcher.signal(signal.SIGUSR1).finish(0).err


DEAF = sh("trap '' TERM INT; echo up; while :; do sleep 0.05; done")


def test_a_worker_is_killed_after_the_grace_period(launch, tmp_path):
    launch("--shutdown-timeout=0.2", *DEAF).wait_for("up").signal(signal.SIGTERM).finish(143)
    assert "rank 0 was killed by SIGKILL" in next(tmp_path.glob("log/default.*")).read_text()


def test_a_second_signal_ends_the_grace_period(launch):
    launcher = launch("--shutdown-timeout=9999", *DEAF).wait_for("up").signal(signal.SIGTERM)
    launcher.wait_for("stopping on SIGTERM").signal(signal.SIGINT).finish(143)


def test_a_worker_behind_a_wrapper_gets_the_whole_grace_period(launch):
    inner = "trap 'sleep 1.5; echo saved; exit' TERM; echo up; while :; do sleep 0.05; done"
    launcher = launch(*sh(f'setsid sh -c "{inner}"; true')).wait_for("up")
    assert "saved" in launcher.signal(signal.SIGTERM).finish(143).out


def test_the_exit_code_and_report_are_those_of_the_first_failure(run):
    script = """if [ $RANK = 2 ]; then
      until [ -f up.0 -a -f up.1 ]; do sleep 0.01; done; echo last words; kill -SEGV $$
    fi
    trap 'exit 9' TERM; touch up.$RANK; while :; do sleep 0.05; done"""
    report = run("--nproc=3", *sh(script), code=128 + signal.SIGSEGV).err
    assert re.search(r"the job failed: rank 2 on \S+ was killed by SIGSEGV\n    last words", report)


@pytest.mark.parametrize("kind", ["library", "stock"])
def test_a_worker_that_fails_because_of_its_peer_is_not_blamed(run, kind):
    report = run("--nproc=2", SCRIPTS / "fail_on_rank.py", kind, 1, code=42).err.partition(
        "convoy: "
    )[2]
    assert re.search(r"rank 1 on \S+ exited with code 42\n +.*Traceback", report)
    assert "KeyError: 'the true cause'" in report


def test_each_attempt_gets_fresh_ports_and_the_restart_count(run, tmp_path):
    launcher = run("--max-restarts=2", *sh(f"{DUMP[2]}; exit 6"), code=6)
    attempts = dumps(tmp_path)
    assert sorted(column(attempts, "TORCHELASTIC_RESTART_COUNT")) == ["0", "1", "2"]
    ports = [
        env["MASTER_PORT"] for env in sorted(attempts, key=lambda env: env["CONVOY_GENERATION"])
    ]
    assert ports[0] != ports[1] != ports[2]
    assert "restart 2 of 2" in launcher.err
    assert "the job failed after 2 restarts" in launcher.err


def test_code_102_asks_for_a_relaunch_that_costs_no_restart(run):
    script = "echo $CONVOY_GENERATION/$CONVOY_RESTART_COUNT; [ $CONVOY_GENERATION = 3 ] || exit 102"
    assert re.findall(r"\d/\d", run(*sh(script)).out) == ["1/0", "2/0", "3/0"]


def test_a_program_that_cannot_be_executed_says_why(run, tmp_path):
    (tmp_path / "job").write_text("echo no first line")
    (tmp_path / "job").chmod(0o755)
    assert "needs a #! line" in run("./job", code=126).err


def test_arguments_reach_the_worker_as_text(run):
    words = ["$(touch x)", "a b", "*", "", "größe", "--help"]
    lines = run("printf", "<%s>\\n", *words).out.splitlines()
    assert lines == [f"[rank 0] <{word}>" for word in words]


def test_workers_inherit_no_descriptor_of_the_launchers(run):
    assert run(*sh("ls /proc/$$/fd; true")).out.replace("[rank 0]", "").split() == ["0", "1", "2"]


def test_numa_binding_gives_each_worker_cpus_of_its_own(run):
    count = min(
        2,
        len(
            {
                p.read_text()
                for p in Path("/sys/devices/system/cpu").glob("cpu*/topology/thread_siblings_list")
            }
        ),
    )
    launcher = run(
        f"--nproc={count}", "--numa-binding=exclusive", "grep", "Cpus_allowed:", "/proc/self/status"
    )
    masks = [int(line.split()[-1].replace(",", ""), 16) for line in launcher.out.splitlines()]
    assert len(masks) == count
    assert sum(mask.bit_count() for mask in masks) <= len(os.sched_getaffinity(0))
    assert len(set(masks)) == count


@pytest.mark.slow
def test_an_out_of_memory_kill_is_named(run):
    v1 = Path("/sys/fs/cgroup/memory")
    group = (v1 if v1.is_dir() else v1.parent) / f"convoy-test-{os.getpid()}"
    group.mkdir()
    try:
        (group / ("memory.limit_in_bytes" if v1.is_dir() else "memory.max")).write_text("100M")
        prefix = ["sh", "-c", f'echo $$ >{group}/cgroup.procs && exec "$@"', "-"]
        report = run("tail", "/dev/zero", prefix=prefix, code=137).err
    finally:
        wait_until(lambda: not (group / "cgroup.procs").read_text())
        group.rmdir()
    assert "was killed by SIGKILL. It probably ran out of memory" in report


def test_the_cause_shows_while_others_are_slow_to_stop_and_a_signal_does_not_hide_it(launch):
    script = f"if [ $RANK = 1 ]; then until [ -f up ]; do sleep 0.01; done; exit 7; fi; {DEAF[2]}"
    launcher = launch("--nproc=2", "--shutdown-timeout=9999", *sh(script.replace("echo up", ">up")))
    launcher.wait_for("waiting for the other workers to stop: rank 1").signal(signal.SIGTERM)
    launcher.wait_for("the job failed: rank 1").signal(signal.SIGINT).finish(7)


def test_a_crash_is_a_cause_whatever_was_printed_before(run):
    script = """if [ $RANK = 0 ]; then echo Connection reset by peer; echo $$ >pid
      kill -SEGV $$; fi
    until [ -s pid ] && [ ! -d /proc/$(cat pid) ]; do sleep 0.01; done; exit 1"""
    assert "rank 0" in run("--nproc=2", *sh(script), code=139).err


def test_a_traceback_that_was_handled_does_not_hide_the_last_lines(run):
    script = """echo 'Traceback (most recent call last):' >&2
    until grep -q Traceback log/workerlog.0; do sleep 0.01; done
    seq 500; echo loss is NaN; exit 4"""
    assert run(*sh(script), code=4).err.endswith("    loss is NaN\n")
