"""Many launchers forming one job on loopback; an idle launcher; and relaying logs."""

import os
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

from _common import CONVOY, TORCHRUN, describe_machine, free_port, print_table, verdict


def form(launcher: list[str], nodes: int) -> float:
    """Seconds from starting the first launcher until the last worker has started."""
    with tempfile.TemporaryDirectory() as folder:
        flags = [f"--nnodes={nodes}", "--nproc-per-node=1", "--master-addr=127.0.0.1"]
        flags += [f"--master-port={free_port()}", "--no-python"]
        worker = ["/bin/sh", "-c", "date +%s.%N >started.$RANK"]
        start = time.time()
        processes = [
            subprocess.Popen(
                [*launcher, f"--node-rank={rank}", *flags, *worker],
                cwd=folder,
                stderr=subprocess.DEVNULL,
            )
            for rank in range(nodes)
        ]
        codes = [process.wait() for process in processes]
        starts = [float(path.read_text()) for path in Path(folder).glob("started.*")]
        if any(codes) or len(starts) != nodes:
            raise RuntimeError(f"{launcher[-1]} did not form a job of {nodes} nodes")
        return max(starts) - start


def scaling() -> None:
    rows = []
    for nodes in (16, 32, 64, 128, 256):
        seconds = statistics.median(form(CONVOY, nodes) for _ in range(5))
        rows.append([str(nodes), f"{seconds:.3f}", f"{seconds / nodes * 1e3:.1f}"])
    print_table("Forming a job (target: 256 within 5 s)", ["nodes", "s", "ms a node"], rows)
    pairs = [(form(CONVOY, 8), form(TORCHRUN, 8)) for _ in range(3)]
    ours, theirs = map(statistics.median, zip(*pairs, strict=True))
    row = [f"{ours:.3f}", f"{theirs:.1f}", verdict(theirs / ours, 20)]
    print_table("8 nodes, s", ["Convoy", "torchrun", "times as fast"], [row])


def cpu_seconds(pid: int) -> float:
    """Of a process's threads and of its direct children's."""
    tasks = list(Path(f"/proc/{pid}/task").iterdir())
    for child in Path(f"/proc/{pid}/task/{pid}/children").read_text().split():
        tasks += Path(f"/proc/{child}/task").iterdir()
    return sum(int((task / "schedstat").read_text().split()[0]) for task in tasks) / 1e9


def idle(launcher: list[str]) -> float:
    """The share of one core that a launcher uses while its worker sleeps, in percent."""
    command = [*launcher, "--standalone", "--no-python", "/bin/sh", "-c", "echo up; exec sleep 12"]
    with (
        tempfile.TemporaryDirectory() as folder,
        subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE) as process,
    ):
        assert process.stdout is not None
        process.stdout.readline()
        time.sleep(1)
        before = cpu_seconds(process.pid)
        time.sleep(10)
        return (cpu_seconds(process.pid) - before) / 10 * 100


def relay(size: int) -> list[str]:
    """A worker prints lines of 100 bytes. They go to its log, and tagged to a file as console."""
    script = f"yes {'x' * 99} | head -c {size}; grep VmHWM /proc/$(cat launcher)/status >peak"
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        start = time.perf_counter()
        with (folder / "console").open("wb") as console:
            launcher = ["/bin/sh", "-c", 'echo $$ >launcher; exec "$@"', "-", *CONVOY]
            subprocess.run(
                [*launcher, "/bin/sh", "-c", script], cwd=folder, stdout=console, check=True
            )
        seconds = time.perf_counter() - start
        logged = os.path.getsize(folder / "log" / "workerlog.0")
        shown = os.path.getsize(folder / "console") / (1 + len("[rank 0] ") / 100)
        peak = int((folder / "peak").read_text().split()[1]) / 1024
    speed = f"{size / seconds / 1e6:.0f}"
    return [str(size // 10**6), speed, f"{logged / size:.1%}", f"{shown / size:.1%}", f"{peak:.0f}"]


if __name__ == "__main__":
    describe_machine()
    scaling()
    shares = [f"{idle(launcher):.4f}" for launcher in (CONVOY, TORCHRUN)]
    print_table("An idle launcher, % of a core", ["Convoy", "torchrun"], [shares])
    columns = ["MB", "MB/s", "in the log", "on the console", "peak MiB"]
    print_table("Relaying logs (target: 100 MB/s)", columns, [relay(10**8), relay(10**9)])
