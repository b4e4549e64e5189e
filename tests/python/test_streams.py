"""convoy.Streams."""

import functools
import itertools
import os
import random
import signal
import types

import pytest
import streamed
import torch
from commit_log import commits, team_of
from elastic_nodes import ElasticNodes
from launching import repeats
from ranks import error_of, join, on_ranks, printed_by

import convoy

LIBRARIES = ["datasets", "torchdata", "webdataset"]


def train_in(folder, *arguments):
    os.chdir(folder)
    return streamed.train(*arguments)


def assert_undisturbed_bits(folder, library):
    done = commits(folder)
    (folder / "commits").unlink()
    on_ranks(1, train_in, folder, library, max(commit.step for commit in done) + 1, ["logs"])
    expected = [commit.digest for commit in commits(folder)]
    assert [commit for commit in done if commit.digest != expected[commit.step]] == []


def test_the_samples_depend_on_neither_workers_nor_loaders_nor_sharding(tmp_path):
    """It runs into the second epoch. At the end of the first, only some streams have samples."""
    (expected,) = on_ranks(1, train_in, tmp_path, "plain", 130, [])
    assert set(expected[1]) == {0, 1, 2}
    for workers, words in [(2, ["loaders"]), (5, []), (3, ["sharded", "loaders"])]:
        assert on_ranks(workers, train_in, tmp_path, "plain", 130, words) == [expected] * workers


def one_epoch_and_plain_counts(folder, library):
    _, counts, _ = train_in(folder, library, 0, ["loaders"])
    os.environ.update(RANK="0", WORLD_SIZE="1")
    streams = (streamed.LIBRARIES[library](i, streamed.SHARDS) for i in range(streamed.SHARDS))
    tokens = streamed.collate(itertools.chain(*streams)).flatten()
    return counts == tokens.bincount(minlength=streamed.TOKENS).tolist(), sum(counts)


@pytest.mark.slow
@pytest.mark.parametrize("library", LIBRARIES)
def test_a_library_gives_each_sample_once_and_one_digest_through_kills_and_resizes(
    launch, tmp_path, library
):
    streamed.write_corpus(tmp_path)
    for is_each_once, tokens in on_ranks(2, one_epoch_and_plain_counts, tmp_path, library):
        assert is_each_once
        assert tokens > 4000
    words = ["logs", "slow", *(["loaders"] if library != "datasets" else [])]
    script = streamed.__file__, library, -1, *words
    nodes = ElasticNodes(launch, tmp_path, *script, flags=ElasticNodes.OUTLASTING)
    nodes.suffer(random.Random(library), repeats(2, 50))
    assert_undisturbed_bits(tmp_path, library)


def test_kills_change_no_sample(launch, tmp_path):
    job = launch("--nproc=3", streamed.__file__, "plain", -1, "logs", "slow")
    for victim in (0, 2):
        os.kill(team_of(tmp_path, 3, job)[victim], signal.SIGKILL)
    team_of(tmp_path, 3, job)
    job.signal(signal.SIGTERM).finish(128 + signal.SIGTERM)
    assert_undisturbed_bits(tmp_path, "plain")


class Counting:
    """Its state leaves out its shuffle buffer, if it has one."""

    reads = 0

    def __init__(self, index, buffer):
        self.index, self.buffer, self.position = index, buffer, 0

    def __iter__(self):
        waiting, order = [], random.Random(self.position)
        while True:
            while len(waiting) <= self.buffer:
                self.position += 1
                waiting.append(2 * self.position + self.index)
            Counting.reads += 1
            yield waiting.pop(order.randrange(len(waiting)))

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


def read(make, folder=None, **options):
    """Returns each step's epoch and shards."""
    job, seen = join(checkpoint_dir=folder), []
    job.track(model=torch.nn.Linear(1, 1))
    for step in job.steps(convoy.Streams(make), **{"batch": 4, "shards": 2, **options}):
        seen.append((step.epoch, [shard.tolist() for shard in step]))
        step.commit()
    return seen


def read_until(folder, kind, steps):
    def make(index, _):
        stream = Counting(index, 5 * (kind == "inexact"))
        return iter(stream) if kind == "stateless" else stream

    seen = []
    printed = printed_by(lambda: seen.extend(read(make, folder, max_steps=steps)))
    return seen[-3:], Counting.reads, printed


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "warning"),
    [("exact", None), ("inexact", "leaves out a shuffle buffer"), ("stateless", "no state_dict")],
)
def test_a_resume_is_exact_and_says_what_it_costs(tmp_path, kind, warning):
    on_ranks(2, read_until, tmp_path, kind, 6000)
    ((seen, reads, printed),) = on_ranks(1, read_until, tmp_path, kind, 6003)
    assert seen == on_ranks(1, read_until, None, kind, 6003)[0][0]
    if warning is None:
        assert "warning" not in printed
        assert reads < 24_000
    else:
        assert warning in printed
        assert "all 12000 samples of its epoch were read again, in " in printed


class Mixed(Counting):
    """Only each shard's first sample comes through the shuffle buffer."""

    def __iter__(self):
        return (sample for shuffled in super().__iter__() for sample in (shuffled, 0))


class Opaque(Counting):
    def __iter__(self):
        return (types.SimpleNamespace(number=number) for number in super().__iter__())


def read_hidden(folder, kind, steps):
    def collate(samples):
        return torch.tensor([getattr(sample, "number", sample) for sample in samples])

    return read(lambda index, _: kind(index, 5), folder, max_steps=steps, collate_fn=collate)[-9:]


@pytest.mark.parametrize("kind", [Mixed, Opaque])
def test_an_inexact_state_that_is_hard_to_see_is_not_trusted(tmp_path, kind):
    on_ranks(1, read_hidden, tmp_path, kind, 70)
    assert on_ranks(1, read_hidden, tmp_path, kind, 80) == on_ranks(1, read_hidden, None, kind, 80)


def count_batches():
    job, model = join(), torch.nn.BatchNorm1d(1)
    job.track(model=model)
    data = convoy.Streams(lambda index, _: torch.arange(4.0 * index)[:, None])

    def loop():
        for step in job.steps(data, batch=8, shards=4):
            for x in step:
                step.backward(model(x).sum())
            step.commit()

    printed = printed_by(loop)
    assert ("stream 0 has no samples" in printed) == (job.rank == 0)
    return model.num_batches_tracked.item(), model.running_mean.item()


def test_buffers_follow_the_first_stream_that_has_samples():
    (alone,) = on_ranks(1, count_batches)
    assert (alone[0], on_ranks(3, count_batches)) == (6, [alone] * 3)


def streams_that_end():
    def make(index, _):
        return range(10 * index, 10 * index + 3 + 2 * index)

    return [
        read(make, epochs=2),
        read(make, drop_last=True),
        read(lambda index, _: itertools.count(10 * index), batch={0: 2, 2: 5}, max_steps=3),
    ]


def test_streams_may_end_at_different_times():
    epoch = [[[0, 1], [10, 11]], [[2], [12, 13]], [[14]]]
    assert on_ranks(1, streams_that_end)[0] == [
        [(number, shards) for number in (0, 1) for shards in epoch],
        [(0, epoch[0]), (0, [[12, 13]])],
        [(0, [[0], [10]]), (0, [[1], [11]]), (0, [[2, 3], [12, 13, 14]])],
    ]


def bad_streams(workers):
    def failing(index, _):
        yield from range(5)
        if index == 1:
            raise KeyError("text")

    shared = itertools.count()
    makers = [
        lambda *_: (random.SystemRandom().random() for _ in range(9)),
        lambda *_: shared,
        failing,
        lambda *_: [],
        lambda *_: 3,
    ]
    return [str(error_of(lambda m=make: read(m, loader_workers=workers))) for make in makers]


@pytest.mark.parametrize("loader_workers", [0, 1])
def test_a_bad_stream_is_named(loader_workers):
    expected = [
        "stream 0 gives different samples when it is made twice",
        "stream 0 gives different samples when it is made twice",
        "stream 1 has failed at its sample 5: KeyError('text')",
        "no stream has a sample in epoch 0",
        "returned a int for stream 0, which is not iterable",
    ]
    for error, text in zip(on_ranks(1, bad_streams, loader_workers)[0], expected, strict=True):
        assert text in error


def resume_with(folder, first=0, **options):
    return str(error_of(lambda: read(lambda *_: itertools.count(first), folder, **options)))


def test_a_resume_with_other_shards_or_other_samples_is_refused(tmp_path):
    def attempt(**changes):
        return on_ranks(1, functools.partial(resume_with, tmp_path, **{"max_steps": 9, **changes}))[
            0
        ]

    assert attempt(max_steps=5) == "None"
    assert "has shards 4, but the checkpoint has shards 2" in attempt(shards=4)
    assert "gives different samples when it is made twice" in attempt(first=1)
    assert "other batch sizes before step 5" in attempt(batch={0: 4, 3: 8})
    assert attempt(batch={0: 4, 5: 8}) == "None"
