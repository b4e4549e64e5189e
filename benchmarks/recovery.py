"""What a SIGKILL costs.

usage: recovery.py [KILLS] [steps] [sharded] [trainer] [lightning] [unchanged] [stall]
"""

import json
import os
import signal
import statistics
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from _common import CONVOY, describe_machine, print_table, run_ranks, verdict
from _jobs import (
    FRAMEWORKS,
    RESTARTING_TORCHRUN,
    SHARDED,
    SYSTEMS,
    Commands,
    Job,
    commands_of,
    running,
    under_convoy,
    under_torchrun,
)

KILLS = next((int(word) for word in sys.argv[1:] if word.isdigit()), 5)
PEERS_INTERVALS = 1, 3


def recover(job: Job, turn: int) -> tuple[float, float, int]:
    known = {commit.pid for commit in job.read()}
    killed = job.kill_one(turn)
    if killed is None:
        raise RuntimeError("the job is not training")
    full = job.wait_for(
        lambda commits: next((c for c in commits if c.pid not in known and c.workers == 2), None)
    )
    highest = max(commit.step for commit in job.commits if commit.time < killed)
    # A step that the victim had a part in can still be committed after the kill. It does not count.
    first = next(
        c for c in job.commits if c.time > killed and (c.workers < 2 or c.pid not in known)
    )
    time.sleep(1.5)
    return first.time - killed, full.time - killed, max(0, highest + 1 - first.step)


def under_job_steps() -> None:
    results = {}
    for system in SYSTEMS:
        with running(commands_of(system)) as job:
            kills = [recover(job, turn) for turn in range(KILLS)]
        next_step, full, lost = zip(*kills, strict=True)
        results[system] = statistics.median(next_step), statistics.median(full), sum(lost)
    rows = [
        [name, f"{a * 1e3:.0f}", f"{b * 1e3:.0f}", str(lost)]
        for name, (a, b, lost) in results.items()
    ]
    ours, peer = results["convoy"], results["torchrun"]
    rows.append(
        [
            "Convoy's speed over torchrun",
            verdict(peer[0] / ours[0], 15),
            verdict(peer[1] / ours[1], 5),
            "",
        ]
    )
    header = ["", "next step, ms", "full strength, ms", f"committed steps lost in {KILLS} kills"]
    print_table("Recovery of 2 workers", header, rows)


def cost_of_kills(commands: Commands) -> tuple[float, float, int]:
    """Returns a step's seconds, the median seconds that a kill costs, and the most steps redone."""
    costs, redone = [], []
    with running(commands) as job:
        a_step = job.seconds_a_step(8)
        for turn in range(KILLS):
            seen = job.read()[-1].step
            job.wait_for(lambda commits, seen=seen: commits[-1].step > seen + 3 or None)
            time.sleep(a_step * (turn + 0.5) / KILLS + turn % 3 * a_step)
            known = {commit.pid for commit in job.read()}
            job.kill_one(turn)
            again = job.wait_for(
                lambda all, known=known: next((c for c in all if c.pid not in known), None)
            )
            reached = max((c for c in job.commits if c.pid in known), key=lambda c: c.step)
            new = job.wait_for(
                lambda all, old=reached: next((c for c in all if c.step > old.step), None)
            )
            costs.append(new.time - reached.time - a_step)
            redone.append(reached.step + 1 - again.step)
    return a_step, statistics.median(costs), max(redone)


def restarts(title: str, *script: str) -> None:
    results = {"Convoy": cost_of_kills(under_convoy(*script))}
    for every in PEERS_INTERVALS:
        peer = under_torchrun(*script, save_every=every)
        results[f"torchrun, saving every {every}"] = cost_of_kills(peer)
    ours, *peers = (cost for _, cost, _ in results.values())
    rows = [[name, f"{a:.2f}", f"{b:.2f}", str(n)] for name, (a, b, n) in results.items()]
    rows.append(["the best peer's loss over Convoy's", "", verdict(min(peers) / ours, 5), ""])
    header = ["", "a step, s", "lost to a kill, s", f"most steps redone in {KILLS} kills"]
    print_table(f"A kill under {title}", header, rows)


def under_a_framework(name: str) -> None:
    restarts(name.capitalize(), FRAMEWORKS, name)
    jobs = {
        "Convoy": under_convoy(FRAMEWORKS, name),
        "Convoy, with no snapshots": under_convoy(FRAMEWORKS, name, flags=["--snapshot-budget=0"]),
        "torchrun, with no saves": under_torchrun(FRAMEWORKS, name, save_every=0),
    }
    turns = steps_in_turns(list(jobs.values()), turns=15, steps=7)
    rows = []
    for i, job in enumerate(jobs):
        ratio = statistics.median(turn[-1] / turn[i] for turn in turns)
        speed = verdict(ratio, 0.97) if job == "Convoy" else f"{ratio:.2f}"
        rows.append([job, f"{statistics.median(turn[i] for turn in turns):.3f}", speed])
    print_table(f"{name.capitalize()} with no failure", ["", "a step, s", "speed"], rows)


def steps_in_turns(commands: Sequence[Commands], turns: int, steps: int) -> list[list[float]]:
    """Returns the seconds of a step, for each turn and job. Only one job runs at a time."""

    def send(job: Job, number: int) -> None:
        for pid in {commit.pid for commit in job.read()}:
            os.kill(pid, number)

    def take_turn(job: Job) -> float:
        send(job, signal.SIGCONT)
        job.seconds_a_step(2)  # The stop has fallen into the first of these.
        seconds = job.seconds_a_step(steps)
        send(job, signal.SIGSTOP)
        return seconds

    with ExitStack() as stack:
        jobs = []
        for each in commands:
            jobs.append(job := stack.enter_context(running(each)))
            stack.callback(send, job, signal.SIGCONT)
            send(job, signal.SIGSTOP)
        return [list(map(take_turn, jobs)) for _ in range(turns)]


def unchanged_script() -> None:
    script = str(Path(__file__).with_name("_hugging_face_trainer.py"))
    seconds = {}
    for name, launcher in (
        ("Convoy", [*CONVOY, "--max-restarts=999"]),
        ("torchrun", RESTARTING_TORCHRUN),
    ):
        with running([([*launcher, "--nproc-per-node=2", script], {})]) as job:
            seconds[name] = statistics.median(recover(job, turn)[1] for turn in range(KILLS))
    rows = [[name, f"{value:.2f}"] for name, value in seconds.items()]
    rows.append(["times as fast", verdict(seconds["torchrun"] / seconds["Convoy"], 10)])
    print_table("An unchanged DDP script, from a kill to its first line of work", ["", "s"], rows)


def stall_of_a_save() -> None:
    with tempfile.TemporaryDirectory() as folder:
        output = run_ranks(1, str(Path(__file__).with_name("_stall.py")), folder)
    stall, copy = json.loads(output.splitlines()[-1])
    rows = [["a plain copy", f"{copy * 1e3:.1f}"], ["the loop's stall", f"{stall * 1e3:.1f}"]]
    rows.append(["the copy over the stall", verdict(copy / stall, 4)])
    print_table("A stored save of 1 GiB, with a free core", ["", "ms"], rows)


if __name__ == "__main__":
    describe_machine()
    parts = {
        "steps": under_job_steps,
        "sharded": lambda: restarts("FSDP2", SHARDED),
        "trainer": lambda: under_a_framework("trainer"),
        "lightning": lambda: under_a_framework("lightning"),
        "unchanged": unchanged_script,
        "stall": stall_of_a_save,
    }
    for part in [word for word in sys.argv[1:] if not word.isdigit()] or parts:
        parts[part]()
