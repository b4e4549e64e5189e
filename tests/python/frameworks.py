"""What the tests of Trainer, Lightning and Accelerate share: their data, and their faults.

A script calls `tick` in many places. With KILLS=N, each of its first N starts dies at a random tick
of a random rank. With STOP_AT=N, the start after those gets SIGTERM at its tick N.
"""

import hashlib
import json
import os
import random
import signal
import sys
from pathlib import Path

import torch
from launching import TORCHRUN, events, repeats

SAVES = {"CONVOY_CHECKPOINT_DIR": "saved"}
_ticks = 0


def tick():
    global _ticks
    _ticks += 1
    start, kills = (int(os.environ.get(n, 0)) for n in ("TORCHELASTIC_RESTART_COUNT", "KILLS"))
    plan, rank = random.Random(start), int(os.environ.get("RANK", 0))
    victim = plan.randrange(int(os.environ.get("WORLD_SIZE", 1)))
    if start < kills and (rank, _ticks) == (victim, plan.randrange(8, 30)):
        os.kill(os.getpid(), signal.SIGKILL)
    if start >= kills and (rank, _ticks) == (victim, int(os.environ.get("STOP_AT", 0))):
        os.kill(os.getpid(), signal.SIGTERM)


def digest(model):
    tensors = (getattr(t, "full_tensor", t.detach)() for t in model.state_dict().values())
    return hashlib.sha256(b"".join(t.numpy().tobytes() for t in tensors)).hexdigest()[:16]


def rows(count, first=0):
    return [
        torch.randint(50, (8,), generator=torch.Generator().manual_seed(first + index))
        for index in range(count)
    ]


class Noisy(torch.utils.data.Dataset):
    """It draws from the global generators, as an augmentation does."""

    def __init__(self, count, wrap=lambda row: row):
        self.rows, self.wrap = rows(count), wrap

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        row = self.rows[index].clone()
        row[random.randrange(8)] = torch.randint(50, ())
        return self.wrap(row)


class Stream(torch.utils.data.IterableDataset):
    """Each pass has other samples. Its state is one sample behind, as that of many generators."""

    reads = 0

    def __init__(self, count, wrap=lambda row: row):
        self.count, self.wrap, self.passes, self.position = count, wrap, 0, 0

    def __iter__(self):
        for index in range(self.position, self.count):
            Stream.reads += 1
            yield self.wrap(rows(1, 1000 * self.passes + index)[0])
            self.position = index + 1
        self.passes, self.position = self.passes + 1, 0

    def state_dict(self):
        return {"passes": self.passes, "position": self.position}

    def load_state_dict(self, state):
        vars(self).update(state)


def hugging_face_stream(count, shuffles):
    import datasets

    tokens = [row.tolist() for row in rows(count)]
    table = datasets.Dataset.from_dict({"input_ids": tokens, "labels": tokens})
    stream = table.to_iterable_dataset(4).with_format("torch")
    return stream.shuffle(seed=1, buffer_size=9) if shuffles else stream


def main(train):
    """Writes each rank's result."""
    result = train(set(sys.argv[1:]))
    Path(f"result.{os.environ['RANK']}").write_text(json.dumps(result))


def assert_same_as_under_torchrun(run, folder, script, *words, env=None):
    """Runs the script with kills and a stop, and then again to its end. Returns rank 0's result and
    the first launcher."""

    def results():
        files = sorted(folder.glob("result.*"))
        found = [json.loads(file.read_text()) for file in files]
        for file in files:
            file.unlink()
        return found

    env = {"OMP_NUM_THREADS": "1", **(env or {})}
    (folder / "calm").mkdir()
    run("--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2", script, *words,
        launcher=TORCHRUN, env=env, cwd=folder / "calm")  # fmt: skip
    for file in (folder / "calm").glob("result.*"):
        file.rename(folder / file.name)
    expected = results()
    flags = (
        "--nproc-per-node=2",
        "--checkpoint-dir=saved",
        "--snapshot-budget=1",
        "--max-restarts=10",
    )
    kills = repeats(3, 10)
    faults = {"KILLS": str(kills), "STOP_AT": "9"}
    first = run(*flags, script, *words, env=env | faults, code=128 + signal.SIGTERM)
    assert len(events(folder / "log", "failure")) == kills
    steps = [e["step"] for e in events(folder / "log", "restore") if e["from"] == "memory"]
    assert len(set(steps)) >= kills // 2, steps
    assert "warning" not in "".join(line for line in first.err.splitlines() if "convoy: " in line)
    run(*flags, script, *words, env=env)
    assert results() == expected
    assert len(expected) == 2
    return expected[0], first


def _in_folder(train, words, folder, variables):
    os.chdir(folder)
    os.environ.update(variables, TORCHELASTIC_RUN_ID="test", CONVOY_RUN_ID="")
    if "CONVOY_CHECKPOINT_DIR" in variables:
        os.environ["CONVOY_RUN_ID"] = "test"
    torch.set_num_threads(1)
    return train(set(words.split()))


def run_forked(train, words, folder, ranks, **variables):
    """Returns the ranks' results, or None after a stop. A fork saves the time of the imports."""
    import convoy

    folder.mkdir(exist_ok=True)
    try:
        arguments = train, words, folder, variables
        return convoy.spawn(_in_folder, arguments, ranks, join=False, start_method="fork").join(300)
    except convoy.WorkerError as error:
        if "143" not in str(error) or "STOP_AT" not in variables:
            raise
    return None


def assert_same_with_stops(train, words, folder, ranks, ticks):
    """Compares a run that Convoy has no part in with one that is stopped every that many ticks, and
    with one more start after that one's end. Returns the ranks' results."""
    calm = run_forked(train, words, folder / f"{words} calm", ranks)
    for stops in range(100):
        if stopped := run_forked(train, words, folder / words, ranks, STOP_AT=str(ticks), **SAVES):
            assert stops >= 2, words
            again = run_forked(train, words, folder / words, ranks, **SAVES)
            assert calm == stopped == again, (words, calm, stopped, again)
            return calm
    raise AssertionError(f"{words} makes no progress")
