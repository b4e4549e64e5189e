"""Every optimizer of torch.optim in each of its forms, on a small model of each type and layout.

As a script, it trains them all under job.steps, and rank 1 dies once on the way.
"""

import inspect
import itertools
import json
import os
import random
import signal
import sys
import warnings
from pathlib import Path

import torch
from exact import describe
from torch import nn

import convoy

OPTIMIZERS = {
    name: cls
    for name, cls in sorted(vars(torch.optim).items())
    if inspect.isclass(cls) and issubclass(cls, torch.optim.Optimizer) and name != "Optimizer"
}
TYPES = (torch.float32, torch.float64, torch.bfloat16, torch.float16, torch.complex64)
FORMATS = (torch.contiguous_format, torch.channels_last)
# Each is drawn for the optimizers that have it.
SETTINGS = {
    "amsgrad": (False, True),
    "centered": (False, True),
    "maximize": (False, True),
    "momentum": (0.5, 0.9),
    "weight_decay": (0, 0.1),
}
SHARDS = 2


class Trainee(nn.Module):
    """Its weights are multiplied by the data, which works for every type."""

    def __init__(self, shapes, dtype, memory_format, generator):
        super().__init__()
        values = (torch.randn(shape, generator=generator).to(dtype) for shape in shapes)
        self.weights = nn.ParameterList(
            v.contiguous(memory_format=memory_format) if v.dim() == 4 else v for v in values
        )

    def forward(self, seed):
        generator = torch.Generator().manual_seed(seed)
        targets = (torch.randn(w.shape, generator=generator) for w in self.weights)
        pairs = zip(self.weights, targets, strict=True)
        return sum((w * t.to(w.dtype) - 1).abs().float().square().mean() for w, t in pairs)


def build_one(name, form, dtype, memory_format, seed, mesh):
    draw = random.Random(f"{seed} {name} {form} {dtype} {memory_format}")
    accepted = inspect.signature(OPTIMIZERS[name]).parameters
    options = {key: draw.choice(values) for key, values in SETTINGS.items() if key in accepted}
    if isinstance(getattr(accepted.get("eps"), "default", None), float):
        options["eps"] = 1e-3  # The default is 0 in float16.
    options |= {"foreach": False} if form == "plain" and "foreach" in accepted else {}
    options |= {form: True} if form != "plain" else {}
    shapes = [(6, 4)] if name == "Muon" else [(5, 3, 2, 2), (7,)]
    model = Trainee(
        shapes, dtype, memory_format, torch.Generator().manual_seed(draw.getrandbits(32))
    )
    if mesh is not None:
        from torch.distributed.fsdp import fully_shard

        fully_shard(model, mesh=mesh)
    if name == "LBFGS":
        options["max_iter"] = 2
    return {"model": model, "optimizer": OPTIMIZERS[name](model.parameters(), lr=0.01, **options)}


def train_one(index, model, optimizer):
    def closure():
        optimizer.zero_grad()
        loss = model(index)
        loss.backward()
        for weight in model.parameters() if isinstance(optimizer, torch.optim.SparseAdam) else ():
            weight.grad = weight.grad.to_sparse()
        return loss

    optimizer.step(closure)
    optimizer.zero_grad()


def build_all(seed, mesh=None, only=None):
    """Those that torch itself can train, or else those named by `only`."""
    warnings.simplefilter("ignore")
    forms = ("plain", "foreach", "fused")
    formats = FORMATS if mesh is None else FORMATS[:1]  # FSDP2 takes only contiguous weights.
    grid = {}
    for case in itertools.product(OPTIMIZERS, forms, TYPES, formats):
        label = " ".join(map(str, case))
        if only is None:
            try:
                train_one(0, **build_one(*case, seed, mesh))
            except (TypeError, ValueError, RuntimeError, AssertionError):
                continue
        if only is None or label in only:
            grid[label] = build_one(*case, seed, mesh)
    return grid


def described(grid):
    return {label: json.dumps(describe(case)) for label, case in grid.items()}


def train_under_steps(seed, kill_at):
    job = convoy.init(device="cpu")
    grid = build_all(seed)
    # These need a closure or sparse gradients, so each worker steps them alike after the commit.
    apart = {k: case for k, case in grid.items() if k.startswith(("LBFGS", "SparseAdam"))}
    summed = [case for label, case in grid.items() if label not in apart]
    job.track(grid=grid, progress=(progress := {"steps since the join": 0}))
    is_joiner = Path("killed").exists()
    for step in job.steps(range(SHARDS), batch=SHARDS, shards=SHARDS, epochs=-1):
        if progress["steps since the join"] == 2 or step.index == -kill_at:
            break
        if step.index == kill_at and job.rank == 1 and not is_joiner:
            Path("killed").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        for sample in step:
            step.backward(sum(c["model"](SHARDS * step.index + int(sample)) for c in summed))
        if step.commit([case["optimizer"] for case in summed]):
            for case in apart.values():
                train_one(step.index, **case)
            progress["steps since the join"] += step.index >= kill_at > 0 and job.world_size == 2
    name = "joiner" if is_joiner else "undisturbed" if kill_at < 0 else "survivor"
    Path(name).write_text(json.dumps([step.index, described(grid)]))


if __name__ == "__main__":
    train_under_steps(*map(int, sys.argv[1:]))
