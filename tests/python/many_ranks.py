"""many_ranks.py RANKS BACKEND: what a large job costs each rank, as JSON. It needs root.

The ranks are real processes, 8 to a machine, where a machine is a UTS namespace. With the backend
"fake", torch's fake process group stands in for NCCL. Convoy's own connections are real, on
loopback. This process plays the launcher.
"""

import ctypes
import gc
import json
import os
import resource
import signal
import socket
import struct
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from datetime import timedelta
from pathlib import Path

import torch
import torch._dynamo
import torch.distributed as dist
import torch.testing._internal.distributed.fake_pg
from launching import free_port
from torch.distributed.tensor import DTensor, Shard

import convoy

A_MACHINE = 8
NEW_UTS_NAMESPACE, NEW_NETWORK_NAMESPACE, SET_PARENT_DEATH_SIGNAL = 0x04000000, 0x40000000, 1
PHASES = ["set-up", "save", "first team", "regrouping"]


def private_bytes():
    lines = Path("/proc/self/smaps_rollup").read_text().splitlines()
    return sum(int(line.split()[1]) << 10 for line in lines if line.startswith("Private_"))


def be_a_rank(rank, size, backend, folder, parent):
    assert ctypes.CDLL(None).unshare(NEW_UTS_NAMESPACE) == 0, "this needs root"
    socket.sethostname(f"machine{rank // A_MACHINE}")
    resource.setrlimit(
        resource.RLIMIT_NOFILE, (1024, resource.getrlimit(resource.RLIMIT_NOFILE)[1])
    )
    os.environ.update(RANK=str(rank), CONVOY_RANK=str(rank))
    start = time.process_time()

    def end_phase():
        """Waits for the other ranks, at no cost."""
        nonlocal start
        seconds = time.process_time() - start
        parent.send(
            json.dumps([len(os.listdir("/proc/self/fd")), seconds, private_bytes()]).encode()
        )
        parent.recv(1)
        start = time.process_time()

    if backend == "fake":
        store = convoy._native.open_store(convoy._native.Placement(), timedelta(minutes=10), False)
        dist.init_process_group("fake", store=store, rank=rank, world_size=size)
    job = convoy.init(device="cpu")
    mesh = dist.device_mesh.DeviceMesh.from_group(job.process_group, "cpu")
    state = {f"shard{i}": DTensor.from_local(torch.ones(4, 4), mesh, [Shard(0)]) for i in range(20)}
    state |= {f"whole{i}": torch.ones(20_000) for i in range(20)}
    checkpointer = convoy.Checkpointer(folder)
    checkpointer.prepare(state)
    end_phase()
    checkpointer.save(1, state)
    checkpointer.wait()
    end_phase()

    job.track(model=torch.nn.Linear(4, 4))
    for _ in job.steps(range(size), batch=size, shards=size):
        end_phase()
        if job.world_size < size or rank == size - 1:
            os._exit(0)
        try:
            job.barrier()
        except convoy.TeamChanged:
            continue
        raise AssertionError("a rank was lost, but the barrier returned")


class Launcher:
    def __init__(self):
        self.name = f"many-ranks-{os.getpid()}"
        self.listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self.listener.bind("\0" + self.name)
        self.listener.listen(4096)
        self.in_loop = {}

    def serve_until(self, count):
        """Drops every report but that of entering job.steps."""
        while len(self.in_loop) < count:
            connection, _ = self.listener.accept()
            if json.loads(connection.recv(1 << 16))["type"] == "entered_steps":
                credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
                self.in_loop[struct.unpack("iii", credentials)[0]] = connection
            else:
                connection.close()  # A rank that asks for snapshots waits for that.

    def assign(self, generation, pids):
        size, store_port, state_port = len(pids), free_port(), free_port()
        counts = [min(A_MACHINE, size - first) for first in range(0, size, A_MACHINE)]
        for rank, pid in enumerate(pids):
            fields = {
                "generation": generation,
                "rank": rank,
                "size": size,
                "workers_by_node": counts,
                "has_lost_workers": generation > 1,
                "has_absent_nodes": False,
                "name": f"{self.name}-{generation}-{rank // A_MACHINE}",
                "store_host": "127.0.0.1",
                "store_port": store_port,
                "host": "127.0.0.1",
                "port": state_port,
                "token": "secret",
            }
            message = {"version": 4, "type": "assignment", "fields": fields}
            self.in_loop[pid].send(json.dumps(message).encode())


def measure(size, backend, folder):
    """Returns, for each phase, each rank's descriptors, processor seconds and private bytes."""
    launcher = Launcher()
    os.environ.update(WORLD_SIZE=str(size), CONVOY_WORLD_SIZE=str(size), GLOO_SOCKET_IFNAME="lo")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(free_port()))
    os.environ.update(CONVOY_CHANNEL=launcher.name, CONVOY_PROTOCOL="4")
    torch.set_num_threads(1)
    gc.freeze()
    ranks = {}
    for rank in range(size):
        ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        ours.settimeout(900)
        if (pid := os.fork()) == 0:
            try:
                ctypes.CDLL(None).prctl(SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)
                for inherited in (launcher.listener, ours, *ranks.values()):
                    inherited.close()
                be_a_rank(rank, size, backend, folder, theirs)
            except BaseException:
                traceback.print_exc()
                os.kill(os.getppid(), signal.SIGTERM)
            os._exit(1)
        theirs.close()
        ranks[pid] = ours

    def serve():
        launcher.serve_until(size)
        launcher.assign(1, list(ranks))
        launcher.serve_until(size + 1)

    threading.Thread(target=serve, daemon=True).start()
    costs = {}
    for phase in PHASES:
        costs[phase] = [json.loads(channel.recv(1000)) for channel in ranks.values()]
        for channel in ranks.values():
            channel.send(b"!")
        if phase == "first team":
            os.waitpid(ranks.popitem()[0], 0)
            launcher.assign(2, list(ranks))
    for pid in ranks:
        os.waitpid(pid, 0)
    return costs


if __name__ == "__main__":
    # Torch's store looks up each client's name, and those queries must not leave the machine.
    assert ctypes.CDLL(None).unshare(NEW_NETWORK_NAMESPACE) == 0, "this needs root"
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
    with tempfile.TemporaryDirectory() as saved:
        print(json.dumps(measure(int(sys.argv[1]), sys.argv[2], saved)))
