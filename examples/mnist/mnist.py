"""Trains a small CNN on Fashion-MNIST, or on MNIST given --data DIR.

convoy run --nproc-per-node 2 --chaos examples/mnist/mnist.py
"""

import argparse
import hashlib
import sys
import time
from pathlib import Path

import torch
import torch.nn.functional as F
from idx import FASHION_MNIST, load_split
from torch import nn
from torch.utils.data import TensorDataset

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
        nn.Dropout(0.1),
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
    model: nn.Module, device: torch.device, images: torch.Tensor, labels: torch.Tensor
) -> float:
    model.eval()
    guesses = [model(as_input(some, device)).argmax(1).cpu() for some in images.split(500)]
    return (torch.cat(guesses) == labels).float().mean().item()


def digest(model: nn.Module) -> str:
    weights = (tensor.cpu().view(-1).view(torch.uint8) for tensor in model.state_dict().values())
    return hashlib.sha256(bytes(torch.cat(list(weights)).tolist())).hexdigest()[:16]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Trains a small CNN on Fashion-MNIST or MNIST.")
    parser.add_argument("--data", type=Path, default=FASHION_MNIST, help="folder of IDX files")
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--batch", type=int, default=128, help="images a step, over all ranks")
    parser.add_argument("--shards", type=int, default=4, help="the most workers that can share it")
    parser.add_argument("--steps", type=int, help="stop after this many steps")
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    try:
        images, labels = load_split(arguments.data, "train")
        test_images, test_labels = load_split(arguments.data, "t10k")
    except ValueError as error:
        sys.exit(f"mnist: {error}")

    per_epoch = -(-len(images) // max(arguments.batch, 1))
    total = min(arguments.epochs * per_epoch, arguments.steps or sys.maxsize)
    if total < 1:
        sys.exit("mnist: --epochs and --steps must be at least 1")

    job = convoy.init()
    torch.manual_seed(0)
    model = make_model().to(job.device)
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, total)
    job.track(model=model, optimizer=optimizer, scheduler=scheduler)

    start = time.monotonic()
    data = TensorDataset(images, labels)
    for step in job.steps(
        data, batch=arguments.batch, shards=arguments.shards, epochs=arguments.epochs
    ):
        if step.index == total:
            break
        for x, y in step:
            step.backward(F.cross_entropy(model(as_input(x, job.device)), y.to(job.device)))
        if step.commit(optimizer):
            scheduler.step()
            done = step.index + 1
            if job.rank == 0 and (done % 20 == 0 or done == total):
                show_progress(done, total, step.loss, time.monotonic() - start)

    if job.rank == 0:
        score = accuracy(model, job.device, test_images, test_labels)
        print(f"test accuracy {score:.2%}; digest of the weights {digest(model)}")


if __name__ == "__main__":
    main()
