"""Trains a small CNN on Fashion-MNIST, or on MNIST given --data DIR.

convoy run --nproc-per-node 2 --chaos examples/mnist/mnist.py
convoy run --nproc-per-node 2 examples/mnist/mnist.py --strategy examples/mnist/strategies/amp.toml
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

START = time.monotonic()


def make_model() -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(1, 16, 5),
        nn.MaxPool2d(2),
        nn.BatchNorm2d(16),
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


def show_progress(job: convoy.Job, done: int, total: int, loss: float) -> None:
    if job.rank != 0 or (done % 20 != 0 and done != total):
        return
    filled = 30 * done // total
    bar = "#" * filled + "." * (30 - filled)
    line = f"[{bar}] step {done}/{total}  loss {loss:.6f}  {time.monotonic() - START:.0f} s"
    print(f"\r{line}", end="\n" if done == total else "", flush=True)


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
    parser.add_argument("--steps", type=int, default=sys.maxsize, help="stop after this many steps")
    parser.add_argument("--strategy", type=Path, help="train by this file, in a loop over epochs")
    return parser.parse_args()


def loss_of(
    model: nn.Module, device: torch.device, x: torch.Tensor, y: torch.Tensor
) -> torch.Tensor:
    return F.cross_entropy(model(as_input(x, device)), y.to(device))


def train_in_steps(
    job: convoy.Job,
    model: nn.Module,
    data: TensorDataset,
    total: int,
    arguments: argparse.Namespace,
) -> None:
    """Workers may come and go, and the weights are the same on any number of them."""
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, total)
    job.track(model=model, optimizer=optimizer, scheduler=scheduler)
    for step in job.steps(
        data, batch=arguments.batch, shards=arguments.shards, epochs=arguments.epochs
    ):
        if step.index == total:
            break
        for x, y in step:
            step.backward(loss_of(model, job.device, x, y))
        if step.commit(optimizer):
            scheduler.step()
            show_progress(job, step.index + 1, total, step.loss)


def optimizer_for(strategy: convoy.Strategy, model: nn.Module) -> torch.optim.Optimizer:
    if strategy.lars:
        return torch.optim.SGD(model.parameters(), 5e-3 / strategy.lars_configs["lars_coeff"], 0.9)
    if strategy.dgc or strategy.localsgd or strategy.adaptive_localsgd:
        return torch.optim.SGD(model.parameters(), 0.05, 0.9)
    return torch.optim.Adam(model.parameters(), 2e-2 if strategy.lamb else 3e-3)


def train_by_strategy(
    job: convoy.Job,
    model: nn.Module,
    data: TensorDataset,
    total: int,
    arguments: argparse.Namespace,
) -> None:
    """The usual loop, which takes every strategy. After a failure it resumes from a checkpoint."""
    try:
        strategy = convoy.Strategy.from_file(arguments.strategy)
        model = convoy.DataParallel(model)
        optimizer = convoy.DistributedOptimizer(optimizer_for(strategy, model), strategy, model)
    except ValueError as error:
        sys.exit(f"mnist: {error}")
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, total)
    job.track(model=model, optimizer=optimizer, scheduler=scheduler)
    for epoch in job.epochs(arguments.epochs):
        order = torch.randperm(len(data), generator=torch.Generator().manual_seed(epoch))
        batches = order.split(arguments.batch)
        for chosen in job.batches(batches[: max(total - epoch * len(batches), 0)]):
            with optimizer.autocast():
                loss = loss_of(model, job.device, *data[chosen[job.rank :: job.world_size]])
            optimizer.minimize(loss)
            scheduler.step()
            show_progress(job, scheduler.last_epoch, total, loss.item())


def main() -> None:
    arguments = parse_arguments()
    try:
        images, labels = load_split(arguments.data, "train")
        test_images, test_labels = load_split(arguments.data, "t10k")
    except ValueError as error:
        sys.exit(f"mnist: {error}")

    per_epoch = -(-len(images) // max(arguments.batch, 1))
    total = min(arguments.epochs * per_epoch, arguments.steps)
    if total < 1:
        sys.exit("mnist: --epochs and --steps must be at least 1")

    job = convoy.init()
    torch.manual_seed(0)
    model = make_model().to(job.device)
    train = train_by_strategy if arguments.strategy else train_in_steps
    train(job, model, TensorDataset(images, labels), total, arguments)

    if job.rank == 0:
        score = accuracy(model, job.device, test_images, test_labels)
        print(f"test accuracy {score:.2%}; digest of the weights {digest(model)}")


if __name__ == "__main__":
    main()
