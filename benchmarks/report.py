"""What recording costs, how well known troubles are attributed, and the report of a long job."""

import json
import os
import random
import subprocess
import sys
import tempfile
import time
import timeit
from pathlib import Path
from typing import Any

from _common import CONVOY, ROOT, describe_machine, print_table, run_ranks

NODES, WORKERS, WEEK = 125, 8, 7 * 86400
SAMPLES, VALUES = 512, 1024  # The most that a launcher keeps.
SLOW_RANK, SLOWNESS = 613, 0.1


def launcher_seconds() -> float:
    """The CPU time of all threads of the launcher, which is the reaper's parent."""
    launcher = Path(f"/proc/{os.getppid()}/stat").read_text().rpartition(")")[2].split()[1]
    threads = Path(f"/proc/{launcher}/task").glob("*/schedstat")
    return sum(int(thread.read_text().split()[0]) for thread in threads) / 1e9


def worker() -> None:
    """Recording cannot be turned off, so its parts are timed and set against a short step."""
    import torch

    import convoy
    from convoy import _native

    job = convoy.init(device="cpu")
    model = torch.nn.Sequential(
        torch.nn.Linear(784, 512), torch.nn.ReLU(), torch.nn.Linear(512, 10)
    )
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    job.track(model=model, optimizer=optimizer)
    data = torch.utils.data.TensorDataset(torch.randn(128, 784))
    for step in job.steps(data, batch=128, shards=4, epochs=2100):
        if step.index == 100:
            start, before = time.perf_counter(), launcher_seconds()
        for (x,) in step:
            step.backward(model(x).square().mean())
        step.commit(optimizer)
        job.log(loss=step.loss, rate=1e-3)
    a_step, launcher = (time.perf_counter() - start) / 2000, (launcher_seconds() - before) / 2000

    def cost(call: Any) -> float:
        return timeit.timeit(call, number=100_000) / 100_000

    # Each call makes one entry, and its way through Python only adds to the figure. A step has two
    # for each of the worker's shards, and six more.
    entries = 10 * cost(lambda: _native.note_update(optimizer))
    if job.rank == 0:
        print(a_step, entries, cost(lambda: job.log(loss=1.0, rate=1e-3)), launcher)


def recording() -> None:
    step, *parts = map(float, run_ranks(2, __file__, "worker").split())
    names = ["the worker's entries", "job.log of two numbers", "the launcher, all its work", "sum"]
    rows = [
        [n, f"{t * 1e6:.1f}", f"{t / step:.2%}"]
        for n, t in zip(names, [*parts, sum(parts)], strict=True)
    ]
    print_table(
        f"Recording a step of {step * 1e3:.1f} ms (target: under 1%)", ["", "µs", "share"], rows
    )


def figures(logs: Path) -> Any:
    return json.loads(subprocess.check_output([CONVOY[0], "report", "--json", logs]))


def attribution(folder: Path) -> None:
    script = ROOT / "tests/python/scripts/troubled.py"
    command = [*CONVOY, "--nproc-per-node=3", "--log-level=error", script, str(SLOWNESS)]
    with subprocess.Popen(command, cwd=folder) as job:
        for trouble, seconds in ("pause", 12), ("kill", 5), ("finish", 5):
            time.sleep(seconds)
            (folder / trouble).touch()
        job.wait(60)
    report = figures(folder / "log")
    found = {incident["kind"]: incident for incident in report["incidents"]}
    slow = report["slow_ranks"][0]
    rows = [
        [
            f"rank 0 waits {float((folder / 'paused').read_text()):.2f} s for data",
            found["pause"]["text"],
        ],
        [f"rank 1 sleeps {report['step'] * SLOWNESS:.1f} s in all", slow["text"]],
        ["rank 2 is killed", found["failure"]["text"]],
    ]
    print_table("Known troubles", ["injected", "reported"], rows)


def simulate_node(node: int, begin: float, failures: dict[int, int]) -> list[dict[str, Any]]:
    """`failures` has a rank for each sample in which one dies."""
    roster = {"run": "week", "nodes": NODES, "workers": NODES * WORKERS}
    names = {"job_id": "week", "node": f"n{node}", "host": f"gpu{node:03}", "command": "train.py"}
    events = [{"type": "launch", "time": begin, "version": 1, **names}]
    events.append({"type": "generation", "time": begin, "generation": 1, **roster})
    step = regroupings = 0
    span = WEEK / SAMPLES
    for index in range(SAMPLES):
        now = begin + (index + 1) * span
        lost = {"startup": 300} if index == 0 else {"recovery": 200} if index in failures else {}
        rest = span - sum(lost.values())
        is_slow = index > SAMPLES * 0.6
        steps = int(rest / (1.25 if is_slow else 1))
        step += steps
        for worker in range(WORKERS):
            rank = node * WORKERS + worker
            busy = steps * (1.1 if is_slow and rank == SLOW_RANK else random.uniform(0.84, 0.86))
            spent = {"training": busy * 0.96, "data": busy * 0.04, "checkpoint": 4.0, **lost}
            spent |= {"communication": rest - busy - 4, "usual": steps * 0.85}
            place = {"worker": worker, "rank": rank, "loop": 0, "step": step, "steps": steps}
            events.append(
                {
                    "type": "sample",
                    "time": now,
                    **place,
                    **{k: round(v, 6) for k, v in spent.items()},
                }
            )
            if failures.get(index) == rank:
                cause = f"rank {rank} on gpu{node:03} was killed by SIGSEGV"
                events.append(
                    {
                        "type": "failure",
                        "time": now - 200,
                        **place,
                        "cause": cause,
                        "log": "line\n" * 60,
                    }
                )
        if index in failures:
            regroupings += 1
            change = {"generation": regroupings + 1, "regrouping": regroupings}
            events.append({"type": "generation", "time": now - 190, **change, **roster})
        for part in range(VALUES // SAMPLES):
            loss = {"mean": 2 + 8 / (1 + step / 9e3) + random.gauss(0, 0.1), "count": steps}
            events.append(
                {
                    "type": "values",
                    "time": now - part * span / 2,
                    "step": step,
                    "values": {"loss": loss},
                }
            )
        if node == 0:
            events.append({"type": "save", "time": now, "step": step, "count": 4})
    return [*events, {"type": "end", "time": begin + WEEK, "code": 0, "of": "job"}]


def seconds_of(*command: Any) -> float:
    start = time.perf_counter()
    subprocess.run(command, check=True, capture_output=True, timeout=120)
    return time.perf_counter() - start


def long_job(folder: Path) -> None:
    failures = {
        index: random.randrange(NODES * WORKERS) for index in random.sample(range(1, SAMPLES), 100)
    }
    begin, size = time.time() - WEEK, 0
    for node in range(NODES):
        lines = (
            json.dumps(event, separators=(",", ":")) + "\n"
            for event in simulate_node(node, begin, failures)
        )
        size += (folder / f"events.n{node}.jsonl").write_text("".join(lines))
    page = folder / "report.html"
    build = seconds_of(CONVOY[0], "report", folder, "--output", page)
    browser = (
        "chromium",
        "--headless",
        "--no-sandbox",
        "--window-size=1280,1300",
        "--host-resolver-rules=MAP * ~NOTFOUND",
    )
    opening = seconds_of(*browser, f"--screenshot={folder}/week.png", page.as_uri())
    named = [slow["rank"] for slow in figures(folder)["slow_ranks"]]
    rows = [
        [f"convoy report on {size / 1e6:.0f} MB of events", f"{build:.1f} s"],
        [
            f"Chromium, from its start to a picture of the {page.stat().st_size / 1e6:.1f} MB page",
            f"{opening:.1f} s",
        ],
        [f"named as slow (rank {SLOW_RANK} is)", str(named)],
    ]
    print_table(f"A simulated week on {NODES * WORKERS:,} ranks", ["", ""], rows)


def main() -> None:
    describe_machine()
    recording()
    for part in attribution, long_job:
        with tempfile.TemporaryDirectory() as folder:
            part(Path(folder))


if __name__ == "__main__":
    worker() if sys.argv[1:] == ["worker"] else main()
