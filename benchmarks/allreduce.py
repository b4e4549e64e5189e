"""All-reduce of float32: from Python beside Gloo, and from C++ beside Open MPI."""

import json
import os
import statistics
import subprocess
import sys
import time

from _common import ROOT, describe_machine, free_port, print_table, run_ranks, size_text, verdict

SIZES = [4 << 10, 16 << 10, 64 << 10, 256 << 10, 1 << 20, 4 << 20, 16 << 20, 128 << 20]
ROUNDS = 9


def worker(largest: int) -> None:
    import torch
    import torch.distributed as dist

    dist.init_process_group("convoy")
    groups = [dist.group.WORLD, dist.new_group(backend="gloo")]
    for size in (size for size in SIZES if size <= largest):
        tensor = torch.zeros(size // 4)
        calls = max(2, min(100, (32 << 20) // size // dist.get_world_size() ** 2 * 4))
        samples: list[list[float]] = [[], []]
        for _ in range(ROUNDS):
            for group, times in zip(groups, samples, strict=True):
                dist.all_reduce(tensor, group=group)
                start = time.perf_counter()
                for _ in range(calls):
                    dist.all_reduce(tensor, group=group)
                times.append((time.perf_counter() - start) / calls * 1e6)
        print(json.dumps([size, *map(statistics.median, samples)]))
    dist.destroy_process_group()


def from_python(ranks: int, largest: int) -> None:
    rows = []
    for line in run_ranks(ranks, __file__, "worker", str(largest)).splitlines():
        if line.startswith("[Gloo]"):
            continue
        size, ours, gloo = json.loads(line)
        target = 1 if ranks > 2 else 20 if size <= 64 << 10 else 4
        rows.append([size_text(size), f"{ours:.1f}", f"{gloo:.0f}", verdict(gloo / ours, target)])
    print_table(
        f"From Python, {ranks} ranks, µs", ["size", "Convoy", "Gloo", "times as fast"], rows
    )


def from_cpp() -> None:
    root = ["--allow-run-as-root"] if os.geteuid() == 0 else []
    program = [str(ROOT / "build/dev/bin/allreduce_benchmark"), str(free_port()), *map(str, SIZES)]
    output = subprocess.check_output(["mpirun", *root, "-np", "2", *program], text=True)
    rows = []
    for line in output.splitlines():
        size, raw, tensor, mpi = map(float, line.split())
        target = 2 if size >= 16 << 20 else 1
        times = [f"{value:.1f}" for value in (raw, tensor, mpi)]
        ratios = [verdict(mpi / raw, target), verdict(mpi / tensor, target)]
        rows.append([size_text(int(size)), *times, *ratios])
    header = [
        "size",
        "buffer",
        "tensor",
        "Open MPI",
        "buffer: times as fast",
        "tensor: times as fast",
    ]
    print_table("From C++, 2 ranks, µs: on a raw buffer, and by job.all_reduce", header, rows)


if __name__ == "__main__":
    if sys.argv[1:2] == ["worker"]:
        worker(int(sys.argv[2]))
    else:
        describe_machine()
        parts = sys.argv[1:] or ["python", "cpp", "crowded"]
        if "python" in parts:
            from_python(2, SIZES[-1])
        if "cpp" in parts:
            from_cpp()
        if "crowded" in parts:
            from_python(8, 16 << 20)
