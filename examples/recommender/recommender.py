"""Predicts MovieLens ratings, with the embeddings of users and movies on parameter servers.

convoy run --server_num 2 --trainer_num 2 examples/recommender/recommender.py ml-100k/u.data

Give the launcher --checkpoint-dir DIR, and the job outlives killed servers and trainers. predict.py
then serves the result.
"""

import argparse
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import torch
from ratings import RatingsError, read_ratings
from torch import nn

import convoy

DIM = 16
LR = 0.05
INIT_RANGE = 0.05
PENALTY = 0.1


class Ratings(NamedTuple):
    users: torch.Tensor
    items: torch.Tensor
    stars: torch.Tensor

    def take(self, indices: torch.Tensor) -> "Ratings":
        return Ratings(*(column[indices] for column in self))


def load(path: Path) -> tuple[Ratings, Ratings]:
    """Nine tenths to train on, and one held out."""
    types = (torch.int64, torch.int64, torch.float32)
    columns = zip(read_ratings(path), types, strict=True)
    ratings = Ratings(*(torch.frombuffer(column, dtype=kind) for column, kind in columns))
    count = len(ratings.stars)
    if count < 10:
        raise RatingsError(f"{path} has {count} ratings, too few to hold a tenth out")
    order = torch.randperm(count, generator=torch.Generator().manual_seed(0))
    return ratings.take(order[count // 10 :]), ratings.take(order[: count // 10])


def on_servers(name: str) -> nn.Module:
    return convoy.ps.Embedding(name, DIM + 1, "adagrad", LR, init_range=INIT_RANGE)


class Recommender(nn.Module):
    """The mean rating, a bias of the user and of the movie, and how well their factors agree."""

    def __init__(self, mean: float, embedding: Callable[[str], nn.Module] = on_servers) -> None:
        super().__init__()
        self.mean = mean
        self.users = embedding("users")
        self.items = embedding("items")

    def forward(self, batch: Ratings) -> tuple[torch.Tensor, torch.Tensor]:
        """The errors, and the penalty on the factors' size."""
        user, item = self.users(batch.users), self.items(batch.items)
        stars = self.mean + user[:, 0] + item[:, 0] + (user[:, 1:] * item[:, 1:]).sum(1)
        return stars - batch.stars, (user[:, 1:].square() + item[:, 1:].square()).sum(1)

    def loss(self, batch: Ratings) -> torch.Tensor:
        errors, sizes = self(batch)
        return (errors.square() + PENALTY * sizes).mean()


def batches(ratings: Ratings, epoch: int, size: int, rank: int, ranks: int) -> Iterator[Ratings]:
    """This trainer's share of each of the epoch's batches."""
    order = torch.randperm(len(ratings.stars), generator=torch.Generator().manual_seed(epoch))
    shares = (batch[rank::ranks] for batch in order.split(size))
    return (ratings.take(share) for share in shares if len(share) > 0)


def train_epoch(model: Recommender, remaining: Iterator[Ratings]) -> None:
    batch = next(remaining, None)
    while batch is not None:
        loss = model.loss(batch)
        if (batch := next(remaining, None)) is not None:
            convoy.ps.prefetch([model.users, model.items], [batch.users, batch.items])
        loss.backward()  # The servers run the optimizer.


def rmse(errors: torch.Tensor) -> float:
    return errors.double().square().mean().sqrt().item()


@torch.no_grad()
def evaluate(model: Recommender, held_out: Ratings) -> float:
    return rmse(torch.cat([model(batch)[0] for batch in batches(held_out, 0, 65536, 0, 1)]))


def movie_mean_baseline(train: Ratings, held_out: Ratings) -> float:
    """Each movie's mean rating, with one imagined rating at the overall mean."""
    movies, places = torch.cat([train.items, held_out.items]).unique(return_inverse=True)
    known, asked = places.split([len(train.items), len(held_out.items)])
    sums = torch.bincount(known, train.stars, len(movies)) + train.stars.mean()
    return rmse((sums / (torch.bincount(known, minlength=len(movies)) + 1))[asked] - held_out.stars)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "ratings", type=Path, help="u.data, ratings.dat, ratings.csv, or its folder"
    )
    parser.add_argument("--mode", choices=["sync", "async", "geo"], default="sync")
    parser.add_argument("--epochs", type=int, default=15)
    parser.add_argument("--batch", type=int, default=1024, help="over all trainers")
    arguments = parser.parse_args()
    if arguments.batch < 1:
        parser.error("--batch must be at least 1")

    job = convoy.init(device="cpu")
    if job.is_server:
        job.run_server()
        return

    try:
        train, held_out = load(arguments.ratings)
    except RatingsError as error:
        sys.exit(str(error))
    convoy.ps.client().set_mode(arguments.mode)
    model = Recommender(train.stars.mean().item())
    convoy.ps.client().create_dense("mean", [model.mean])  # So that it is saved with the tables.

    for epoch in job.epochs(arguments.epochs):
        train_epoch(model, batches(train, epoch, arguments.batch, job.rank, job.world_size))
        job.barrier()
        if job.rank == 0:
            print(f"epoch {epoch}: held-out RMSE {evaluate(model, held_out):.4f}")

    if job.rank == 0:
        print(f"held-out RMSE on {len(held_out.stars)} ratings, lower is better:")
        print(f"  embeddings         {evaluate(model, held_out):.6f}")
        print(f"  each movie's mean  {movie_mean_baseline(train, held_out):.6f}")
        print(f"  the overall mean   {rmse(held_out.stars - model.mean):.6f}")


if __name__ == "__main__":
    main()
