"""A training step of an MLP 784-2048-2048-10: batch 32 a rank, SGD, one thread a rank."""

import json
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

from _common import describe_machine, print_table, run_ranks, verdict

ROUNDS = 40
STEPS = 10


def worker() -> None:
    import torch
    import torch.distributed as dist
    from torch import nn

    import convoy

    job = convoy.init(device="cpu")
    gloo = dist.new_group(backend="gloo")
    x, y = torch.randn(32, 784), torch.randint(10, (32,))

    def trainer(wrap: Callable[[nn.Module], Any], in_step: bool = False) -> Callable[[], None]:
        layers = [nn.Linear(784, 2048), nn.ReLU(), nn.Linear(2048, 2048), nn.ReLU()]
        model = wrap(nn.Sequential(*layers, nn.Linear(2048, 10)))
        optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)

        def step() -> None:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(x), y).backward()
            if in_step:
                job.barrier()
            optimizer.step()

        return step

    ddp = nn.parallel.DistributedDataParallel
    steps = {
        "no communication": trainer(lambda model: model),
        "only a barrier each step": trainer(lambda model: model, in_step=True),
        "Convoy": trainer(convoy.DataParallel),
        "DDP on Gloo": trainer(lambda model: ddp(model, process_group=gloo)),
        "DDP on Convoy's backend": trainer(ddp),
    }
    samples: dict[str, list[float]] = {name: [] for name in steps}
    for _ in range(ROUNDS):
        for name, step in steps.items():
            for _ in range(3):
                step()
            job.barrier()
            start = time.perf_counter()
            for _ in range(STEPS):
                step()
            samples[name].append((time.perf_counter() - start) / STEPS * 1e3)
            job.barrier()
    print(json.dumps(samples))


def main() -> None:
    describe_machine()
    times = json.loads(run_ranks(2, __file__, "worker").splitlines()[-1])
    targets = {"no communication": 0.85, "DDP on Gloo": 1.35}
    rows = []
    for name, values in times.items():
        # Round by round, since the machine's speed drifts by more than the differences.
        ratio = statistics.median(a / b for a, b in zip(values, times["Convoy"], strict=True))
        speed = verdict(ratio, targets[name]) if name in targets else f"{ratio:.2f}"
        rows.append([name, f"{statistics.median(values):.1f}", speed])
    print_table("One step on 2 ranks", ["", "ms", "Convoy's speed over it"], rows)


if __name__ == "__main__":
    worker() if sys.argv[1:] == ["worker"] else main()
