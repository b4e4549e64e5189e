"""Trains the transformer of _sharded_trainer.py until a second node has done some steps with it.

usage: _joining_trainer.py all | last, for the layers that are trained
"""

import sys
import time
from pathlib import Path

import torch
from _sharded_trainer import BATCH, LENGTH, WORDS, make_model
from torch import nn

import convoy

STEPS_TOGETHER = 6

job = convoy.init(device="cpu")
model = make_model(is_sharded=False)
if sys.argv[1] == "last":
    model.requires_grad_(False)
    list(model.children())[-2].requires_grad_(True)
optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-4)
counts = {"together": 0}
job.track(model=model, optimizer=optimizer, counts=counts)
texts = torch.randint(WORDS, (4 * BATCH, LENGTH))
for step in job.steps(texts, batch=4 * BATCH, shards=4, epochs=-1):
    for text in step:
        step.backward(nn.functional.cross_entropy(model(text).flatten(0, 1), text.flatten()))
    step.commit(optimizer)
    if job.rank == 0:
        with Path("steps").open("a") as log:
            log.write(f"{time.monotonic()} {job.world_size}\n")
    counts["together"] += job.world_size > 1
    if counts["together"] == STEPS_TOGETHER:
        break
