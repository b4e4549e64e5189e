"""One step with 100 MB of gradients. With an argument, it then stays."""

import os
import signal
import sys

import torch

import convoy

job = convoy.init(device="cpu")
model = convoy.DataParallel(torch.nn.Linear(5000, 5000, bias=False))
model(torch.full((1, 5000), float(job.rank))).sum().backward()
assert (model.weight.grad == 0.5).all()
print("pid", os.getpid())
if sys.argv[1:]:
    signal.pause()
