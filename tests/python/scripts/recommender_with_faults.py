"""The recommender. A server is killed in its second epoch, and a trainer in its third."""

import os
import signal
from collections import Counter
from pathlib import Path

import recommender

import convoy

loss = recommender.Recommender.loss
steps = Counter()


def loss_with_faults(model, batch):
    job = convoy.init()
    epoch = job.active_range.epoch
    steps[epoch] += 1
    is_first_start = os.environ["CONVOY_RESTART_COUNT"] == "0"
    if steps[epoch] == 40 and job.rank == 1 and epoch in (1, 2) and is_first_start:
        port = os.environ["PADDLE_PSERVERS_IP_PORT_LIST"].rpartition(":")[2]
        server = int(Path(f"server.{port}").read_text())
        os.kill(server if epoch == 1 else os.getpid(), signal.SIGKILL)
    return loss(model, batch)


recommender.Recommender.loss = loss_with_faults
recommender.main()
