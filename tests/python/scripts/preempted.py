"""Stops in its third batch until the file `signalled` exists, and then needs all its loaders.

usage: preempted.py epochs|batches SHARING_STRATEGY START_METHOD...

Each start method gets a loader with persistent workers beside the one that the loop trains on.
"""

import sys
from pathlib import Path

import torch
from launching import wait_until
from torch.utils.data import DataLoader

import convoy

BATCHES = 10
torch.multiprocessing.set_sharing_strategy(sys.argv[2])


def main(loop: str, methods: list[str]) -> None:
    job = convoy.init(device="cpu")
    job.track(seen=(seen := []))
    others = [
        DataLoader(
            range(BATCHES), num_workers=1, multiprocessing_context=method, persistent_workers=True
        )
        for method in methods
    ]
    for other in others:
        next(iter(other))
    loader = DataLoader(range(BATCHES), num_workers=2, multiprocessing_context="fork")
    for _ in job.epochs(2):
        for batch in job.batches(loader) if loop == "batches" else loader:
            seen.append(batch.item())
            if len(seen) == 3:
                print("waiting")
                wait_until(Path("signalled").exists)
                print("loaded", [sum(other).item() for other in others])
    print("seen", seen)


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[3:])
