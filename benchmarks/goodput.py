"""Training speed under regular kills, and what job.steps costs when nothing fails."""

import json
import statistics
import subprocess
import sys
import time

from _common import CONVOY, describe_machine, print_table, run_ranks, verdict
from _jobs import (
    SHARDED,
    SYSTEMS,
    Commands,
    Commit,
    Job,
    commands_of,
    running,
    under_convoy,
    under_torchrun,
)

WINDOW = 10
ROUNDS = 3
SAMPLES = 64 * 280
TARGETS = {10: 0.95, 2: 0.80}


def samples_by(commits: list[Commit], moment: float) -> int:
    """A step that is redone counts once."""
    return sum({c.step: c.samples for c in commits if c.time <= moment}.values())


def speed(job: Job, kill_every: int | None, window: int = WINDOW) -> float:
    """New samples a second over one window. A recovery that outlasts it is not counted."""
    start = time.monotonic()
    for turn in range(window // kill_every if kill_every else 0):
        time.sleep(max(0, start + turn * (kill_every or 0) - time.monotonic()))
        job.kill_one(turn)
    time.sleep(max(0, start + window - time.monotonic()))
    gained = samples_by(job.read(), start + window) - samples_by(job.commits, start)
    end = time.monotonic()
    job.wait_for(
        lambda commits: commits[-1] if commits[-1].time > end and commits[-1].workers == 2 else None
    )
    return gained / window


def compare_loops() -> None:
    """One worker of the MLP of `step`, with one shard a worker. The loops take turns."""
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
    parts = sys.argv[1:] or ["kills", "undisturbed", "sharded"]
    if "kills" in parts:
        under_kills()
    if "undisturbed" in parts:
        undisturbed()
    if "sharded" in parts:
        sharded()


def under_kills() -> None:
    rows = []
    for system in SYSTEMS:
        with running(commands_of(system)) as job:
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


def share_under_kills(commands: Commands, a_step: float | None) -> tuple[float, float]:
    """Returns a step's seconds, and the speed with a kill every 30 s as a share of `a_step`'s."""
    with running(commands) as job:
        own = job.seconds_a_step(12)
        return own, speed(job, 30, 60) / job.commits[0].samples * (a_step or own)


def sharded() -> None:
    without, default = [], []
    for _ in range(2):
        for times, flags in ((without, ["--snapshot-budget=0"]), (default, [])):
            with running(under_convoy(SHARDED, flags=[*flags, "--cold-restarts"])) as job:
                times.append(job.seconds_a_step(30))
                report = [CONVOY[0], "report", "--json", str(job.folder / "log")]
                spent = json.loads(subprocess.check_output(report))["seconds"]
    stalls = spent["checkpoint"] / (
        spent["checkpoint"] + spent["training"] + spent["communication"]
    )
    plain, with_snapshots = statistics.mean(without), statistics.mean(default)
    rows = [["no snapshots", f"{plain:.3f}", "", ""]]
    rows.append(
        ["default", f"{with_snapshots:.3f}", verdict(plain / with_snapshots, 0.97), f"{stalls:.3f}"]
    )
    print_table("FSDP2 with no failure", ["", "a step, s", "speed", "stalls, by the report"], rows)

    own, share = share_under_kills(under_convoy(SHARDED), None)
    rows = [["Convoy", f"{own:.2f}", verdict(share, 0.9)]]
    with running(under_torchrun(SHARDED, save_every=0)) as job:
        a_step = job.seconds_a_step(12)
    for every in (3, 8):
        own, share = share_under_kills(under_torchrun(SHARDED, save_every=every), a_step)
        rows.append([f"torchrun, async_save every {every}", f"{own:.2f}", f"{share:.2f}"])
    print_table("FSDP2 with a kill every 30 s", ["", "a step, s", "of the undisturbed speed"], rows)


def undisturbed() -> None:
    """The fork server spreads its imports over a job's first minute, which these runs lie in."""
    cold = "--cold-restarts"
    ways = {
        "DataParallel": (cold, "plain"),
        "job.steps": (cold, "steps"),
        "job.steps while the fork server imports": ("--max-restarts=3", "steps"),
    }
    times: dict[str, list[float]] = {name: [] for name in ways}
    for _ in range(3):
        for name, (flag, loop) in ways.items():
            output = run_ranks(2, __file__, "worker", loop, flags=[flag])
            times[name].append(json.loads(output.splitlines()[-1]))
    rows = []
    for name, own in times.items():
        ratios = [plain / each for plain, each in zip(times["DataParallel"], own, strict=True)]
        ratio = statistics.median(ratios)
        speed = verdict(ratio, 0.95) if name == "job.steps" else f"{ratio:.2f}"
        rows.append([name, f"{statistics.median(own):.1f}", speed])
    print_table("One undisturbed step on 2 ranks", ["", "ms", "speed"], rows)


if __name__ == "__main__":
    compare_loops() if sys.argv[1:2] == ["worker"] else main()
