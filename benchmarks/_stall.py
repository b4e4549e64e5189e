"""Prints for how long a save of 1 GiB stops job.batches, and how long a plain copy takes."""

import json
import statistics
import sys
import time
from pathlib import Path

import torch

import convoy

job = convoy.init(device="cpu", checkpoint_dir=sys.argv[1], keep=1, snapshot_budget=0)
weights = torch.nn.ParameterList(torch.rand(4 << 20) for _ in range(64))
copies = [torch.zeros_like(weight) for weight in weights]
optimizer = torch.optim.SGD(weights)
job.track(weights=weights, optimizer=optimizer)
square = torch.rand(1024, 1024)
stalls, plain, left_at = [], [], 0.0
for step in job.batches(range(8), save_every=1):
    stall = time.perf_counter() - left_at
    for _ in range(20):  # Stands for the forward and backward pass.
        square @ square
    start = time.perf_counter()
    optimizer.step()  # It has no gradients, so it only waits for the copy.
    stalls.append(stall + time.perf_counter() - start)
    while step > 0 and not list(Path(sys.argv[1]).glob(f"step-{step:08}.*/manifest.json")):
        time.sleep(0.05)
    time.sleep(0.5)  # For the deletion of the checkpoint before.
    start = time.perf_counter()
    with torch.no_grad():
        for copy, weight in zip(copies, weights, strict=True):
            copy.copy_(weight)
    plain.append((left_at := time.perf_counter()) - start)
print(json.dumps([statistics.median(times[2:]) for times in (stalls, plain)]))
