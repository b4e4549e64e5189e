"""Predicts clicks from 13 numbers and 26 categories, each of which has a table on the servers.

convoy run --server_num 2 --trainer_num 2 examples/recommender/clicks.py [train.txt]

The file is in the layout of Criteo's click logs, which have their own terms of use. Without a file,
the clicks are made up by a hidden model, so the AUC shows only that training works.
"""

import argparse
import csv
import sys
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import torch
from torch import nn

import convoy

NUMBERS, CATEGORIES, DIM = 13, 26, 16
MISSING = -1
AUC_BINS = 1 << 16


class Clicks(NamedTuple):
    labels: torch.Tensor
    numbers: torch.Tensor
    keys: torch.Tensor

    def take(self, rows: slice | torch.Tensor) -> "Clicks":
        return Clicks(*(column[rows] for column in self))


def parse_field(index: int, text: str) -> int:
    is_key = index > NUMBERS
    try:
        if index == 0:
            return ("0", "1").index(text)
        if not text:
            return MISSING if is_key else 0
        # pandas writes 5.0 for 5 in a column that has gaps.
        value = int(text, 16) if is_key else int(text.removesuffix(".0"))
        if (0 if is_key else -(2**63)) <= value < 2**63:
            return value
    except ValueError:
        pass
    kind = "a hexadecimal key below 2^63" if is_key else "a 64-bit integer" if index else "0 or 1"
    raise ValueError(f"field {index + 1} is {text!r:.40}, which is not {kind}")


def read_criteo(path: Path, most: int) -> Clicks:
    """A line is a label, 13 integers and 26 hexadecimal numbers, between tabs. Some are empty."""
    width = 1 + NUMBERS + CATEGORIES
    table = torch.empty(most, width, dtype=torch.int64)
    count = 0
    with path.open(encoding="utf-8-sig", newline="") as file:
        lines = csv.reader(file, delimiter="\t")
        filled = (fields for fields in lines if any(map(str.strip, fields)))
        for count, fields in enumerate(islice(filled, most), 1):
            try:
                if len(fields) != width:
                    raise ValueError(f"needs {width} fields between tabs, and has {len(fields)}")
                row = [parse_field(index, text) for index, text in enumerate(fields)]
            except ValueError as error:
                raise ValueError(f"line {lines.line_num}: {error}") from None
            table[count - 1] = torch.tensor(row)
    labels, numbers, keys = table[:count].split([1, NUMBERS, CATEGORIES], dim=1)
    return Clicks(labels[:, 0].float(), numbers.clamp(min=0).float().log1p(), keys)


def made_up(count: int) -> Clicks:
    random = torch.Generator().manual_seed(0)
    # Small keys are far more common than large ones, and a tenth are missing.
    keys = (1000 ** torch.rand(count, CATEGORIES, generator=random)).long() - 2
    numbers = torch.rand(count, NUMBERS, generator=random)
    effects = 0.4 * torch.randn(CATEGORIES, 1000, generator=random)
    logits = effects[torch.arange(CATEGORIES), keys].sum(1) + numbers[:, 0] - 1.5
    return Clicks(torch.bernoulli(logits.sigmoid(), generator=random), numbers, keys)


class ClickModel(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tables = nn.ModuleList(
            convoy.ps.Embedding(f"c{i}", DIM, "rowwise_adagrad", lr=0.05, padding_idx=MISSING)
            for i in range(CATEGORIES)
        )
        width = NUMBERS + CATEGORIES * DIM
        self.layers = nn.Sequential(nn.Linear(width, 128), nn.ReLU(), nn.Linear(128, 1))

    def forward(self, batch: Clicks) -> torch.Tensor:
        columns = batch.keys.unbind(1)
        convoy.ps.prefetch(self.tables, columns)  # One round trip for all tables.
        rows = [table(keys) for table, keys in zip(self.tables, columns, strict=True)]
        return self.layers(torch.cat([batch.numbers, *rows], dim=1)).squeeze(1)


def auc_over_trainers(job: convoy.Job, chances: torch.Tensor, labels: torch.Tensor) -> float:
    """The mean of the trainers' own AUCs would be wrong, so they add up histograms instead."""
    bins = (chances * AUC_BINS).long().clamp(max=AUC_BINS - 1) + AUC_BINS * labels.long()
    counts = job.all_reduce(torch.bincount(bins, minlength=2 * AUC_BINS)).double()
    others, clicks = counts.view(2, AUC_BINS)
    pairs = (clicks * (others.cumsum(0) - others / 2)).sum()
    return (pairs / (clicks.sum() * others.sum())).item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, nargs="?")
    parser.add_argument("--rows", type=int, default=200_000, help="the most that are used")
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--batch", type=int, default=512, help="over all trainers")
    arguments = parser.parse_args()
    if min(arguments.rows, arguments.batch) < 1:
        parser.error("--rows and --batch must be at least 1")

    job = convoy.init(device="cpu")
    if job.is_server:
        job.run_server()
        return

    try:
        file = arguments.file
        data = read_criteo(file, arguments.rows) if file else made_up(arguments.rows)
    except (OSError, ValueError, csv.Error) as error:
        sys.exit(f"{file}: {error}")
    # The last tenth is the newest, and is held out.
    split = len(data.labels) * 9 // 10
    steps = split // arguments.batch
    if steps == 0 or arguments.batch < job.world_size:
        sys.exit(f"{split} rows and batches of {arguments.batch} are too few for the trainers")
    if len(data.labels[split:].unique()) < 2:
        sys.exit("an AUC needs rows with and without a click in the last tenth. Use more rows")
    held_out = data.take(slice(split + job.rank, None, job.world_size))

    model = ClickModel()
    # Given the model, the optimizer also clips the tables' gradients and schedules their rates.
    optimizer = convoy.DistributedOptimizer(torch.optim.Adam(model.parameters()), model=model)
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0.1, steps * arguments.epochs)
    job.track(model=model, optimizer=optimizer, scheduler=scheduler)

    for epoch in job.epochs(arguments.epochs):
        order = torch.randperm(split, generator=torch.Generator().manual_seed(epoch))
        for rows in job.batches(order.split(arguments.batch)[:steps]):
            batch = data.take(rows[job.rank :: job.world_size])
            loss = nn.functional.binary_cross_entropy_with_logits(model(batch), batch.labels)
            optimizer.minimize(loss, clip_norm=1)
            scheduler.step()
        with torch.no_grad():
            auc = auc_over_trainers(job, model(held_out).sigmoid(), held_out.labels)
        if job.rank == 0:
            print(f"epoch {epoch}: held-out AUC {auc:.4f}")


if __name__ == "__main__":
    main()
