"""job.steps with known troubles, each set off by a file in the working directory.

usage: troubled.py SECONDS

Rank 1 sleeps that long in every shard. `pause` has rank 0 wait for a sample, and write for how long
to `paused`. `kill` has the last rank print the file and kill itself. `finish` ends the loop.
"""

import os
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path

import torch

import convoy

job = convoy.init(device="cpu")
workers = int(os.environ["CONVOY_WORLD_SIZE"])
step_times = []


def take(name, rank):
    path = Path(name)
    if job.local_rank != rank or not path.exists():
        return None
    text = path.read_text()
    path.unlink()
    return text


class Samples:
    def __len__(self):
        return workers

    def __getitem__(self, index):
        if take("pause", 0) is not None:
            # Long beside a step, however slow the machine.
            seconds = max(2, 10 * (step_times[-1] - step_times[0]) / len(step_times))
            time.sleep(seconds)
            Path("paused").write_text(str(seconds))
        return torch.ones(4)


torch.manual_seed(0)
model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.002)
job.track(model=model, optimizer=optimizer)
for step in job.steps(Samples(), batch=workers, shards=workers, epochs=-1):
    step_times.append(time.monotonic())
    for x in step:
        if (last_words := take("kill", workers - 1)) is not None:
            print(last_words, flush=True)
            os.kill(os.getpid(), signal.SIGKILL)
        if job.local_rank == 1:
            time.sleep(float(sys.argv[1]))
        step.backward((model(x) - 3).square().mean())
    if step.commit(optimizer):
        job.log(answer=torch.tensor(42.0), **{"<i>rank</i>": job.local_rank})
        with suppress(convoy.TeamChanged):
            if job.all_reduce(torch.tensor(float(Path("finish").exists()))) > 0:
                break
