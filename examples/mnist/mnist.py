"""Trains a small CNN on Fashion-MNIST, or on MNIST given --data DIR.

convoy run --nproc-per-node 2 examples/mnist/mnist.py
"""

import argparse
import sys
import time
from pathlib import Path

import torch
import torch.nn.functional as F
from idx import FASHION_MNIST, load_split
from torch import nn

import convoy


def make_model() -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(1, 16, 5),
        nn.MaxPool2d(2),
        nn.ReLU(),
        nn.Conv2d(16, 32, 5),
        nn.MaxPool2d(2),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(512, 128),
        nn.ReLU(),
        nn.Linear(128, 10),
    )


def as_input(images: torch.Tensor, device: torch.device) -> torch.Tensor:
    return images.to(device).unsqueeze(1) / 127.5 - 1


def show_progress(done: int, total: int, loss: float, seconds: float) -> None:

    filled = 30 * done // total
    bar = "#" * filled + "." * (30 - filled)
    end = "\n" if done == total else ""
    print(f"\r[{bar}] step {done}/{total}  loss {loss:.6f}  {seconds:.0f} s", end=end, flush=True)


@torch.no_grad()
def accuracy(
    job: convoy.Job, model: nn.Module, images: torch.Tensor, labels: torch.Tensor
) -> float:
    model.eval()
    correct = torch.zeros((), dtype=torch.int64, device=job.device)
    for chosen in torch.arange(len(images))[job.rank :: job.world_size].split(500):
        guesses = model(as_input(images[chosen], job.device)).argmax(1)
        correct += (guesses == labels[chosen].to(job.device)).sum()
    return job.all_reduce(correct).item() / len(images)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Trains a small CNN on Fashion-MNIST or MNIST.")
    parser.add_argument("--data", type=Path, default=FASHION_MNIST, help="folder of IDX files")
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--batch", type=int, default=128, help="images a step, over all ranks")
    parser.add_argument("--steps", type=int, help="stop after this many steps")
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    try:
        images, labels = load_split(arguments.data, "train")
        test_images, test_labels = load_split(arguments.data, "t10k")
    except ValueError as error:
        sys.exit(f"mnist: {error}")

    job = convoy.init()
    if not job.world_size <= arguments.batch <= len(images):
        sys.exit(f"mnist: --batch must be between {job.world_size} and {len(images)}")
    per_epoch = len(images) // arguments.batch
    total = min(arguments.epochs * per_epoch, arguments.steps or sys.maxsize)
    if total < 1:
        sys.exit("mnist: --epochs and --steps must be at least 1")

    torch.manual_seed(0)
    model = convoy.DataParallel(make_model().to(job.device))
    optimizer = convoy.DistributedOptimizer(torch.optim.Adam(model.parameters(), lr=3e-3))
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, total)

    start = time.monotonic()
    for step in range(total):
        if step % per_epoch == 0:
            batches = torch.randperm(len(images)).split(arguments.batch)  # The same on all ranks.
        mine = batches[step % per_epoch][job.rank :: job.world_size]
        scores = model(as_input(images[mine], job.device))
        # Weighted so that the mean over ranks is the batch's mean, also where shares differ.
        loss = F.cross_entropy(scores, labels[mine].to(job.device), reduction="sum")
        loss = loss * job.world_size / arguments.batch
        optimizer.minimize(loss)
        scheduler.step()
        if (step + 1) % 20 == 0 or step + 1 == total:
            mean = job.all_reduce(loss.detach(), "mean").item()
            if job.rank == 0:
                show_progress(step + 1, total, mean, time.monotonic() - start)

    score = accuracy(job, model, test_images, test_labels)
    if job.rank == 0:
        print(f"test accuracy {score:.2%} on {job.world_size} workers")


if __name__ == "__main__":
    main()
