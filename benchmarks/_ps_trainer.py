"""A recommender for `./dev bench ps`. It kills a server halfway between two saves, a few times."""

import os
import signal
import sys
import time
from pathlib import Path

import torch
from torch import nn

import convoy

interval, kills = float(sys.argv[1]), int(sys.argv[2])
job = convoy.init(device="cpu", save_interval=interval)
if job.is_server:
    Path("server").write_text(str(os.getpid()))
    job.run_server()
    sys.exit()

torch.manual_seed(0)
tables = [convoy.ps.Embedding(f"t{i}", 16, "adagrad") for i in range(8)]
layers = nn.Sequential(nn.Linear(128, 256), nn.ReLU(), nn.Linear(256, 1))
head = convoy.ps.Dense("head", layers, "adam", lr=0.001)
log, killed = Path("steps").open("a", buffering=1), Path("killed")  # noqa: SIM115
killed.touch()
last_used_save = max(Path("saves").glob("step-*/manifest.json"), default=None)

for _ in job.epochs(1):
    for step in job.batches(range(10**9)):
        keys = (1e6 ** torch.rand(8, 1024)).long()
        head(
            torch.cat([t(k) for t, k in zip(tables, keys, strict=True)], 1)
        ).sin().mean().backward()
        print(step, time.time(), file=log)
        done = [int(line) for line in killed.read_text().split()]
        if done and step <= done[-1] + 20:
            continue
        if len(done) == kills:
            job.stop()
        elif (save := max(Path("saves").glob("step-*/manifest.json"), default=None)) and (
            save != last_used_save and time.time() > save.stat().st_mtime + interval / 2
        ):
            last_used_save = save
            killed.write_text(" ".join(map(str, [*done, step])))
            os.kill(int(Path("server").read_text()), signal.SIGKILL)
