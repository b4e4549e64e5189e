"""Runs Convoy's accelerator tests and benchmarks on this machine, and writes one report."""

import argparse
import contextlib
import os
import platform
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

KIT = Path(os.environ["CONVOY_KIT"])
SECONDS = 470
PYTEST = [
    "-m",
    "pytest",
    "-p",
    "pytest_timeout",
    "-p",
    "no:cacheprovider",
    "-v",
    "-rP",
    "--tb=short",
]
# Each part with its command, and the seconds that it leaves for the parts after it.
PARTS = {
    "tests": ([*PYTEST, "--timeout=120", f"{KIT}/tests/python/test_accelerator.py"], 130),
    "step and save": ([f"{KIT}/benchmarks/accelerator.py"], 80),
    "recovery": ([f"{KIT}/benchmarks/recovery.py", "3", "steps"], 0),
}
TRY_NCCL = """
import os, torch, torch.distributed as dist
os.environ.update(NCCL_HOSTID=f"process-{os.getpid()}", NCCL_SOCKET_IFNAME="lo")
dist.init_process_group("nccl")
dist.all_reduce(total := torch.ones(1, device="cuda:0"))
assert total.item() == 2
dist.destroy_process_group()
"""


def run(command: list[str], seconds: float) -> tuple[str, str]:
    """Returns how the command ended, and its output."""
    with tempfile.TemporaryDirectory() as folder, open(f"{folder}/output", "w+") as output:
        process = subprocess.Popen(
            command, cwd=folder, stdout=output, stderr=output, start_new_session=True
        )
        try:
            code = process.wait(max(seconds, 0))
            outcome = "passed" if code == 0 else f"FAILED with code {code}"
        except subprocess.TimeoutExpired:
            outcome = "FAILED: out of time"
            process.send_signal(signal.SIGINT)  # Pytest then prints the failures so far.
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(3)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        return outcome, Path(output.name).read_text(errors="replace")


def choose_backend() -> str:
    """Returns a sentence for the report."""
    if name := os.environ.get("CONVOY_DEVICE_BACKEND"):
        return f"CONVOY_DEVICE_BACKEND chose {name}."
    two_ranks = [f"{KIT}/bin/convoy", "run", "--nproc-per-node=2", "--no-python"]
    outcome, output = run([*two_ranks, sys.executable, "-c", TRY_NCCL], 40)
    if outcome == "passed":
        return "The ranks used NCCL, as several hosts on one GPU."
    os.environ["CONVOY_DEVICE_BACKEND"] = "gloo"
    return (
        "NCCL refused two ranks on one GPU, so the ranks used Gloo with CUDA tensors.\n\n"
        f"```\n{outcome}\n{output[-2000:]}\n```"
    )


def describe(device: str) -> str:
    try:
        import convoy
    except ImportError as error:
        sys.exit(f"This kit needs Python 3.12 and the torch that it was packed for: {error}")
    name = torch.cuda.get_device_name(0) if device == "cuda" else "the CPU alone"
    return (
        f"Convoy {convoy.__version__} at {(KIT / 'commit').read_text().strip()}, on {name}, with "
        f"torch {torch.__version__} and Python {platform.python_version()}."
    )


def main() -> int:
    parser = argparse.ArgumentParser("run", description=__doc__)
    parser.add_argument(
        "filter",
        nargs="?",
        help=f"one of the parts ({', '.join(map(repr, PARTS))}), or else pytest's -k for the tests",
    )
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--report", type=Path, default=Path("gpu-report.md"))
    arguments = parser.parse_args()
    end = time.monotonic() + SECONDS
    if arguments.device == "cuda" and not torch.cuda.is_available():
        sys.exit("Torch sees no GPU. To try the kit itself on the CPU, give --device cpu")
    parts = PARTS
    if arguments.filter in PARTS:
        parts = {arguments.filter: (PARTS[arguments.filter][0], 0)}
    elif arguments.filter:
        parts = {"tests": ([*PARTS["tests"][0], "-k", arguments.filter], 0)}

    lines = ["# Convoy's GPU kit", describe(arguments.device)]
    os.environ["LD_LIBRARY_PATH"] += f":{Path(torch.__file__).parent}/lib"  # For the C++ program.
    os.environ.update(CONVOY_TEST_DEVICE=arguments.device, PYTEST_DISABLE_PLUGIN_AUTOLOAD="1")
    if arguments.device == "cuda":
        lines.append(choose_backend())
    else:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    has_failed = False
    for name, (command, kept) in parts.items():
        start = time.monotonic()
        outcome, output = run([sys.executable, "-u", *command], end - kept - start)
        has_failed |= outcome != "passed"
        print(title := f"{name}: {outcome}, in {time.monotonic() - start:.0f} s", flush=True)
        lines += [f"## {title}", f"```\n{output.strip()}\n```"]
        arguments.report.write_text("\n\n".join(lines) + "\n")
    print(f"The report is {arguments.report}")
    return int(has_failed)


if __name__ == "__main__":
    sys.exit(main())
