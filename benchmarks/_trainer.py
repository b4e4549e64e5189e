"""The worker of the recovery and goodput benchmarks: one CNN, under each of three systems.

usage: _trainer.py convoy|torchrun|torchft. Each committed step appends to the file `commits`:
the time, the step, the samples in its batch, the number of workers, and this one's process id.
"""

import os
import sys
import time
from datetime import timedelta

import torch
import torch.nn.functional as F
from _device import DEVICE, backend, share_the_device
from torch import nn

BATCH, SAMPLES, SAVE_EVERY = 128, 12_800, 20


def make_model() -> nn.Module:
    torch.manual_seed(0)
    layers = [
        nn.Conv2d(1, 16, 5),
        nn.MaxPool2d(2),
        nn.ReLU(),
        nn.Conv2d(16, 32, 5),
        nn.MaxPool2d(2),
    ]
    return nn.Sequential(
        *layers, nn.ReLU(), nn.Flatten(), nn.Linear(512, 128), nn.ReLU(), nn.Linear(128, 10)
    )


def note(step: int, samples: int, workers: int) -> None:
    with open("commits", "a") as commits:
        commits.write(f"{time.monotonic()} {step} {samples} {workers} {os.getpid()}\n")


def share(step: int, rank: int) -> list[torch.Tensor]:
    start = step * BATCH % SAMPLES + rank * BATCH // 2
    return [tensor[start : start + BATCH // 2].to(DEVICE) for tensor in data.tensors]


def with_convoy() -> None:
    import convoy

    job = convoy.init(device=DEVICE)
    job.track(model=model, optimizer=optimizer)
    for step in job.steps(data, batch=BATCH, shards=2, epochs=-1):
        for x, y in step:
            step.backward(F.cross_entropy(model(x.to(DEVICE)), y.to(DEVICE)))
        if step.commit(optimizer):
            note(step.index, BATCH, job.world_size)


def with_torchrun() -> None:
    dist = torch.distributed
    # Without a prefix for each attempt, a restart often dials the dead workers' ports and hangs.
    store, rank, size = next(dist.rendezvous("env://"))
    store = dist.PrefixStore(os.environ["TORCHELASTIC_RESTART_COUNT"], store)
    dist.init_process_group(backend(), store=store, rank=rank, world_size=size)
    step = 0
    if os.path.exists("saved.pt"):
        step, weights, moments = torch.load("saved.pt")
        model.load_state_dict(weights)
        optimizer.load_state_dict(moments)
    parallel = nn.parallel.DistributedDataParallel(model)
    while True:
        x, y = share(step, rank)
        optimizer.zero_grad()
        F.cross_entropy(parallel(x), y).backward()
        optimizer.step()
        note(step, BATCH, size)
        step += 1
        if step % SAVE_EVERY == 0 and rank == 0:
            torch.save((step, model.state_dict(), optimizer.state_dict()), "saving.pt")
            os.replace("saving.pt", "saved.pt")


def with_torchft() -> None:
    import torchft

    def load(state: dict[str, dict[str, object]]) -> None:
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])

    replica = int(os.environ["REPLICA"])
    manager = torchft.Manager(
        pg=torchft.ProcessGroupGloo(timeout=timedelta(seconds=5)),
        load_state_dict=load,
        state_dict=lambda: {"model": model.state_dict(), "optimizer": optimizer.state_dict()},
        min_replica_size=1,
        replica_id=f"replica{replica}",
        hostname="127.0.0.1",
    )
    guarded = torchft.Optimizer(manager, optimizer)
    while True:
        step = manager.current_step()
        x, y = share(step, replica)
        guarded.zero_grad()
        F.cross_entropy(model(x), y).backward()
        # Its DDP wrapper fails an assertion on the survivor of a kill, so this reduces by hand.
        flat = torch.cat([parameter.grad.view(-1) for parameter in model.parameters()])
        manager.allreduce(flat).wait()
        for parameter, mean in zip(
            model.parameters(), flat.split([p.numel() for p in model.parameters()]), strict=True
        ):
            parameter.grad = mean.view_as(parameter)
        guarded.step()
        if manager.current_step() == step + 1:
            note(step, manager.num_participants() * BATCH // 2, manager.num_participants())


if __name__ == "__main__":
    torch.set_num_threads(1)
    share_the_device()
    model = make_model().to(DEVICE)
    optimizer = torch.optim.Adam(model.parameters())
    data = torch.utils.data.TensorDataset(
        torch.rand(SAMPLES, 1, 28, 28), torch.randint(10, (SAMPLES,))
    )
    {"convoy": with_convoy, "torchrun": with_torchrun, "torchft": with_torchft}[sys.argv[1]]()
