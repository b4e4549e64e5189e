"""What each strategy costs and saves, and with `accuracy` what examples/mnist reaches with it."""

import json
import os
import re
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from _common import ROOT, describe_machine, print_table, run_ranks

BLOCKS, WIDTH, BATCH = 24, 256, 256
STEPS, ROUNDS = 4, 3
STRATEGIES: dict[str, dict[str, Any]] = {
    "default": {},
    "amp": {},
    "recompute": {"checkpoints": ["*"]},
    "gradient_merge": {"k_steps": STEPS},
    "sharding": {},
    "localsgd": {"k_steps": STEPS},
    "adaptive_localsgd": {"init_k_steps": STEPS},
    "fp16_allreduce": {},
    "dgc": {"sparsity": [0.999]},
    "lars": {},
    "lamb": {},
    "sync_batch_norm": {},
}


def trainer(name: str, group: Any = None) -> tuple[Callable[[], Any], Callable[[], None], Any]:
    """The forward pass, a whole step, and the optimizer. "bare" has no DistributedOptimizer."""
    import torch
    from torch import nn

    import convoy

    class Block(nn.Sequential):
        def forward(self, x: torch.Tensor) -> torch.Tensor:
            return x + super().forward(x)

    def block() -> Block:
        wide = 2 * WIDTH
        return Block(
            nn.BatchNorm1d(WIDTH), nn.Linear(WIDTH, wide), nn.GELU(), nn.Linear(wide, WIDTH)
        )

    torch.manual_seed(0)
    model = convoy.DataParallel(
        nn.Sequential(*(block() for _ in range(BLOCKS))), process_group=group
    )
    x = torch.randn(BATCH, WIDTH) + convoy.init().rank
    optimizer: Any = torch.optim.SGD(model.parameters(), 1e-4, 0.9)
    if name == "lamb":
        optimizer = torch.optim.Adam(model.parameters(), 1e-4)
    if name == "bare":

        def bare_step() -> None:
            model(x).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()

        return lambda: model(x), bare_step, optimizer

    switches = {} if name == "default" else {name: True}
    if STRATEGIES[name]:
        switches[f"{name}_configs"] = STRATEGIES[name]
    optimizer = convoy.DistributedOptimizer(optimizer, convoy.Strategy(**switches), model)

    def forward() -> torch.Tensor:
        with optimizer.autocast():
            return model(x).square().mean()

    return forward, lambda: optimizer.minimize(forward()), optimizer


def repeat(action: Callable[[], Any], count: int) -> float:
    start = time.perf_counter()
    for _ in range(count):
        action()
    return (time.perf_counter() - start) / count


def allocated_by(action: Callable[[], Any]) -> tuple[int, int]:
    """By torch's profiler: the most bytes that it holds at once, and those of its result."""
    from torch.profiler import ProfilerActivity, profile

    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        result = action()
    del result
    events = [e for e in profiler.profiler.kineto_results.events() if e.name() == "[memory]"]
    peak = held = 0
    for event in sorted(events, key=lambda event: event.start_ns()):
        held += event.nbytes()
        peak = max(peak, held)
    return peak, held


def bytes_on_loopback() -> int:
    lines = Path("/proc/net/dev").read_text().splitlines()
    return next(int(line.split(":")[1].split()[8]) for line in lines if "lo:" in line)


def state_bytes(optimizer: Any) -> int:
    import torch

    own = optimizer.state_dict().get("convoy.own", {})
    tables = [*optimizer.state.values(), *([own["dgc"]] if "dgc" in own else [])]
    return sum(v.nbytes for table in tables for v in table.values() if torch.is_tensor(v))


def measure_each() -> dict[str, Any]:
    """Over Gloo's TCP, whose bytes the kernel counts."""
    import torch.distributed as dist

    import convoy

    job = convoy.init(device="cpu")
    gloo, results = dist.new_group(backend="gloo"), {}
    for name in STRATEGIES:
        forward, step, optimizer = trainer(name, gloo)
        repeat(step, STEPS + 1)
        job.barrier()
        before = bytes_on_loopback()
        job.barrier()
        seconds = statistics.median(repeat(step, STEPS) for _ in range(ROUNDS))
        job.barrier()
        sent = (bytes_on_loopback() - before) / (STEPS * ROUNDS * job.world_size)
        job.barrier()
        activations = allocated_by(forward)[1]
        # Step by step, since the profiler misses what Gloo's threads free, and that would add up.
        peak = max(allocated_by(lambda step=step: repeat(step, 1))[0] for _ in range(STEPS))
        results[name] = [seconds, peak, activations, state_bytes(optimizer), sent]
        optimizer.flush()
    return results


def compare_times() -> dict[str, float]:
    """Step by step in turn, in shared memory, where communication hides the least."""
    import convoy

    convoy.init(device="cpu")
    steps = {name: trainer(name)[1] for name in ("bare", "default", "recompute")}
    rounds = [{name: repeat(step, 1) for name, step in steps.items()} for _ in range(42)][2:]
    return {
        name: statistics.median(times[name] / times[base] for times in rounds)
        for name, base in (("default", "bare"), ("recompute", "default"))
    }


def largest_shard() -> float:
    import torch

    import convoy

    job = convoy.init(device="cpu")
    sizes = []
    for name in ("default", "sharding"):
        _, step, optimizer = trainer(name)
        step()
        sizes.append(state_bytes(optimizer))
    return job.all_reduce(torch.tensor(sizes[1] / sizes[0]), "max").item()


def result_of(ranks: int, function: Callable[[], Any]) -> Any:
    return json.loads(run_ranks(ranks, __file__, "worker", function.__name__).splitlines()[-1])


def at_most(value: float, limit: float) -> str:
    return f"{value:.4g} (at most {limit:g}: {'met' if value <= limit else 'MISSED'})"


def costs() -> None:
    os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "KINETO_LOG_LEVEL": "6"}
    results, times = result_of(2, measure_each), result_of(2, compare_times)
    rows = [
        [
            name,
            f"{seconds * 1e3:.0f}",
            *(f"{size / 1e6:.{1 if size > 1e6 else 3}f}" for size in sizes),
        ]
        for name, (seconds, *sizes) in results.items()
    ]
    header = ["", "ms", "peak MB", "activations, MB", "optimizer state, MB", "sent, MB"]
    print_table(f"One batch on each of 2 ranks, over TCP: {BLOCKS} blocks", header, rows)

    def share(name: str, column: int) -> float:
        return float(results[name][column] / results["default"][column])

    rows = [
        [
            "time of the default strategy, over the bare optimizer's",
            at_most(times["default"], 1.02),
        ],
        ["activations with recompute", at_most(share("recompute", 2), 0.5)],
        ["time with recompute", at_most(times["recompute"], 1.4)],
        ["the largest optimizer state on 4 ranks", at_most(result_of(4, largest_shard), 0.3)],
        [
            "bytes with fp16_allreduce, to two digits",
            at_most(round(share("fp16_allreduce", 4), 2), 0.5),
        ],
        ["bytes with dgc", at_most(share("dgc", 4), 0.01)],
    ]
    print_table("Relative to the default", ["", "ratio"], rows)


def accuracies(example: Path) -> None:
    scores = {}
    for name in ("plain", *list(STRATEGIES)[1:]):
        file = ROOT / "examples/mnist/strategies" / f"{name}.toml"
        output = run_ranks(2, str(example), "--epochs", "1", "--strategy", str(file))
        scores[name] = float(re.findall(r"test accuracy ([\d.]+)%", output)[0])
        print(name, scores[name], file=sys.stderr)
    rows = [
        [name, f"{score:.2f}", at_most(round(scores["plain"] - score, 2), 1.5)]
        for name, score in scores.items()
    ]
    print_table(f"{example.name}: one epoch on 2 ranks", ["", "accuracy, %", "points lost"], rows)


if __name__ == "__main__":
    if sys.argv[1:2] == ["worker"]:
        print(json.dumps(globals()[sys.argv[2]]()))
    else:
        describe_machine()
        if sys.argv[1:2] == ["accuracy"]:
            is_cpp = sys.argv[2:] == ["c++"]
            accuracies(ROOT / ("build/dev/bin/mnist" if is_cpp else "examples/mnist/mnist.py"))
        else:
            costs()
