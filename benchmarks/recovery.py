"""From a worker's SIGKILL to the next committed step, and to one at full strength."""

import statistics
import sys
import time

from _common import describe_machine, print_table, verdict
from _jobs import SYSTEMS, Job, running

KILLS = int(sys.argv[1]) if sys.argv[1:] else 5


def recover(job: Job, turn: int) -> tuple[float, float, int]:
    known = {commit.pid for commit in job.read()}
    killed = job.kill_one(turn)
    if killed is None:
        raise RuntimeError("the job is not training")
    full = job.wait_for(
        lambda commits: next((c for c in commits if c.pid not in known and c.workers == 2), None)
    )
    highest = max(commit.step for commit in job.commits if commit.time < killed)
    # A step that the victim had a part in can still be committed after the kill. It does not count.
    first = next(
        c for c in job.commits if c.time > killed and (c.workers < 2 or c.pid not in known)
    )
    time.sleep(1.5)
    return first.time - killed, full.time - killed, max(0, highest + 1 - first.step)


def main() -> None:
    describe_machine()
    results = {}
    for system in SYSTEMS:
        with running(system) as job:
            kills = [recover(job, turn) for turn in range(KILLS)]
        next_step, full, lost = zip(*kills, strict=True)
        results[system] = statistics.median(next_step), statistics.median(full), sum(lost)
    rows = [
        [name, f"{a * 1e3:.0f}", f"{b * 1e3:.0f}", str(lost)]
        for name, (a, b, lost) in results.items()
    ]
    ours, peer = results["convoy"], results["torchrun"]
    rows.append(
        [
            "Convoy's speed over torchrun",
            verdict(peer[0] / ours[0], 15),
            verdict(peer[1] / ours[1], 5),
            "",
        ]
    )
    header = ["", "next step, ms", "full strength, ms", f"committed steps lost in {KILLS} kills"]
    print_table("Recovery of 2 workers", header, rows)


if __name__ == "__main__":
    main()
