"""Trains tables whose result shows each batch, and kills processes where its arguments say.

Each argument is EPOCH:BATCH:VICTIM. The victim is a trainer's rank, or "s" and a server's number.
With "w" in place of "s", the server is killed while it writes the next save. With "o", a client
that is no trainer changes a table just before the kill. With "v", trainer 0 saves the tables itself
and then dies. With "f", it puts a file where the tables' folder is to be.
"""

import hashlib
import os
import signal
import sys
import threading
from contextlib import suppress
from pathlib import Path

import torch
from launching import wait_until

import convoy

MODE, LOOP, EPOCHS, BATCHES = os.environ["MODE"], os.environ["LOOP"], 4, 12
job = convoy.init(device="cpu")
print(f"trainer {job.rank} starts", flush=True)
client = convoy.ps.client()
client.set_mode(MODE, geo_steps=3)
counts = convoy.ps.Embedding("counts", 1, lr=1 if MODE == "async" else 2, init_range=0)
rows = convoy.ps.Embedding("rows", 8, "adam")
torch.manual_seed(0)
head = convoy.ps.Dense("head", torch.nn.Linear(8, 1), "adagrad")
client.assign("counts", [-1 - job.rank], [[0]])
seen = torch.zeros(1)
job.track(seen=seen)


def kill_server(number):
    port = os.environ["PADDLE_PSERVERS_IP_PORT_LIST"].split(",")[number].rpartition(":")[2]
    with suppress(ProcessLookupError, ValueError):
        os.kill(int(Path(f"server.{port}").read_text()), signal.SIGKILL)


def kill_in_save(number, earlier):
    wait_until(lambda: set(Path("saves/tables").glob("step-*")) - earlier, pause=0.0002)
    kill_server(number)


def inject(epoch, batch):
    for fault in sys.argv[1:]:
        place, _, victim = fault.rpartition(":")
        if place == f"{epoch}:{batch}" and victim == "v" and job.rank == 0:
            client.save("own", epoch)
        is_own = victim == str(job.rank) or (job.rank == 0 and not victim.isdigit())
        if place != f"{epoch}:{batch}" or not is_own or Path(fault).exists():
            continue
        Path(fault).touch()
        if victim == "f":
            Path("saves/tables").touch()
            continue
        if victim.isdigit() or victim == "v":
            os.kill(os.getpid(), signal.SIGKILL)
        if victim[0] == "o":
            outsider = convoy.ps.Client(os.environ["PADDLE_PSERVERS_IP_PORT_LIST"])
            outsider.assign("counts", range(90), torch.full((90, 1), 1000.0))
        if victim[0] in "so":
            kill_server(int(victim[1:]))
        else:
            earlier = set(Path("saves/tables").glob("step-*"))
            threading.Thread(target=kill_in_save, args=(int(victim[1:]), earlier)).start()


for epoch in job.epochs(EPOCHS):
    batches = job.batches(range(BATCHES), save_every=4) if LOOP == "batches" else range(BATCHES)
    for batch in batches:
        inject(epoch, batch)
        number = (epoch * BATCHES + batch) * job.world_size + job.rank
        # Many rows make a save take long enough for a kill to fall inside it.
        keys = torch.randint(50_000, (2000,), generator=torch.Generator().manual_seed(number))
        own = torch.tensor([number, -1 - job.rank])
        (head(rows(keys)).sin().mean() + counts(own).sum()).backward()
        seen += 1

total = job.all_reduce(seen.clone()).item()
if job.rank == 0:
    pushes = client.pull("counts", range(-2, EPOCHS * BATCHES * 2)).flatten().neg().tolist()
    parts = client.pull("rows", range(50_000), create=False), client.pull_dense("head")
    digest = hashlib.sha256(b"".join(part.numpy().tobytes() for part in parts)).hexdigest()
    print(f"seen {total:g}, pushes {sorted(set(pushes))}, digest {digest}")
job.barrier()
