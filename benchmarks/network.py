"""Two nodes in network namespaces, on a link that tc limits. It needs root.

usage: network.py [speed] [sharded] [memory] [join] [traffic]
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import pairwise
from pathlib import Path
from typing import Any

from _common import CONVOY, ROOT, describe_machine, print_table, verdict

TRAINER = str(Path(__file__).with_name("_network_trainer.py"))
JOINING_TRAINER = str(Path(__file__).with_name("_joining_trainer.py"))
FLAGS = "--log-level=warning", "--cold-restarts", "--max-restarts=0"
ENVIRONMENT = {**os.environ, "OMP_NUM_THREADS": "1", "CONVOY_TOKEN": "benchmark"}
RATES = 2, 10
DDP, PLAIN_FSDP, FSDP_IN_STEPS = "DDP on Gloo", "FSDP2 in a plain loop", "FSDP2 under job.steps"
GRADIENT_BYTES = 27_311_104 * 4


@contextmanager
def two_nodes(gigabits: int) -> Iterator[list[list[str]]]:
    """Yields the start of each node's command."""
    sys.path.append(str(ROOT / "tests/python"))
    from namespaces import Network  # type: ignore[import-not-found]

    with Network() as network:
        hosts = [network.add_host(gigabits) for _ in range(2)]
        flags = [*FLAGS, "--nproc-per-node=1", f"--master={hosts[0].address}:7000"]
        yield [[*host.prefix, "env", "GLOO_SOCKET_IFNAME=eth0", *CONVOY, *flags] for host in hosts]


def train(
    gigabits: int | None, *ways: str, rounds: int = 5, steps: int = 3, micro_batches: int = 1
) -> Any:
    """Without a rate, both workers are on one node."""
    script = [TRAINER, str(rounds), str(steps), str(micro_batches), *ways]
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        commands = [[*CONVOY, *FLAGS, "--nproc-per-node=2", *script]]
        if gigabits is not None:
            starts = stack.enter_context(two_nodes(gigabits))
            commands = [[*start, "--nnodes=2", *script] for start in starts]
        nodes = [
            stack.enter_context(subprocess.Popen(command, cwd=folder, env=ENVIRONMENT))
            for command in commands
        ]
        if any(node.wait() for node in nodes):
            raise RuntimeError("the job has failed")
        return json.loads(Path(folder, "figures.json").read_text())


def steps_around_a_join(gigabits: int, layers: str) -> tuple[float, float, float]:
    """Returns the seconds of a step before a second node joins, of the step in which it joins, and
    of a step afterwards."""
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        log = Path(folder, "steps")
        nodes: list[subprocess.Popen[bytes]] = []
        for start in stack.enter_context(two_nodes(gigabits)):
            while nodes and nodes[0].poll() is None and not log.exists():
                time.sleep(0.1)
            command = [*start, "--nnodes=1:2", "--elastic-timeout=0", JOINING_TRAINER, layers]
            nodes.append(
                stack.enter_context(subprocess.Popen(command, cwd=folder, env=ENVIRONMENT))
            )
        if any(node.wait() for node in nodes):
            raise RuntimeError("the job has failed")
        ends = [tuple(map(float, line.split())) for line in log.read_text().splitlines()]
    alone, together = (
        [end - start for (start, _), (end, size) in pairwise(ends) if size == workers]
        for workers in (1, 2)
    )
    return statistics.median(alone), together[0], statistics.median(together[2:])


def compare(title: str, seconds: dict[str, list[float]], peer: str, target: float) -> None:
    rows = []
    for way, own in seconds.items():
        # Round by round, since the machine's speed drifts.
        ratio = statistics.median(a / b for a, b in zip(seconds[peer], own, strict=True))
        is_judged = way not in (peer, "no communication")
        speed = verdict(ratio, target) if is_judged else f"{ratio:.2f}"
        rows.append([way, f"{statistics.median(own) * 1e3:.0f}", speed])
    print_table(title, ["", "ms a step", f"speed over {peer}"], rows)


def speed() -> None:
    for rate in RATES:
        seconds = train(rate, "no communication", DDP, "DataParallel", "job.steps", rounds=9)[
            "seconds"
        ]
        compare(f"Two nodes at {rate} Gbit/s", seconds, DDP, 1)


def sharded() -> None:
    for rate in (*RATES, None):
        seconds = train(rate, PLAIN_FSDP, FSDP_IN_STEPS, rounds=5 if rate else 25)["seconds"]
        compare(f"Two nodes at {rate} Gbit/s" if rate else "One node", seconds, PLAIN_FSDP, 0.9)


def memory() -> None:
    rows = []
    for own, peer, micro_batches, factor, copies in (
        ("job.steps", DDP, 1, 1.1, 0),
        ("job.steps", DDP, 16, 1.1, 4),
        (FSDP_IN_STEPS, PLAIN_FSDP, 1, 1.15, 0),
    ):
        options = {"rounds": 1, "steps": 3 if micro_batches == 1 else 1}
        ours, theirs = (
            train(RATES[0], way, micro_batches=micro_batches, **options)["peak"]
            for way in (own, peer)
        )
        limit = factor * theirs + copies * GRADIENT_BYTES
        sizes = [f"{size / 1e6:.0f}" for size in (ours, theirs, limit)]
        rows.append([own, str(micro_batches), *sizes, "met" if ours <= limit else "MISSED"])
    header = ["", "shards a worker", "MB", "the peer's", "limit", ""]
    print_table("A worker's peak memory, on two nodes", header, rows)


def join() -> None:
    rows = []
    for layers, name in ("all", "all"), ("last", "one of six"):
        for rate in RATES:
            runs = [steps_around_a_join(rate, layers) for _ in range(3)]
            medians = [statistics.median(column) for column in zip(*runs, strict=True)]
            rows.append([name, str(rate), *(f"{seconds * 1e3:.0f}" for seconds in medians)])
    header = ["layers trained", "Gbit/s", "a step alone", "the step of the join", "a step together"]
    print_table("A second node joins, in ms", header, rows)


def traffic() -> None:
    print(subprocess.check_output(ROOT / "build/dev/bin/sum_traffic", text=True))


if __name__ == "__main__":
    describe_machine()
    parts = {"speed": speed, "sharded": sharded, "memory": memory, "join": join, "traffic": traffic}
    for part in sys.argv[1:] or parts:
        parts[part]()
