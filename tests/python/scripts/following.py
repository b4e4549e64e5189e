"""Calls torch.distributed between steps, and after the loop. The last rank dies once in a call."""

import os
import signal
from pathlib import Path

import torch
import torch.distributed as dist

import convoy


def use_the_default_group():
    rank, size = dist.get_rank(), dist.get_world_size()
    assert (rank, size) == (job.rank, job.world_size)
    total, last, part = torch.tensor([rank + 1.0]), torch.tensor([rank]), torch.zeros(1)
    dist.all_reduce(total, async_op=True).wait()
    dist.broadcast(last, size - 1)
    dist.reduce_scatter_tensor(part, torch.arange(float(size)))
    assert (total.item(), last.item(), part.item()) == (
        size * (size + 1) / 2,
        size - 1,
        rank * size,
    )
    dist.all_gather_object(objects := [None] * size, "x" * rank)
    assert objects == ["x" * other for other in range(size)]
    dist.all_to_all_single(received := torch.zeros(size), torch.full((size,), float(rank)))
    assert received.tolist() == list(range(size))
    dist.barrier()
    return size


job = convoy.init(device="cpu")
full, model, sizes = job.world_size, torch.nn.Linear(1, 1), []
job.track(model=model, sizes=sizes)
for step in job.steps(torch.ones(4, 1), batch=4, shards=4, epochs=-1):
    if step.index > 3 and sizes[-1] == full:
        break
    for x in step:
        step.backward(model(x).mean())
    if not step.commit():
        continue
    if (step.index, job.rank) == (2, full - 1) and not Path("killed").exists():
        Path("killed").touch()
        os.kill(os.getpid(), signal.SIGKILL)
    value = torch.full((100_000,), 3.0)
    try:
        dist.all_reduce(value)
        sizes.append(use_the_default_group())
    except convoy.TeamChanged:
        print("the team changed, and the tensor is whole:", bool((value == 3).all()))
        sizes.append(0)
print("after the loop:", use_the_default_group())
try:
    dist.new_group()
except ValueError as error:
    print(error)
