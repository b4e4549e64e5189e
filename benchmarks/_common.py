"""What the benchmarks share: the two launchers, and tables."""

import os
import platform
import socket
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
KIT = os.environ.get("CONVOY_KIT")
CONVOY = [f"{KIT}/bin/convoy" if KIT else str(Path(sys.executable).with_name("convoy")), "run"]
TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]


def describe_machine() -> None:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    cpu = names[0] if names else platform.machine()
    print(f"{len(os.sched_getaffinity(0))} cores of {cpu}; torch {version('torch')}")


def run_ranks(count: int, script: str, *arguments: str, flags: Sequence[str] = ()) -> str:
    """Runs a script on single-threaded workers, and returns what rank 0 printed."""
    with tempfile.TemporaryDirectory() as logs:
        flags = [*flags, "--nproc-per-node", str(count), "--log-dir", logs, "--redirects", "1"]
        flags.append("--log-level=warning")
        environment = {**os.environ, "OMP_NUM_THREADS": "1"}
        subprocess.run([*CONVOY, *flags, script, *arguments], env=environment, check=True)
        return (Path(logs) / "convoy" / "0" / "stdout.log").read_text()


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def size_text(size: int) -> str:
    return f"{size >> 20} MiB" if size >= 1 << 20 else f"{size >> 10} KiB"


def verdict(ratio: float, target: float) -> str:
    return f"{ratio:.2f} (target {target:g}: {'met' if ratio >= target else 'MISSED'})"


def print_table(title: str, header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    print(f"\n{title}\n")
    for row in [header, ["-" * width for width in widths], *rows]:
        print("| " + " | ".join(c.ljust(w) for c, w in zip(row, widths, strict=True)) + " |")
