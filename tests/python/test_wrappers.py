"""Torch's wrappers may be on or off, at any depth, between a save and a load."""

import itertools

import torch
from exact import describe
from ranks import join, on_ranks
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import convoy

WRAPPERS = {
    "none": lambda module: module,
    "compile": lambda module: torch.compile(module, backend="eager"),
    "checkpoint": checkpoint_wrapper,
    "ddp": nn.parallel.DistributedDataParallel,
}


def build(outer, inner, seed):
    """Returns the state, and its parts without their wrappers."""
    torch.manual_seed(seed)
    block, head = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)), nn.Linear(2, 2)
    optimizer = torch.optim.Adam([*block.parameters(), *head.parameters()])
    head(block(torch.randn(3, 2))).square().sum().backward()
    optimizer.step()
    block[0].bias.requires_grad_(seed > 0)
    # A submodule of the user's may have the name that DDP gives its own.
    model = nn.ModuleDict({"block": WRAPPERS[inner](block), "module": head})
    return {"model": WRAPPERS[outer](model), "optimizer": optimizer}, [block, head, optimizer]


def load_across_wrappers(folder):
    join()
    forms, wrong = list(itertools.product(WRAPPERS, repeat=2)), []
    for saved in forms:
        state, expected = build(*saved, seed=0)
        with convoy.Checkpointer(folder / "-".join(saved)) as checkpointer:
            checkpointer.save(1, state)
            for loaded in forms:
                state, parts = build(*loaded, seed=1)
                checkpointer.load(state)
                wrong += [] if describe(parts) == describe(expected) else [(saved, loaded)]
    return wrong


def test_a_checkpoint_loads_under_any_other_wrappers(tmp_path):
    assert on_ranks(1, load_across_wrappers, tmp_path) == [[]]
