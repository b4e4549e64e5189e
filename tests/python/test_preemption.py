"""A scheduler's signal to every process of a job at once."""

import contextlib
import os
import re
import signal
import sys
from pathlib import Path

import pytest
from commit_log import commits, team_of
from launching import SCRIPTS, is_alive, wait_until
from live import PROGRAMS
from observing import command

# If a process outstays its worker, the test fails and does not merely take 30 s longer.
FLAGS = "--checkpoint-dir=saved", "--preempt-signal=USR1", "--shutdown-timeout=9999"
WRAPPER = "/bin/sh", "-c", '"$@"; exit $?', "wrapper"


def descendants(pid: int) -> list[int]:
    found = []
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        for children in Path(f"/proc/{pid}/task").glob("*/children"):
            for child in map(int, children.read_text().split()):
                found += [*descendants(child), child]
    return found


def signal_everyone(launcher: int, number: int) -> list[int]:
    """Children first, so that the launcher cannot prepare for what happens to them."""
    everyone = [*descendants(launcher), launcher]
    for pid in everyone:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, number)
    return everyone


@pytest.mark.slow
@pytest.mark.parametrize(
    ("loop", "number", "wrapper", "loaders", "place"),
    [
        ("batches", signal.SIGTERM, (), "file_descriptor fork spawn forkserver", "0, batch 3"),
        ("epochs", signal.SIGUSR1, WRAPPER, "file_system fork forkserver", "1"),
    ],
    ids=["batches", "epochs"],
)
def test_loaders_survive_until_the_worker_has_saved(
    launch, run, tmp_path, loop, number, wrapper, loaders, place
):
    script = sys.executable, "-u", SCRIPTS / "preempted.py", loop
    job = launch(*FLAGS, *wrapper, *script, *loaders.split()).wait_for("waiting")
    everyone = signal_everyone(job.process.pid, number)
    (tmp_path / "signalled").touch()
    job.finish(128 + number, seconds=120)
    assert f"loaded {[45] * (len(loaders.split()) - 1)}" in job.out
    assert f"saved at epoch {place} on {number.name}" in job.err
    assert not re.search("Traceback|[Ww]arning", job.err), job.err
    wait_until(lambda: not any(map(is_alive, everyone)))
    if loop == "batches":
        assert f"seen {[*range(10)] * 2}" in run(*FLAGS, *script, "file_descriptor").out


@pytest.mark.parametrize(
    ("language", "number"), [("python", signal.SIGTERM), ("c++", signal.SIGUSR1)]
)
def test_job_steps_saves_its_last_step(launch, tmp_path, language, number):
    job = launch("--nproc-per-node=2", *FLAGS, PROGRAMS[language], -1, "slow", "loaders")
    team_of(tmp_path, 2, job)
    everyone = signal_everyone(job.process.pid, number)
    job.finish(128 + number, seconds=120)
    steps = commits(tmp_path)[-1].step + 1
    assert f"  step {steps}  " in command("checkpoint", "list", tmp_path / "saved").stdout
    assert not re.search("Traceback|start slowly|has died", job.err), job.err
    wait_until(lambda: not any(map(is_alive, everyone)))


def test_a_wrapper_that_dies_before_the_launcher_is_signalled_costs_no_save(launch, tmp_path):
    job = launch(*FLAGS, *WRAPPER, PROGRAMS["c++"], -1, "slow")
    team_of(tmp_path, 1, job)
    (tmp_path / "hang.0").touch()
    job.wait_for("hanging")
    trainer, wrapper, _ = descendants(job.process.pid)
    os.kill(trainer, signal.SIGTERM)
    os.kill(wrapper, signal.SIGTERM)
    wait_until(lambda: not Path(f"/proc/{wrapper}").exists())
    job.signal(signal.SIGTERM).wait_for("stopping on SIGTERM")
    (tmp_path / "go on").touch()
    job.finish(143, seconds=120)
    assert f"saved at step {commits(tmp_path)[-1].step + 1} on SIGTERM" in job.err
    assert "replacing" not in job.err


def test_a_worker_can_still_end_its_processes_and_they_end_with_it(launch, tmp_path):
    script = SCRIPTS / "ends_its_processes.py"
    job = launch(script, launcher=[sys.executable, "-u"]).wait_for("waiting")
    assert job.out.startswith(f"exit codes {[0, -signal.SIGTERM, -signal.SIGTERM]}")
    left = descendants(job.process.pid)
    assert len(left) == 3  # The fork server, the resource tracker and a loader process.
    job.signal(signal.SIGKILL).finish(-signal.SIGKILL)
    wait_until(lambda: not any(map(is_alive, left)))
