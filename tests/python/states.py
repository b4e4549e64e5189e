"""States for checkpoint tests, and their comparison."""

import hashlib
import math
from collections import Counter, OrderedDict

import numpy as np
import torch
from torch import nn

import convoy

TYPES = ("float32", "float64", "float16", "bfloat16", "int64", "int32", "int16", "int8", "uint8")
TYPES += ("uint16", "uint32", "uint64", "bool", "complex64", "float8_e4m3fn", "float8_e5m2")


def sample_state():
    """The fixture of format 1 holds this. Do not change it: add a state for a new format."""
    grid = torch.arange(12.0).view(3, 4)
    return {
        "types": {name: grid.to(getattr(torch, name)) for name in TYPES},
        "views": [grid.t(), grid[:, 1], grid[1:], torch.ones(1).expand(5), torch.zeros(0, 3)],
        "tied": (grid, grid),
        "scalar": torch.tensor(2.5),
        "numbers": [1, -(2**63), 2**100, 1.0, -0.0, 0.1, math.inf, -math.inf, math.nan, True, None],
        "text": 'ü "quoted" \\ \n \0',
        "bytes": [b"\x00\xff", b""],
        "keys": {1: "int", "1": "text", (1, "a"): "tuple", None: "none", 0.5: "real"},
        "counter": Counter({3: 2, "x": 1}),
        "ordered": OrderedDict(z=1, a=()),
        "numpy": [np.arange(6, dtype=np.uint32).reshape(2, 3).T, np.float32(1.5), np.float64(2)],
        "own": convoy.PerRank({"seen": torch.tensor([4])}),
    }


def make_trained(steps):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 2))
    optimizer = torch.optim.Adam(model.parameters())
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 2])
    for _ in range(steps):
        model(torch.randn(5, 4)).sum().backward()
        optimizer.step()
        scheduler.step()
    return {"model": model, "optimizer": optimizer, "scheduler": scheduler}


def bits(tensor):
    return tensor.detach().clone(memory_format=torch.contiguous_format).view(-1).view(torch.uint8)


def digest(model):
    data = b"".join(bits(tensor).numpy().tobytes() for tensor in model.state_dict().values())
    return hashlib.sha256(data).hexdigest()[:16]


def assert_same(a, b, ordered=True):
    assert type(a) is type(b)
    if hasattr(a, "state_dict"):
        assert_same(a.state_dict(), b.state_dict())
    elif isinstance(a, convoy.PerRank):
        assert_same(a.value, b.value)
    elif isinstance(a, torch.Tensor):
        assert (a.dtype, a.shape) == (b.dtype, b.shape)
        assert a.numel() == 0 or torch.equal(bits(a), bits(b))
    elif isinstance(a, np.ndarray):
        assert a.dtype == b.dtype
        assert np.array_equal(a, b)
    elif isinstance(a, dict):
        assert list(a) == list(b) if ordered else set(a) == set(b)
        for key in a:
            assert_same(a[key], b[key])
    elif isinstance(a, list | tuple):
        for x, y in zip(a, b, strict=True):
            assert_same(x, y)
    else:
        assert repr(a) == repr(b)
