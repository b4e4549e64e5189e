"""What set-up, a save and a regrouping cost each rank, up to 512 ranks. It needs root."""

import json
import statistics
import subprocess
import sys

from _common import ROOT, describe_machine, print_table

SIZES = [int(word) for word in sys.argv[1:]] or [64, 128, 256, 512]


def main() -> None:
    describe_machine()
    rows: dict[str, list[list[str]]] = {}
    for size in SIZES:
        command = [sys.executable, ROOT / "tests/python/many_ranks.py", str(size), "fake"]
        for phase, by_rank in json.loads(subprocess.check_output(command)).items():
            row = [str(size)]
            for values, unit in zip(zip(*by_rank, strict=True), (1, 1e-3, 1 << 20), strict=True):
                row += [f"{statistics.median(values) / unit:.0f}", f"{max(values) / unit:.0f}"]
            rows.setdefault(phase, []).append(row)
    kinds = ("descriptors", "processor ms", "private MiB")
    header = ["ranks", *(f"{kind}, {which}" for kind in kinds for which in ("median", "most"))]
    for phase, of_phase in rows.items():
        print_table(f"A rank's costs: {phase}", header, of_phase)


if __name__ == "__main__":
    main()
