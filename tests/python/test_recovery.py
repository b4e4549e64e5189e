"""job.steps on one node, with workers that die, hang and drift."""

import operator
import os
import random
import re
import signal
import time
from pathlib import Path

import pytest
from commit_log import assert_no_step_lost, commits, team_of
from launching import SCRIPTS, is_alive, repeats, wait_until
from live import PROGRAMS, assert_same_bits, each_language, final_digests, undisturbed


def stop(job):
    job.signal(signal.SIGTERM).finish(128 + signal.SIGTERM)


@pytest.mark.slow
@each_language
def test_a_kill_at_each_phase_changes_no_bit(launch, tmp_path, program):
    saves = ["--checkpoint-dir=saved", "--save-interval=0"]
    job = launch("--nproc-per-node=3", *saves, program, -1, "wide", "slow")
    phases = ["forward", "update", "scheduler", "evaluation", "save", "send", "receive"]
    for number, phase in enumerate([*phases, *["reduction"] * 4]):
        team = team_of(tmp_path, 3, job)
        rank = number % 3 if phase == "reduction" else 1 if phase == "receive" else 0
        fault = tmp_path / f"{phase}.{rank}"
        if phase == "save":  # Whoever is the saver takes it.
            fault = tmp_path / "save.any"
        fault.touch()
        if phase in ("send", "receive"):
            os.kill(team[1], signal.SIGKILL)
        wait_until(lambda fault=fault: not fault.exists(), lambda: job.err)
    team_of(tmp_path, 3, job)
    stop(job)
    assert job.err.count("replacing a worker") == 13
    assert_same_bits(tmp_path, program, "wide")
    assert_no_step_lost(tmp_path)


@each_language
def test_random_kills_change_no_bit_and_lose_no_step(launch, tmp_path, program):
    job = launch("--nproc-per-node=3", program, -1, "slow")
    dice, kills, total = random.Random(0), 0, repeats(25, 100)
    while kills < total:
        team = team_of(tmp_path, 3, job)
        # The second of two falls into the recovery from the first.
        for victim in dice.sample(team, min(dice.choice([1, 2, 2, 2]), total - kills)):
            os.kill(victim, signal.SIGKILL)
            kills += 1
            job.wait_for_event("failure", kills, code=128 + signal.SIGKILL)
    team_of(tmp_path, 3, job)
    stop(job)
    assert_same_bits(tmp_path, program)
    assert_no_step_lost(tmp_path)


@pytest.mark.slow
@each_language
def test_a_stopped_or_hung_worker_is_named_shows_its_stack_and_is_replaced(
    launch, tmp_path, program
):
    job = launch("--nproc-per-node=3", "--hang-timeout=4", program, -1, "slow")
    team = team_of(tmp_path, 3, job)
    os.kill(team[2], signal.SIGSTOP)
    job.wait_for_event("failure", rank=2)
    team_of(tmp_path, 3, job)
    (tmp_path / "hang.1").touch()
    job.wait_for_event("failure", rank=1)
    assert team_of(tmp_path, 3, job)[0] == team[0], "one that only waited was killed"
    stop(job)
    assert re.findall(r"rank (\d) on \S+ (was stopped|made no progress)", job.err) == [
        ("2", "was stopped"),
        ("1", "made no progress"),
    ]
    assert ("in hang_here" if program.suffix else "Stack, the most recent") in (
        tmp_path / "log/workerlog.1"
    ).read_text()
    assert_same_bits(tmp_path, program)


@pytest.mark.slow
@each_language
def test_a_job_killed_whole_or_stopped_goes_on_at_another_size(launch, run, tmp_path, program):
    saves = ["--checkpoint-dir=saved", "--save-interval=0"]
    job = launch("--nproc-per-node=2", *saves, program, -1, "slow")
    wait_until(lambda: len(commits(tmp_path)) > 20 and list(tmp_path.glob("saved/*/manifest.json")))
    for pid in team_of(tmp_path, 2, job):
        os.kill(pid, signal.SIGKILL)
    job.wait_for_event("restore", **{"from": "memory"})
    team = team_of(tmp_path, 2, job)
    job.signal(signal.SIGKILL).finish(-signal.SIGKILL)
    wait_until(lambda: not any(map(is_alive, team)))

    job = launch("--nproc-per-node=3", "--checkpoint-dir=saved", program, -1, "slow")
    team_of(tmp_path, 3, job)
    stop(job)
    last = commits(tmp_path)[-1].step
    assert f"saved at step {last + 1} on SIGTERM" in job.err

    epochs = last // 5 + 2
    job = run("--checkpoint-dir=saved", program, epochs)
    assert f"resuming at step {last + 1} " in job.err
    assert final_digests(job) == {undisturbed(program, 5 * epochs)[5 * epochs - 1]}
    assert_same_bits(tmp_path, program)


@pytest.mark.slow
@each_language
def test_a_repeating_error_ends_the_job_with_its_message(run, tmp_path, program):
    job = run("--nproc-per-node=2", program, 4, "error:7", code=1)
    verdict = job.err[job.err.index("the job failed 3 times in a row without a new step") :]
    assert "a bad sample" in verdict
    assert_same_bits(tmp_path, program)


@pytest.mark.slow
@each_language
def test_a_replica_that_has_drifted_is_named_and_healed(run, tmp_path, program):
    (tmp_path / "drift.0").touch()
    job = run("--nproc-per-node=3", "--checkpoint-dir=saved", "--save-interval=0", program, 2)
    assert re.search(r"rank 0 on \S+ has drifted by step 1. .* which 2 of 3 workers have", job.err)
    assert_same_bits(tmp_path, program)


def test_rank_0_lost_after_the_loop_redoes_its_part_or_else_the_job_fails(run, tmp_path):
    program = PROGRAMS["c++"]
    (tmp_path / "after.0").touch()
    job = run("--nproc-per-node=2", "--checkpoint-dir=saved", program, 2)
    assert final_digests(job) == {undisturbed(program, 10)[9]}
    (tmp_path / "after.0").touch()
    assert "after its last step" in run("--nproc-per-node=2", program, 2, code=137).err
    (tmp_path / "after.1").touch()
    assert final_digests(run("--nproc-per-node=2", program, 2)) == final_digests(job)


def test_a_rank_0_that_is_lost_between_two_loops_gets_the_others_state(run, tmp_path):
    arguments = ["--nproc-per-node=2", "--checkpoint-dir=saved", PROGRAMS["c++"], 2, "twice"]
    (tmp_path / "after.0").touch()
    assert final_digests(run(*arguments)) == final_digests(run(*arguments[2:])) != set()


def test_a_worker_that_joins_late_does_not_break_a_reduction_after_the_loop(launch, tmp_path):
    script = 'test -z "$CONVOY_JOINER" || until test -f late; do sleep 0.02; done; exec "$0" 2 meet'
    for fault in ("forward.2", "hang_after.1"):
        (tmp_path / fault).touch()
    job = launch(
        "--nproc-per-node=3", "--log-level=debug", "/bin/sh", "-c", script, PROGRAMS["c++"]
    )
    job.wait_for("hanging")
    (tmp_path / "late").touch()
    job.wait_for(" joins").wait_for("generation 4")
    time.sleep(0.5)  # Longer than a step would wait after such news. Nothing is to happen.
    (tmp_path / "go on").touch()
    assert final_digests(job.finish()) == {undisturbed(PROGRAMS["c++"], 10)[9]}


def test_success_needs_the_loop_finished_and_no_error_after_it(launch, run, tmp_path):
    job = launch("--nproc-per-node=2", PROGRAMS["c++"], -1, "slow")
    team = team_of(tmp_path, 2, job)
    (tmp_path / "quit.1").touch()
    os.kill(team[1], signal.SIGKILL)
    job.wait_for("exited with code 0 before the end of job.steps")
    team_of(tmp_path, 2, job)
    stop(job)
    (tmp_path / "reset.1").touch()
    assert "Connection reset" in run("--nproc-per-node=2", PROGRAMS["c++"], 1, code=1).err


def test_a_worker_with_other_kernels_is_reported_on_joining(run):
    other = 'test "$CONVOY_RANK" = 1 && export ATEN_CPU_CAPABILITY=default; exec "$0" 1'
    job = run("--nproc-per-node=2", "/bin/sh", "-c", other, PROGRAMS["c++"])
    assert re.search(r"rank 1 on \S+ has torch .* with (NO AVX|DEFAULT).* but rank 0 has", job.err)


@pytest.mark.slow
def test_a_replacement_comes_from_a_fork_server_without_threads_or_the_script(launch, tmp_path):
    job = launch(
        "--nproc-per-node=2", "--preload=sqlite3", PROGRAMS["python"], -1, "slow", "loaders"
    )
    first = team_of(tmp_path, 2, job)
    loaders = Path(f"/proc/{first[1]}/task/{first[1]}/children").read_text().split()
    os.kill(first[1], signal.SIGKILL)
    replacement = team_of(tmp_path, 2, job)[1]
    assert "_sqlite3" in Path(f"/proc/{replacement}/maps").read_text()
    reaper = Path(f"/proc/{replacement}/stat").read_text().rpartition(")")[2].split()[1]
    others = set(map(int, Path(f"/proc/{reaper}/task/{reaper}/children").read_text().split()))
    waiting = others - {first[0], replacement}
    assert {len(os.listdir(f"/proc/{pid}/task")) for pid in waiting} == {1}
    assert len(loaders) == 2
    assert not any(is_alive(int(pid)) for pid in loaders)
    job.signal(signal.SIGKILL).finish(-signal.SIGKILL)
    wait_until(lambda: not any(map(is_alive, others)))
    assert_same_bits(tmp_path, PROGRAMS["python"])


def holdings(pid):
    status = dict(line.split(":") for line in Path(f"/proc/{pid}/status").read_text().splitlines())
    maps = Path(f"/proc/{pid}/maps").read_text()
    counts = len(os.listdir(f"/proc/{pid}/fd")), int(status["Threads"]), maps.count("memfd:")
    return counts, int(status["RssAnon"].split()[0])


@pytest.mark.slow
def test_nothing_grows_over_many_regroupings(launch, tmp_path):
    job = launch("--nproc-per-node=2", "--log-level=debug", PROGRAMS["python"], -1, "slow")

    def kill(times):
        for _ in range(times):
            os.kill(team_of(tmp_path, 2, job)[1], signal.SIGKILL)
        return team_of(tmp_path, 2, job)[0], job.process.pid

    kills = repeats(60, 250)
    before = [holdings(pid) for pid in kill(10)]
    allowances = 2048, 6144  # KiB. The launcher's record of events fills up to its limits.
    for pid, (counts, memory), allowance in zip(kill(kills), before, allowances, strict=True):
        # A report or a spare on its way holds a descriptor for a moment.
        wait_until(
            lambda pid=pid, counts=counts: all(map(operator.le, holdings(pid)[0], counts)),
            lambda pid=pid, counts=counts: f"{holdings(pid)[0]} to be within {counts}",
        )
        print("grown by", grown := holdings(pid)[1] - memory, "KiB")
        assert grown < allowance
    assert max(map(int, re.findall(r"generation (\d+)", job.err))) > 2 * kills + 10
    stop(job)
    assert_same_bits(tmp_path, PROGRAMS["python"])


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["convoy", "gloo"])
def test_hang_timeout_also_watches_an_unchanged_script(run, tmp_path, backend):
    job = run("--nproc-per-node=2", "--hang-timeout=8", SCRIPTS / "hangs.py", backend, code=134)
    assert "made no progress for 8 s" in job.err
    assert "in hang_here" in (tmp_path / "log/workerlog.1").read_text()
    assert backend == "gloo" or "the job failed: rank 1 " in job.err


def test_a_slow_and_silent_start_is_no_hang(run, tmp_path):
    (tmp_path / "busy.py").write_text("import time\nwhile time.process_time() < 4: pass")
    assert "no progress" not in run("--hang-timeout=3", "busy.py").err


def test_a_quiet_rank_of_an_unchanged_script_is_left_alone_while_another_prints(run):
    script = 'for i in $(seq 30); do test "$RANK" = 0 && echo $i; sleep 0.1; done'
    assert "30" in run("--nproc-per-node=2", "--hang-timeout=2", "/bin/sh", "-c", script).out


def test_the_stores_replies_are_no_progress(run):
    job = run("--hang-timeout=3", SCRIPTS / "polls_the_store.py", code=134)
    assert "hanging" in job.out
    assert "made no progress for 3 s" in job.err


SILENT_UPDATES = """
import time, torch, convoy
convoy.init(device="cpu")
optimizer = torch.optim.SGD(torch.nn.Linear(1, 1).parameters())
for _ in range(30):
    optimizer.step()
    time.sleep(0.2)
"""


def test_an_optimizers_updates_are_progress(run, tmp_path):
    (tmp_path / "silent.py").write_text(SILENT_UPDATES)
    assert "no progress" not in run("--hang-timeout=3", "silent.py").err
