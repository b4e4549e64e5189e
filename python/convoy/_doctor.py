"""``convoy doctor --collectives``: what each worker of the launcher runs."""

import os
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial

import torch
import torch.distributed as dist
from torch.utils.data import TensorDataset

from ._job import Job, init

_SIZES = {"4 KiB": 1 << 10, "1 MiB": 1 << 18, "32 MiB": 1 << 23}  # In floats.
_ROUNDS = 7
_TIMEOUT = 300
_LOSS_AT_STEP = 5
_RELAUNCH = 102  # An exit with this code costs the job no restart.
_WAIT = 0.02  # Seconds per step, while the replacement starts.


def _tell(job: Job, name: str, text: str) -> None:
    if job.rank == 0:
        print(f"ok      {name:16}{text}")


def _fail(name: str, text: str, advice: str) -> None:
    sys.exit(f"FAILED  {name:16}{text}\n{'':24}{advice}")


def _check(job: Job, name: str, found: torch.Tensor, expected: torch.Tensor) -> None:
    if not torch.equal(found.cpu(), expected):
        _fail(
            name,
            f"rank {job.rank} got a wrong result on {job.device}",
            "Do not train on this node. Test its memory, its devices and their links",
        )


def _seconds(job: Job, collective: Callable[[], object]) -> float:
    """The median, on the slowest rank."""
    times = []
    for _ in range(_ROUNDS):
        job.barrier()
        start = time.perf_counter()
        collective()
        if job.device.type != "cpu":
            torch.accelerator.synchronize()
        times.append(time.perf_counter() - start)
    return job.all_reduce(torch.tensor(statistics.median(times)), "max").item()


def _check_collectives(job: Job) -> None:
    ranks = job.world_size
    times: dict[str, list[str]] = {"all-reduce": [], "broadcast": [], "all-gather": []}
    for size, count in _SIZES.items():
        # Small whole numbers, so that sums are exact in any order.
        pattern = (torch.arange(count) % 251).float()
        own = pattern + job.rank
        share = max(count // ranks, 1)
        summed, sent = own.to(job.device, copy=True), own.to(job.device, copy=True)
        part = own[:share].to(job.device)
        gathered = torch.empty(ranks, share, device=job.device)
        cases: dict[str, tuple[Callable[[], object], torch.Tensor, torch.Tensor]] = {
            "all-reduce": (
                partial(dist.all_reduce, summed),
                summed,
                pattern * ranks + sum(range(ranks)),
            ),
            "broadcast": (partial(dist.broadcast, sent, ranks - 1), sent, pattern + (ranks - 1)),
            "all-gather": (
                partial(dist.all_gather, list(gathered), part),
                gathered,
                pattern[:share] + torch.arange(ranks).unsqueeze(1),
            ),
        }
        for name, (collective, result, expected) in cases.items():
            collective()
            _check(job, name, result, expected)
            times[name].append(f"{size} in {_seconds(job, collective) * 1e3:.3g} ms")
    for name, texts in times.items():
        _tell(job, name, ", ".join(texts))


def _check_regrouping(job: Job, is_replacement: bool) -> None:
    """The last rank dies inside a step. The others go on, and then take in its replacement."""
    ranks = job.world_size
    model = torch.nn.Linear(16, 1).to(job.device)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    job.track(model=model, optimizer=optimizer)
    data = TensorDataset(torch.ones(ranks, 16))
    lost_at = went_on_at = 0.0
    for step in job.steps(data, batch=ranks, shards=ranks, epochs=int(_TIMEOUT / _WAIT)):
        if step.index == _LOSS_AT_STEP and not is_replacement:
            lost_at = lost_at or time.perf_counter()
            if job.world_size == ranks and job.rank == ranks - 1:
                print("leaving on purpose, to try a regrouping")
                os._exit(_RELAUNCH)
        for (x,) in step:
            step.backward(model(x.to(job.device)).square().mean())
        if not step.commit(optimizer) or step.index < _LOSS_AT_STEP:
            continue
        went_on_at = went_on_at or time.perf_counter()
        if job.world_size == ranks:
            break
        time.sleep(_WAIT)
    else:
        _fail(
            "regrouping",
            f"no replacement joined within {_TIMEOUT} s",
            "See why in its log, and check that the nodes reach each other on all ports",
        )
    joined_at = time.perf_counter()
    weights = model.weight.detach()
    _check(job, "regrouping", job.all_reduce(weights.clone(), "max"), weights.cpu())
    _tell(
        job,
        "regrouping",
        f"the others went on {(went_on_at - lost_at) * 1e3:.0f} ms after a rank was lost, and its "
        f"replacement had their state after {joined_at - lost_at:.1f} s",
    )


def main() -> None:
    os.environ.pop("CONVOY_CHECKPOINT_DIR", None)  # Keep this model out of the job's checkpoints.
    is_replacement = "CONVOY_JOINER" in os.environ
    try:
        job = init(timeout=_TIMEOUT)
        if not is_replacement:
            _tell(job, "ranks", f"{job.world_size} on {job.device.type}")
            _check_collectives(job)
        if job.world_size > 1 and "CONVOY_CHANNEL" in os.environ:
            _check_regrouping(job, is_replacement)
        else:
            _tell(job, "regrouping", "not checked: it takes two ranks under `convoy run`")
    except (OSError, RuntimeError, ValueError) as error:
        _fail(
            "collectives",
            str(error),
            "Run `convoy doctor` with the same flags on each node. Workers need all ports between "
            "the nodes; GLOO_SOCKET_IFNAME and NCCL_SOCKET_IFNAME choose the interface",
        )


if __name__ == "__main__":
    main()
