"""The recommender. In the job's first start a server is killed, and in its second a trainer."""

import os
import signal
from pathlib import Path

import recommender

import convoy

loss = recommender.Recommender.loss
steps = 0


def loss_with_faults(model, batch):
    global steps
    job, start = convoy.init(), int(os.environ["CONVOY_RESTART_COUNT"])
    steps += job.active_range.epoch == start + 1
    if steps == 10 and job.rank == 1 and start < 2:
        port = os.environ["PADDLE_PSERVERS_IP_PORT_LIST"].rpartition(":")[2]
        server = int(Path(f"server.{port}").read_text())
        os.kill(os.getpid() if start else server, signal.SIGKILL)
    return loss(model, batch)


recommender.Recommender.loss = loss_with_faults
recommender.main()
