"""Skips a step on TeamChanged, and gives Gloo a wrong argument. With "die", rank 1 dies once."""

import os
import signal
import sys
from pathlib import Path

import torch
import torch.distributed as dist

import convoy

job = convoy.init(device="cpu")
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.BatchNorm1d(2), torch.nn.Linear(2, 1))
optimizer = torch.optim.SGD(model.parameters(), 0.1)
job.track(model=model, optimizer=optimizer)
for step in job.steps(torch.randn(48, 2), batch=8, shards=2, epochs=1):
    try:
        for x in step:
            step.backward(model(x).square().mean())
            if (step.index, job.rank, sys.argv[1]) == (3, 1, "die") and not Path("died").exists():
                Path("died").touch()
                os.kill(os.getpid(), signal.SIGKILL)
            dist.barrier()
    except convoy.TeamChanged:
        print("skipped step", step.index)
        continue
    if step.commit(optimizer) and step.index == 1:
        try:
            dist.all_reduce(torch.ones(2), dist.ReduceOp.BAND)
        except RuntimeError as error:
            print("refused:", type(error).__name__, error)
print("result", [value.tolist() for value in model.state_dict().values()])
