"""The time that a killed parameter server costs."""

import os
import statistics
import subprocess
import tempfile
from pathlib import Path

from _common import CONVOY, print_table, verdict


def seconds_lost(flags: list[str], interval: float, kills: int) -> float:
    """From a kill until the job has done one step more than before it, as the median."""
    script = Path(__file__).with_name("_ps_trainer.py")
    flags = [*flags, "--server_num=1", "--trainer_num=1", "--checkpoint-dir=saves"]
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(
            [*CONVOY, *flags, script, str(interval), str(kills)],
            env={**os.environ, "OMP_NUM_THREADS": "1"},
            cwd=folder,
            capture_output=True,
            check=True,
            timeout=60 + 10 * interval * kills,
        )
        first_done: dict[int, float] = {}
        for line in Path(folder, "steps").read_text().splitlines():
            first_done.setdefault(int(line.split()[0]), float(line.split()[1]))
        steps = map(int, Path(folder, "killed").read_text().split())
        return statistics.median(first_done[step + 1] - first_done[step] for step in steps)


def measure_kills(interval: float, kills: int) -> None:
    alone = seconds_lost([], interval, kills)
    warm = seconds_lost(["--replay-limit-mb=0"], interval, kills)
    cold = seconds_lost(["--replay-limit-mb=0", "--cold-restarts"], interval, kills)
    print_table(
        f"Seconds lost to a killed server, halfway between saves that are {interval:g} s apart",
        ["it alone starts again", "all restart warm", "all restart cold", "cold / alone"],
        [[f"{alone:.2f}", f"{warm:.2f}", f"{cold:.2f}", verdict(cold / alone, 5)]],
    )
