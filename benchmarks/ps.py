"""A parameter server against Redis and against Paddle's: one server, one client, loopback TCP.

A step pulls a batch of 4,096 Zipf-distributed keys and pushes their gradients, which counts as
8,192 keys. All three get the same batches, and have all rows beforehand.
"""

import argparse
import json
import os
import re
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from _common import CONVOY, ROOT, describe_machine, free_port, print_table, verdict

BATCH = 4096
BATCHES = 1024
CLIENT = ROOT / "build" / "dev" / "bin" / "ps_benchmark"


def write_batches(path: Path, rows: int) -> float:
    """Row r comes with a chance in proportion to 1/r. Returns the distinct keys of a mean batch."""
    weights = np.cumsum(1 / np.arange(1, rows + 1))
    random = np.random.default_rng(0)
    ranks = np.searchsorted(weights, random.random((BATCHES, BATCH)) * weights[-1])
    # The popular rows lie all over the store, not at its start.
    numbers = random.permutation(rows)[ranks].astype(np.uint64)
    ((numbers + 1) * np.uint64(0x9E3779B97F4A7C15) & np.uint64(2**63 - 1)).tofile(path)
    return float(np.mean([len(np.unique(batch)) for batch in numbers[:64]]))


def measure(*arguments: object, token: str = "") -> dict[str, float]:
    environment = {**os.environ, "CONVOY_TOKEN": token}
    return json.loads(subprocess.check_output([CLIENT, *map(str, arguments)], env=environment))


@contextmanager
def serving(command: list[str], port: int, token: str = "") -> Iterator[int]:
    quiet = subprocess.DEVNULL
    environment = {**os.environ, "CONVOY_TOKEN": token}
    with subprocess.Popen(command, stdout=quiet, stderr=quiet, env=environment) as server:
        try:
            deadline = time.monotonic() + 30
            while True:
                with socket.socket() as probe:
                    if probe.connect_ex(("127.0.0.1", port)) == 0:
                        break
                if time.monotonic() > deadline:
                    raise TimeoutError(f"{command[0]} did not start")
                time.sleep(0.01)
            yield server.pid
        finally:
            server.kill()


def run_convoy(case: list[object], token: str = "") -> dict[str, float]:
    port = free_port()
    with serving([CONVOY[0], "serve", "--listen", f"127.0.0.1:{port}"], port, token) as pid:
        figures = measure("convoy", f"127.0.0.1:{port}", *case, token=token)
        peak = re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[0]
        return {**figures, "memory": int(peak) * 1024}


def run_redis(case: list[object]) -> float:
    port = free_port()
    command = ["redis-server", "--bind", "127.0.0.1", "--port", str(port), "--save", ""]
    with serving(command, port):
        return measure("redis", f"127.0.0.1:{port}", *case)["keys_per_second"]


def run_paddle(case: list[object], folder: str) -> float:
    script = Path(__file__).with_name("_paddle_ps.py")
    flags = ["--server_num=1", "--trainer_num=1", "--host=127.0.0.1", "--shutdown-timeout=1"]
    output = subprocess.run(
        [*CONVOY, *flags, script, *map(str, case)],
        env={**os.environ, "PYTHON_EXEC": os.environ["CONVOY_TEST_PADDLE_WITH_SERVER"]},
        cwd=folder,
        capture_output=True,
        text=True,
    )
    found = re.findall(r"keys a second: (\S+)", output.stdout)
    if not found:
        raise RuntimeError(f"Paddle's server did not run:\n{output.stderr[-3000:]}")
    return float(found[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dims", type=int, nargs="+", default=[16, 64])
    parser.add_argument("--rows", type=int, nargs="+", default=[1_000_000, 10_000_000])
    parser.add_argument("--seconds", type=float, default=3)
    parser.add_argument("--no-paddle", action="store_true")
    arguments = parser.parse_args()
    describe_machine()
    bandwidth = measure("loopback", 2)["bytes_per_second"]
    print(f"One loopback TCP connection carries {bandwidth / 1e9:.1f} GB/s.")

    speeds, sizes = [], []
    for rows, dim in ((rows, dim) for rows in arguments.rows for dim in arguments.dims):
        with tempfile.TemporaryDirectory() as folder:
            distinct = write_batches(Path(folder, "keys"), rows)
            case: list[object] = [dim, rows, arguments.seconds, Path(folder, "keys")]
            ours, signed, redis = run_convoy(case), run_convoy(case, "token"), run_redis(case)
            paddle = None if arguments.no_paddle else run_paddle(case, folder)
        rate = ours["keys_per_second"]
        limit = bandwidth / (8 + 4 * dim) * BATCH / distinct
        rates = [rate, signed["keys_per_second"], limit, redis, paddle]
        verdicts = [verdict(rate / redis, 5), verdict(rate / paddle, 2) if paddle else "-"]
        speeds.append(
            [f"{rows:,}", str(dim), *(f"{r / 1e6:.1f}" if r else "-" for r in rates), *verdicts]
        )
        ratio = ours["memory"] / (rows * (8 + 4 * dim))
        sizes.append(
            [f"{rows:,}", str(dim), f"{ours['memory'] / 2**20:.0f}"]
            + [f"{ratio:.2f} (target 1.3: {'met' if ratio <= 1.3 else 'MISSED'})"]
            + [f"{ours[name] * 1e3:.2f}" for name in ("median_fill", "slowest_fill")]
        )
    names = ["Convoy", "with a token", "loopback limit", "Redis", "Paddle", "/ Redis", "/ Paddle"]
    print_table("Million keys a second, pulled or pushed", ["rows", "dim", *names], speeds)
    print_table(
        "The server's peak memory with SGD, and the pulls of 4,096 new keys that filled it",
        ["rows", "dim", "MiB", "/ keys and rows", "median pull, ms", "slowest pull, ms"],
        sizes,
    )


if __name__ == "__main__":
    main()
