"""Training speed under regular kills, and what job.steps costs when nothing fails."""

import json
import statistics
import sys
import time

from _common import describe_machine, print_table, run_ranks, verdict
from _jobs import SYSTEMS, Commit, Job, running

WINDOW = 10
ROUNDS = 3
SAMPLES = 64 * 280
TARGETS = {10: 0.95, 2: 0.80}


def samples_by(commits: list[Commit], moment: float) -> int:
    """A step that is redone counts once."""
    return sum({c.step: c.samples for c in commits if c.time <= moment}.values())


def speed(job: Job, kill_every: int | None) -> float:
    """New samples a second over one window. A recovery that outlasts it is not counted."""
    start = time.monotonic()
    for turn in range(WINDOW // kill_every if kill_every else 0):
        time.sleep(max(0, start + turn * (kill_every or 0) - time.monotonic()))
        job.kill_one(turn)
    time.sleep(max(0, start + WINDOW - time.monotonic()))
    gained = samples_by(job.read(), start + WINDOW) - samples_by(job.commits, start)
    end = time.monotonic()
    job.wait_for(
        lambda commits: commits[-1] if commits[-1].time > end and commits[-1].workers == 2 else None
    )
    return gained / WINDOW


def compare_loops() -> None:
    """One worker of the MLP of `step`, with one shard a worker. The loops take turns.

    Only the last steps are timed: during the first, the fork server does its imports.
    """
    import torch
    from torch import nn

    import convoy

    job = convoy.init(device="cpu")
    data = torch.utils.data.TensorDataset(torch.randn(SAMPLES, 784), torch.randint(10, (SAMPLES,)))
    layers = [
        nn.Linear(784, 2048),
        nn.ReLU(),
        nn.Linear(2048, 2048),
        nn.ReLU(),
        nn.Linear(2048, 10),
    ]
    model = convoy.DataParallel(nn.Sequential(*layers))
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
    marks = []
    if sys.argv[2] == "steps":
        job.track(model=model, optimizer=optimizer)
        for step in job.steps(data, batch=64, shards=2):
            for x, y in step:
                step.backward(nn.functional.cross_entropy(model(x), y))
            step.commit(optimizer)
            marks.append(time.perf_counter())
    else:
        for chosen in torch.randperm(len(data)).split(64):
            x, y = data[chosen[job.rank :: 2]]
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(x), y).backward()
            optimizer.step()
            marks.append(time.perf_counter())
    print(json.dumps((marks[-1] - marks[-121]) / 120 * 1e3))


def main() -> None:
    describe_machine()
    parts = sys.argv[1:] or ["kills", "undisturbed"]
    if "kills" in parts:
        under_kills()
    if "undisturbed" in parts:
        undisturbed()


def under_kills() -> None:
    rows = []
    for system in SYSTEMS:
        with running(system) as job:
            rounds = [
                {every: speed(job, every) for every in (None, *TARGETS)}
                for _ in range(ROUNDS if system == "convoy" else 1)
            ]
        totals = {every: statistics.mean(speeds[every] for speeds in rounds) for every in rounds[0]}
        shares = [(totals[every] / totals[None], target) for every, target in TARGETS.items()]
        cells = [verdict(*share) if system == "convoy" else f"{share[0]:.2f}" for share in shares]
        rows.append([system, f"{totals[None]:.0f}", *cells])
    header = ["", "samples a second", *(f"with a kill every {every} s" for every in TARGETS)]
    print_table("Speed relative to an undisturbed run", header, rows)


def undisturbed() -> None:
    times: dict[str, list[float]] = {"plain": [], "steps": []}
    for _ in range(3):
        for loop, values in times.items():
            values.append(json.loads(run_ranks(2, __file__, "worker", loop).splitlines()[-1]))
    plain, steps = map(statistics.median, times.values())
    rows = [
        ["DataParallel", f"{plain:.1f}", ""],
        ["job.steps", f"{steps:.1f}", verdict(plain / steps, 0.95)],
    ]
    print_table("One undisturbed step on 2 ranks", ["", "ms", "speed"], rows)


if __name__ == "__main__":
    compare_loops() if sys.argv[1:2] == ["worker"] else main()
