"""From a node's SIGKILL to the start of the new workers, with the settling time at 0."""

import contextlib
import os
import random
import signal
import statistics
import subprocess
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from _common import CONVOY, TORCHRUN, describe_machine, free_port, print_table, verdict

LEASE = 2
# Each start of a worker adds its time and id to a file named by the job's size. The script is a
# file, since torchrun turns $$ in an argument into $.
WORKER = "echo $(date +%s.%N) $$ >>started.$WORLD_SIZE; exec sleep 600"


def wait_until(condition: Callable[[], bool]) -> None:
    deadline = time.monotonic() + 90
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError("the job did not regroup")
        time.sleep(0.005)


def starts(folder: Path, size: int) -> list[list[str]]:
    path = folder / f"started.{size}"
    return [line.split() for line in path.read_text().splitlines()] if path.exists() else []


def kill_workers(folder: Path, size: int) -> None:
    for _, pid in starts(folder, size):
        with contextlib.suppress(OSError):
            if Path(f"/proc/{pid}/cwd").resolve() == folder.resolve():
                os.kill(int(pid), signal.SIGKILL)


def kill_with_reaper(launcher: subprocess.Popen[bytes]) -> None:
    """As when the machine fails: neither gets to act on the other's end."""
    reaper = int(Path(f"/proc/{launcher.pid}/task/{launcher.pid}/children").read_text())
    os.kill(reaper, signal.SIGSTOP)
    launcher.kill()
    os.kill(reaper, signal.SIGKILL)


def recover(
    command: list[str],
    nodes: int,
    first: list[str],
    count_requests: Callable[[], int] = int,
    kill: Callable[[subprocess.Popen[bytes]], None] = subprocess.Popen.kill,
) -> tuple[float, int]:
    """The seconds until the last new worker starts, and the store's requests meanwhile.

    The workers end with the node, as their collectives would make them. Only so does torchrun
    notice the loss.
    """
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "worker.sh").write_text(WORKER)
        launchers: list[subprocess.Popen[bytes]] = []
        try:
            for node in range(nodes):
                words = [
                    *command,
                    f"--nnodes={nodes - 1}:{nodes}",
                    *(first if node == 0 else []),
                    *("--no-python", "/bin/sh", "worker.sh"),
                ]
                quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
                launchers.append(subprocess.Popen(words, cwd=folder, **quiet))
                if node == 0 and first:
                    time.sleep(5 if "torch.distributed.run" in command else 0.1)  # It hosts.
            wait_until(lambda: len(starts(folder, nodes)) >= nodes)
            time.sleep(1 + random.random() * LEASE)  # A kill falls anywhere between heartbeats.
            earlier = len(starts(folder, nodes - 1))
            requests, killed = count_requests(), time.time()
            kill(launchers[-1])
            kill_workers(folder, nodes)
            wait_until(lambda: len(starts(folder, nodes - 1)) >= earlier + nodes - 1)
            return float(starts(folder, nodes - 1)[-1][0]) - killed, count_requests() - requests
        finally:
            for launcher in launchers:
                launcher.kill()
                launcher.wait()
            for size in (nodes, nodes - 1):  # torchrun's workers outlive it.
                kill_workers(folder, size)


@contextlib.contextmanager
def etcd() -> Iterator[str]:
    clients = f"127.0.0.1:{free_port()}"
    with tempfile.TemporaryDirectory() as folder:
        flags = [f"--data-dir={folder}/data", f"--listen-peer-urls=http://127.0.0.1:{free_port()}"]
        flags += [f"--{kind}-client-urls=http://{clients}" for kind in ("listen", "advertise")]
        with subprocess.Popen(["etcd", *flags], stderr=subprocess.DEVNULL) as server:
            try:
                yield clients
            finally:
                server.kill()


def requests_at(address: str) -> int:
    """By etcd's own count, without the refreshes, which go on whether or not anything changes."""
    with urllib.request.urlopen(f"http://{address}/metrics") as page:
        lines = page.read().decode().splitlines()
    counters = [line for line in lines if line.startswith("grpc_server_started_total")]
    return sum(int(float(line.split()[-1])) for line in counters if "LeaseKeepAlive" not in line)


def main() -> None:
    describe_machine()
    convoy = [
        *CONVOY,
        "--nproc-per-node=1",
        "--max-restarts=9",
        "--elastic-timeout=0",
        f"--lease-time={LEASE}",
    ]

    def embedded() -> float:
        return recover([*convoy, f"--master=127.0.0.1:{free_port()}"], 3, ["--node-rank=0"])[0]

    def torchrun() -> float:
        # The shortest times that work. With 2 attempts it drops nodes that live.
        times = "last_call_timeout=1,keep_alive_interval=1,keep_alive_max_attempt=3"
        flags = [
            "--rdzv-backend=c10d",
            f"--rdzv-endpoint=127.0.0.1:{free_port()}",
            "--max-restarts=9",
        ]
        flags += ["--local-addr=127.0.0.1", f"--rdzv-conf={times},is_host=0"]
        return recover([*TORCHRUN, *flags], 3, [f"--rdzv-conf={times},is_host=1"])[0]

    with etcd() as address:

        def on_etcd(nodes: int, **options: Any) -> tuple[float, int]:
            flags = [f"--master=etcd://{address}", f"--job-id={time.time_ns()}"]
            return recover([*convoy, *flags], nodes, [], lambda: requests_at(address), **options)

        rounds = [
            (embedded(), on_etcd(3)[0], on_etcd(3, kill=kill_with_reaper)[0], torchrun())
            for _ in range(3)
        ]
        counts = [(nodes, on_etcd(nodes)[1]) for nodes in (4, 16, 64)]

    names = [
        "Convoy, embedded store (target: 0.5 s)",
        f"Convoy, etcd (target: {LEASE + 0.5} s)",
        "Convoy, etcd, with the reaper killed too",
        "torchrun, c10d",
    ]
    columns = list(zip(*rounds, strict=True))
    rows = [
        [name, f"{statistics.median(times):.3f}", f"{max(times):.3f}"]
        for name, times in zip(names, columns, strict=True)
    ]
    print_table(f"One of 3 nodes is killed; lease {LEASE} s", ["", "median s", "worst s"], rows)
    ours, revoked, on_lease, theirs = map(statistics.median, columns)
    print(
        f"\nTimes as fast as torchrun: embedded {verdict(theirs / ours, 10)};",
        f"etcd {verdict(theirs / revoked, 10)};",
        f"etcd without the reaper {theirs / on_lease:.2f}",
    )
    rows = [[str(nodes), str(count), f"{count / nodes:.1f}"] for nodes, count in counts]
    print_table("Requests to etcd for one loss", ["nodes", "requests", "a node"], rows)


if __name__ == "__main__":
    main()
