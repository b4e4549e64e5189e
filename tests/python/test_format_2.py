"""The committed checkpoint of format 2, which every later release must load."""

import dataclasses
import enum
import math
import pathlib
import shutil
from collections import defaultdict, deque

import numpy as np
import torch
from exact import describe
from launching import ROOT
from ranks import join, on_ranks
from test_checkpointer import command
from torch import nn

FIXTURE = ROOT / "tests/fixtures/checkpoint-format-2"


class Phase(enum.Enum):
    DECAY = 1


@dataclasses.dataclass
class Settings:
    phase: Phase
    data: pathlib.Path


def untrained():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import DTensor
    from torch.distributed.tensor.placement_types import _StridedShard

    model = nn.Sequential(nn.Conv2d(2, 2, 2), nn.Dropout()).to(memory_format=torch.channels_last)
    for parameter in model.parameters():
        nn.init.ones_(parameter)
    model.temperature = 1.0
    placements = [_StridedShard(0, split_factor=2)]
    strided = DTensor.from_local(torch.zeros(2), init_device_mesh("cpu", (2,)), placements)
    optimizer = torch.optim.SGD([model[0].weight], 0.5, momentum=0.5)
    return {"model": model, "optimizer": optimizer, "strided": strided, "values": {}}


def train(rank, model, optimizer, strided, values):
    """The fixture holds what this leaves. Do not change it: add a state for a new format."""
    optimizer.add_param_group({"params": [model[0].bias]})
    for parameter in model.parameters():
        parameter.grad = torch.full_like(parameter, 2 + rank)
    optimizer.step()
    model[0].bias.requires_grad_(False)
    model[1].eval()
    model.temperature = 0.5
    strided.to_local().copy_(torch.tensor([rank, rank + 2]))
    grid = torch.arange(6.0).view(2, 3)
    values.update(
        rank=rank,
        views=[grid, grid[1:], grid.t()],
        types=[grid.to(torch.complex128), grid.to(torch.float8_e8m0fnu), grid.to_sparse()],
        not_finite=torch.tensor(math.inf),
        settings=Settings(Phase.DECAY, pathlib.Path("a/b")),
        containers=[{1}, deque([2], 3), defaultdict(list, {b"key": [4]}), {np.int32(5): 1j}],
        array=np.ones((2, 3), order="F"),
    )


def run_one_epoch(folder):
    """Returns whether it has trained, and whether the state is that of one epoch."""
    job, state, expected = join(checkpoint_dir=folder), untrained(), untrained()
    job.track(**state)
    epochs = [train(job.rank, **state) for _ in job.epochs(1)]
    train(job.rank, **expected)
    return bool(epochs), (describe(state), state["model"].temperature) == (describe(expected), 0.5)


def test_the_committed_fixture_of_format_2_loads(tmp_path):
    assert "whole" in command("verify", FIXTURE)
    shutil.copytree(FIXTURE, tmp_path / "copy")
    assert on_ranks(2, run_one_epoch, tmp_path / "copy") == [(False, True)] * 2
