"""A training script with everything that a resume can get wrong. `events` maps a count of batches
over the whole run to a signal that rank `victim` sends, once, to itself or to its launcher."""

import json
import os
import random
import signal
import sys
from pathlib import Path

import numpy as np
import torch
from states import digest
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset

import convoy

BATCHES = 6


class Noisy(Dataset):
    def __len__(self):
        return 4 * BATCHES

    def __getitem__(self, index):
        return torch.rand(3) + random.random() + np.random.rand() + index, index % 2


class Stream(IterableDataset):
    def __iter__(self):
        order = random.sample(range(len(Noisy())), len(Noisy()))
        return (Noisy()[index] for index in order)


LOADERS = {
    "plain": lambda: DataLoader(Noisy(), 4, shuffle=True),
    "generator": lambda: DataLoader(Noisy(), 4, True, generator=torch.Generator().manual_seed(1)),
    "workers": lambda: DataLoader(Noisy(), 4, True, num_workers=1, multiprocessing_context="fork"),
    "iterable": lambda: DataLoader(Stream(), 4),
}


def train(folder=None, epochs=3, loader="plain", by_batch=False, accumulate=1, events=(), victim=0):
    job = convoy.init(device="cpu", checkpoint_dir=folder, save_interval=0 if folder else None)
    torch.manual_seed(job.rank)
    random.seed(job.rank)
    np.random.seed(job.rank)
    net = nn.Sequential(nn.Linear(3, 8), nn.BatchNorm1d(8), nn.Dropout(0.5), nn.Linear(8, 2))
    model = convoy.DataParallel(net)
    optimizer = convoy.DistributedOptimizer(torch.optim.Adam(model.parameters()))
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 4, 0.5)
    counts = {"batches": 0}
    job.track(model=model, optimizer=optimizer, scheduler=scheduler, counts=counts)
    data, trained = LOADERS[loader](), []
    for epoch in job.epochs(epochs):
        torch.rand(1)
        for x, y in job.batches(data, save_every=5) if by_batch else data:
            fire(dict(events), counts["batches"], job.rank == victim)
            optimizer.backward(nn.functional.cross_entropy(model(x), y))
            trained.append((epoch, counts["batches"]))
            counts["batches"] += 1
            if counts["batches"] % accumulate == 0:
                optimizer.step()
                optimizer.zero_grad()
                scheduler.step()
    return digest(model), trained


def fire(events, count, is_victim):
    mark = Path(f"fired.{count}")
    if is_victim and count in events and not mark.exists():
        mark.touch()
        target, number = events[count]
        if target == "nobody":  # It waits for the test to kill it.
            signal.pause()
        os.kill(
            os.getpid() if target == "worker" else int(Path("launcher.pid").read_text()), number
        )
        while target == "launcher" and not Path("passed on").exists():
            os.sched_yield()


if __name__ == "__main__":
    final, done = train(**json.loads(sys.argv[1]))
    print(f"digest {final} from batch {done[0][1] if done else None}")
