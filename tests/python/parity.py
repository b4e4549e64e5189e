"""The model and the procedure of Paddle's data-parallel parity test, on real images."""

import contextlib
import functools
import math

import torch
from idx import FASHION_MNIST, load_split
from torch import nn

STEPS = 5


class Net(nn.Module):
    def __init__(self, with_unused=False):
        super().__init__()
        self.features = nn.Sequential(
            nn.Conv2d(1, 20, 5), nn.MaxPool2d(2), nn.Conv2d(20, 50, 5), nn.MaxPool2d(2)
        )
        self.scores = nn.Linear(800, 10)
        nn.init.normal_(self.scores.weight, std=math.sqrt(2 / (800**2 * 10)))
        self.unused = nn.Linear(3, 3) if with_unused else None

    def forward(self, images):
        return self.scores(self.features(images).flatten(1))


@functools.cache
def samples():
    images, labels = load_split(FASHION_MNIST, "train")
    return images[:64].unsqueeze(1) / 127.5 - 1, labels[:64]


def make_net(rank=0, device="cpu", with_unused=False):
    torch.manual_seed(90 + rank)  # Only a broadcast makes the ranks equal.
    torch.backends.cudnn.allow_tf32 = False
    return Net(with_unused).to(device)


def train(model, optimizer, batch, rank=0, size=1, pieces=1, clear=True, device="cpu"):
    """The loss before each update. All pieces of a share but the last run under no_sync."""
    images, labels = samples()
    share = batch // size // pieces
    losses = [0.0] * STEPS
    for step in range(STEPS):
        for piece in range(pieces):
            first = step * batch + (rank * pieces + piece) * share
            x, y = (t[first : first + share].to(device) for t in (images, labels))
            with model.no_sync() if piece + 1 < pieces else contextlib.nullcontext():
                loss = nn.functional.cross_entropy(model(x), y) / pieces
                loss.backward()
            losses[step] += loss.item()
        optimizer.step()
        if clear:
            optimizer.zero_grad()
    return losses


def adam(model):
    return torch.optim.Adam(model.parameters(), lr=0.001)


def assert_parity(losses_by_rank, batch, tolerance=1e-5, clear=True):
    model = make_net()
    expected = train(model, adam(model), batch, clear=clear)
    means = torch.tensor(losses_by_rank, dtype=torch.float64).mean(0).tolist()
    assert losses_by_rank[0] != losses_by_rank[1], "the ranks had the same samples"
    assert max(abs(a - b) for a, b in zip(means, expected, strict=True)) <= tolerance
