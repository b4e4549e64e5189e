"""A job.steps program with all that makes bits differ. tests/train/steady.cpp is its twin.

usage: steady.py EPOCHS [WORD...]

Each commit appends "step digest rank size pid" to the file `commits`. A file PHASE.RANK is a fault:
that rank deletes it at that phase, and suffers it. The words `slow` and `loaders` change only how
it runs, `wide` is a larger model, and `error:STEP` raises at that step.
"""

import os
import random
import signal
import sys
import time
from contextlib import suppress

import numpy as np
import torch
from states import digest
from torch import nn

import convoy


class Augmented:
    def __len__(self):
        return 70  # The last batch has 6 samples: one full shard, one short and two empty.

    def __getitem__(self, index):
        return torch.rand(4) + random.random() + np.random.rand() + index / 70, index % 2


class Net(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(4, width), nn.BatchNorm1d(width), nn.Dropout(0.3))
        self.sometimes = nn.Linear(width, width)
        self.never = nn.Linear(2, 2)
        self.head = nn.Linear(width, 2)

    def forward(self, x):
        hidden = self.body(x)
        return self.head(self.sometimes(hidden) if torch.rand(()) < 0.3 else hidden)


class Faults:
    """Tracked, so that it hears of each capture and each restore."""

    def __init__(self, job):
        self._job = job
        self.captures = 0
        self.team = None

    def is_due(self, phase):
        for rank in (self._job.rank, "any"):
            with suppress(FileNotFoundError):
                os.unlink(f"{phase}.{rank}")
                return True
        return False

    def kill_at(self, phase):
        if self.is_due(phase):
            os.kill(os.getpid(), signal.SIGKILL)

    def state_dict(self):
        # With a save after every step, a capture for the checksum comes before the saver's.
        # One in a team that is not the last step's is for a transfer.
        self.captures += 1
        if self.team not in (None, self._job.world_size):
            self.kill_at("send")
        elif self.captures == 2:
            self.kill_at("save")
        return {}

    def load_state_dict(self, _):
        self.kill_at("receive")


def train(epochs, *words):
    job = convoy.init(device="cpu")
    torch.manual_seed(0)
    model = convoy.DataParallel(Net(768 if "wide" in words else 8))
    optimizer = convoy.DistributedOptimizer(torch.optim.AdamW(model.parameters(), lr=0.01))
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 7, 0.9)
    faults = Faults(job)
    optimizer.optimizer.register_step_pre_hook(lambda *_: faults.kill_at("update"))
    job.track(model=model, optimizer=optimizer, scheduler=scheduler, faults=faults)

    workers = 2 if "loaders" in words else 0
    for step in job.steps(
        Augmented(), batch=16, shards=4, epochs=int(epochs), loader_workers=workers
    ):
        faults.captures, faults.team = 0, job.world_size
        for x, y in step:
            faults.kill_at("forward")
            if faults.is_due("hang"):
                hang_here()
            if f"error:{step.index}" in words:
                raise RuntimeError("a bad sample")
            step.backward(nn.functional.cross_entropy(model(x), y))
        if "wide" in words:  # The ranks go into the commit together, and a timer kills one there.
            with suppress(convoy.TeamChanged):
                job.barrier()
            if faults.is_due("reduction"):
                signal.setitimer(signal.ITIMER_REAL, (1 + step.index % 8) * 5e-5)
        if not step.commit(optimizer, clip_norm=1.0):
            continue
        faults.kill_at("scheduler")
        scheduler.step()
        with open("commits", "a") as commits:
            commits.write(
                f"{step.index} {digest(model)} {job.rank} {job.world_size} {os.getpid()}\n"
            )
        if faults.is_due("drift"):
            model.head.bias.data += 1
        if step.index % 5 == 0:
            faults.kill_at("evaluation")
            with suppress(convoy.TeamChanged):
                assert job.all_reduce(torch.ones(1)).item() == job.world_size
        if "slow" in words:
            time.sleep(0.02)
    faults.kill_at("after")
    if job.rank == 0:
        print("digest", digest(model))


def hang_here():
    time.sleep(3600)


if __name__ == "__main__":
    train(*sys.argv[1:])
