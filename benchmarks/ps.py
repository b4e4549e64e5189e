"""A parameter server against Redis and against Paddle's: one server, one client, loopback TCP.

A step pulls a batch of 4,096 Zipf-distributed keys and pushes their gradients, which counts as
8,192 keys. All three get the same batches, and have all rows beforehand. Further tables show a
model of 26 tables, training beside a save, and the time that a killed server costs.
"""

import argparse
import json
import os
import re
import socket
import subprocess
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
from _common import CONVOY, ROOT, describe_machine, free_port, print_table, verdict
from _ps_kills import measure_kills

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


def peak_memory(pid: int) -> int:
    return int(re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[0]) * 1024


def run_convoy(case: list[object], token: str = "", kind: str = "convoy") -> dict[str, float]:
    port = free_port()
    with serving([CONVOY[0], "serve", "--listen", f"127.0.0.1:{port}"], port, token) as pid:
        figures = measure(kind, f"127.0.0.1:{port}", *case, token=token)
        return {**figures, "memory": peak_memory(pid)}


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


def run_saves(case: list[object], has_free_core: bool) -> dict[str, float]:
    """For a free core, the client and the server share one, and the save gets another."""
    port, cores, is_over = free_port(), sorted(os.sched_getaffinity(0)), threading.Event()

    def move_saves(pid: int) -> None:
        while not is_over.wait(0.005):
            for task in Path(f"/proc/{pid}/task").iterdir():
                with suppress(OSError):
                    if (task / "comm").read_text() == "convoy-aside\n":
                        os.sched_setaffinity(int(task.name), cores[1:])

    os.sched_setaffinity(0, cores[:1] if has_free_core else cores)
    try:
        with serving([CONVOY[0], "serve", "--listen", f"127.0.0.1:{port}"], port) as pid:
            mover = threading.Thread(target=move_saves, args=(pid,), daemon=True)
            if has_free_core:
                mover.start()
                os.sched_setaffinity(mover.native_id or 0, cores[1:])
            figures = measure("save", f"127.0.0.1:{port}", *case)
            is_over.set()
            return {**figures, "memory": peak_memory(pid)}
    finally:
        os.sched_setaffinity(0, cores)


def compare_saves(arguments: argparse.Namespace) -> None:
    dim, rows, lines = 64, 2**30 // (8 + 4 * 64), []
    for name, has_free_core in ("a core is free", True), ("no core is set aside", False):
        with tempfile.TemporaryDirectory(dir=ROOT / "build") as folder:
            write_batches(Path(folder, "keys"), rows)
            case = [dim, rows, arguments.seconds / 2, Path(folder, "keys"), Path(folder, "saves")]
            figures = run_saves(case, has_free_core)
        wait = figures["slowest_step"] * 1e3
        lines.append(
            [
                name,
                f"{figures['seconds']:.1f}",
                f"{wait:.1f} (target 50: {'met' if wait <= 50 else 'MISSED'})",
                verdict(figures["share"], 0.8) if has_free_core else f"{figures['share']:.2f}",
                f"{figures['memory'] / 2**30:.2f}",
            ]
        )
    header = ["", "a save, s", "slowest step, ms", "share of the speed", "peak memory, GiB"]
    print_table("While a table of 1 GiB is saved", header, lines)


def compare_tables(arguments: argparse.Namespace) -> None:
    """The one table has as many rows as the 26 together. Each is the median of three runs."""
    rows, rates, keys = 400_000, {1: [], 26: []}, {}
    for tables in (1, 26) * 3:
        with tempfile.TemporaryDirectory() as folder:
            each = rows * 26 // tables
            keys[tables] = write_batches(Path(folder, "keys"), each)
            case = [16, each, arguments.seconds, Path(folder, "keys"), tables]
            rates[tables].append(run_convoy(case)["keys_per_second"])
    one, many = np.median(rates[1]), np.median(rates[26])
    print_table(
        "Million keys a second, with 4,096 keys for each table in a step",
        ["1 table", "26 tables", "ratio", "distinct keys of a batch"],
        [
            [
                f"{one / 1e6:.1f}",
                f"{many / 1e6:.1f}",
                verdict(many / one, 0.8),
                " and ".join(f"{d:.0f}" for d in keys.values()),
            ]
        ],
    )


def compare_stores(arguments: argparse.Namespace) -> None:
    bandwidth, aligned = (measure("loopback", 2, at)["bytes_per_second"] for at in (0, 2032))
    print(
        f"One loopback TCP connection carries {bandwidth / 1e9:.1f} GB/s. "
        f"With buffers that begin in mid-page, as Convoy's do, it is {aligned / 1e9:.1f}."
    )

    speeds, sizes = [], []
    for rows, dim in ((rows, dim) for rows in arguments.rows for dim in arguments.dims):
        with tempfile.TemporaryDirectory() as folder:
            distinct = write_batches(Path(folder, "keys"), rows)
            case: list[object] = [dim, rows, arguments.seconds, Path(folder, "keys")]
            ours = run_convoy(case, kind="beside-loopback")
            signed, redis = run_convoy(case, "token"), run_redis(case)
            in_turn = run_convoy(case, kind="in-turn")["keys_per_second"]
            paddle = None if arguments.no_paddle else run_paddle(case, folder)
        rate = ours["keys_per_second"]
        bytes_of_a_key = (8 + 4 * dim) * distinct / BATCH
        limit = ours["bytes_per_second"] / bytes_of_a_key
        rates = [rate, in_turn, signed["keys_per_second"], limit, redis, paddle]
        verdicts = [verdict(ours["keys_per_byte"] * bytes_of_a_key, 0.6), verdict(rate / redis, 5)]
        verdicts.append(verdict(rate / paddle, 2) if paddle else "-")
        speeds.append(
            [f"{rows:,}", str(dim), *(f"{r / 1e6:.1f}" if r else "-" for r in rates), *verdicts]
        )
        ratio = ours["memory"] / (rows * (8 + 4 * dim))
        sizes.append(
            [f"{rows:,}", str(dim), f"{ours['memory'] / 2**20:.0f}"]
            + [f"{ratio:.2f} (target 1.3: {'met' if ratio <= 1.3 else 'MISSED'})"]
            + [f"{ours[name] * 1e3:.2f}" for name in ("median_fill", "slowest_fill")]
        )
    names = ["Convoy", "in turn", "with a token", "loopback limit", "Redis", "Paddle"]
    names += ["/ limit", "/ Redis", "/ Paddle"]
    print_table("Million keys a second, pulled or pushed", ["rows", "dim", *names], speeds)
    print_table(
        "The server's peak memory with SGD, and the pulls of 4,096 new keys that filled it",
        ["rows", "dim", "MiB", "/ keys and rows", "median pull, ms", "slowest pull, ms"],
        sizes,
    )


def main() -> None:
    parts = {"stores": compare_stores, "tables": compare_tables, "saves": compare_saves}
    parts["kills"] = lambda arguments: measure_kills(arguments.save_interval, arguments.kills)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--dims", type=int, nargs="+", default=[16, 64])
    parser.add_argument("--rows", type=int, nargs="+", default=[1_000_000, 10_000_000])
    parser.add_argument("--seconds", type=float, default=3)
    parser.add_argument("--no-paddle", action="store_true")
    parser.add_argument("--save-interval", type=float, default=10)
    parser.add_argument("--kills", type=int, default=3)
    arguments = parser.parse_args()
    describe_machine()
    for part in arguments.parts:
        parts[part](arguments)


if __name__ == "__main__":
    main()
