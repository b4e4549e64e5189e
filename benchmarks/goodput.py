"""Training speed under regular kills, and what job.steps costs when nothing fails."""

import json
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator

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
TURNS, WARM_UP, STEPS_A_TURN = 25, 3, 12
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
    samples = 64 * (WARM_UP + STEPS_A_TURN)
    data = torch.utils.data.TensorDataset(torch.randn(samples, 784), torch.randint(10, (samples,)))

    def make() -> tuple[nn.Module, torch.optim.Optimizer]:
        hidden = [nn.Linear(784, 2048), nn.ReLU(), nn.Linear(2048, 2048), nn.ReLU()]
        model = convoy.DataParallel(nn.Sequential(*hidden, nn.Linear(2048, 10)))
        return model, torch.optim.SGD(model.parameters(), lr=1e-4)

    def plain_loop(model: nn.Module, optimizer: torch.optim.Optimizer) -> Iterator[None]:
        for chosen in torch.randperm(len(data)).split(64):
            x, y = data[chosen[job.rank :: 2]]
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(x), y).backward()
            optimizer.step()
            yield

    def job_steps(model: nn.Module, optimizer: torch.optim.Optimizer) -> Iterator[None]:
        job.track(model=model, optimizer=optimizer)
        for step in job.steps(data, batch=64, shards=2):
            for x, y in step:
                step.backward(nn.functional.cross_entropy(model(x), y))
            step.commit(optimizer)
            yield

    loops = {"DataParallel": (plain_loop, make()), "job.steps": (job_steps, make())}
    times: dict[str, list[float]] = {name: [] for name in loops}
    for _ in range(TURNS):
        for name, (loop, state) in loops.items():
            ends = [time.perf_counter() for _ in loop(*state)]
            times[name].append((ends[-1] - ends[WARM_UP - 1]) / STEPS_A_TURN * 1e3)
    print(json.dumps(times))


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

    def times_with(flag: str) -> dict[str, list[float]]:
        return dict(json.loads(run_ranks(2, __file__, "worker", flags=[flag]).splitlines()[-1]))

    plain: list[float] = []
    steps: list[float] = []
    while_importing: list[float] = []
    for _ in range(ROUNDS):
        times = times_with("--cold-restarts")
        plain += times["DataParallel"]
        steps += times["job.steps"]
        while_importing += times_with("--max-restarts=3")["job.steps"]
    rows = []
    for name, own in (
        ("DataParallel", plain),
        ("job.steps", steps),
        ("job.steps while the fork server imports", while_importing),
    ):
        ratio = statistics.median(a / b for a, b in zip(plain, own, strict=True))
        speed = verdict(ratio, 0.95) if name == "job.steps" else f"{ratio:.2f}"
        rows.append([name, f"{statistics.median(own):.1f}", speed])
    print_table("One undisturbed step on 2 ranks", ["", "ms", "speed"], rows)


if __name__ == "__main__":
    compare_loops() if sys.argv[1:2] == ["worker"] else main()
