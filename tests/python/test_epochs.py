"""job.epochs and job.batches: a broken run ends with the bits of an unbroken one."""

import collections
import functools
import json
import os
import re
import signal

import pytest
import resumable
import torch
from launching import SCRIPTS, wait_until
from observing import command, figures
from ranks import error_of, join, on_ranks
from torch.utils.data import DataLoader

import convoy

SCRIPT = SCRIPTS.parent / "resumable.py"
KILL, TERM = ("worker", signal.SIGKILL), ("worker", signal.SIGTERM)


def train_in(folder, options):
    os.chdir(folder)
    return resumable.train(**options)


@functools.cache
def unbroken(ranks, **options):
    return [digest for digest, _ in on_ranks(ranks, train_in, "/", options)]


def digests(launcher):
    return [digest for _, digest in sorted(re.findall(r"(\d)\] digest (\w+)", launcher.out))]


@pytest.mark.parametrize("loader", resumable.LOADERS)
def test_a_resume_inside_an_epoch_goes_on_at_the_next_batch(tmp_path, loader):
    options = {"folder": "saved", "loader": loader, "by_batch": True, "events": {8: TERM}}
    with pytest.raises(convoy.WorkerError, match="143"):
        on_ranks(1, train_in, tmp_path, options)
    ((digest, trained),) = on_ranks(1, train_in, tmp_path, options)
    assert trained[0] == (1, 9)
    assert [digest] == unbroken(1, loader=loader)


def test_no_save_falls_between_accumulated_gradients(tmp_path):
    options = {"folder": "saved", "by_batch": True, "accumulate": 3, "events": {6: TERM}}
    with pytest.raises(convoy.WorkerError, match="143"):
        on_ranks(1, train_in, tmp_path, options)
    ((digest, trained),) = on_ranks(1, train_in, tmp_path, options)
    assert trained[0] == (1, 9)
    assert [digest] == unbroken(1, accumulate=3)


def test_a_finished_job_trains_only_if_n_is_raised(tmp_path):
    ((first, _),) = on_ranks(1, train_in, tmp_path, {"folder": "saved", "epochs": 2})
    assert on_ranks(1, train_in, tmp_path, {"folder": "saved", "epochs": 2}) == [(first, [])]
    ((digest, trained),) = on_ranks(1, train_in, tmp_path, {"folder": "saved", "epochs": 3})
    assert (trained[0], [digest]) == ((2, 12), unbroken(1))


def watch_ranges(folder):
    job = join(checkpoint_dir=folder)
    handler = signal.getsignal(signal.SIGTERM)
    seen = [job.active_range]
    kept = job.epochs(-1)
    for epoch in kept:
        seen.append(job.active_range)
        if epoch == 1:
            break
    seen.append(job.active_range)
    with pytest.raises(ZeroDivisionError):
        [1 / 0 for _ in job.epochs(2)]
    seen.append(job.active_range)
    assert list(job.batches("abc")) == ["a", "b", "c"]
    assert signal.getsignal(signal.SIGTERM) == handler
    return [*seen, job.active_range]


@pytest.mark.parametrize("saves", [False, True])
def test_the_active_range_is_empty_after_any_end_of_the_loop(tmp_path, saves):
    inside = [convoy.ActiveRange(epochs=-1, first_epoch=0, epoch=e, batches=0) for e in (0, 1)]
    (seen,) = on_ranks(1, watch_ranges, tmp_path if saves else None)
    assert seen == [None, *inside, None, None, None]


def two_loops(folder, last):
    job = join(checkpoint_dir=folder, save_interval=0)
    done = []
    job.track(done=done)
    for name in "ab":
        for epoch in job.epochs(2):
            if len(done) == last:
                return done
            done.append(f"{name}{epoch} in run {last}")
    return done


def test_each_of_a_scripts_loops_resumes_on_its_own(tmp_path):
    on_ranks(1, two_loops, tmp_path, 3)
    expected = ["a0 in run 3", "a1 in run 3", "b0 in run 3", "b1 in run 9"]
    assert on_ranks(1, two_loops, tmp_path, 9) == [expected]


class Counting:
    """A stream that keeps its own place."""

    def __init__(self):
        self.last = 0

    def __iter__(self):
        for _ in range(3):
            self.last += 1
            yield self.last

    def state_dict(self):
        return {"last": self.last}

    def load_state_dict(self, state):
        self.last = state["last"]


def keep_much(folder, stop_at):
    """Two passes that share a generator, code between them, and state that is nested and grows."""
    job = join(checkpoint_dir=folder, save_interval=0)
    seen, tally = [], collections.defaultdict(list)
    state = {"seen": seen, "tally": tally, "rate": torch.ones(1)}
    job.track(state=state)
    generator, stream = torch.Generator().manual_seed(3), Counting()
    loaders = [DataLoader(range(6), 2, True, generator=generator) for _ in "ab"]
    for epoch in job.epochs(3):
        if stop_at == (epoch, None):
            return None
        seen += job.batches(stream)
        for name, loader in zip("ab", loaders, strict=True):
            state["rate"] /= 2
            for batch in job.batches(loader, save_every=1):
                if stop_at == (epoch, name, len(tally[name]) % 3):
                    return None
                tally[name].append(batch.tolist())
        state[f"best{epoch}"] = {"weights": torch.ones(1)}
    return seen, dict(tally), state["rate"].item(), sorted(state)


@pytest.mark.parametrize("stop_at", [(1, None), (1, "b", 2)])
def test_nested_state_loaders_and_the_code_between_passes_resume_exactly(tmp_path, stop_at):
    assert on_ranks(1, keep_much, tmp_path, stop_at) == [None]
    assert on_ranks(1, keep_much, tmp_path, None) == on_ranks(1, keep_much, None, None)


def read_until(folder, batch_size, last):
    seen = []
    for batch in join(checkpoint_dir=folder).batches(
        DataLoader(range(12), batch_size), save_every=1
    ):
        if batch[0] == last:
            break
        seen += batch.tolist()
    return seen


def test_another_batch_size_skips_no_unseen_sample(tmp_path):
    on_ranks(1, read_until, tmp_path, 2, 6)
    assert on_ranks(1, read_until, tmp_path, 4, None) == [list(range(4, 12))]


def saved_batches(folder):
    """After which batches a save is made: with two optimizers, and then in a validation."""
    job = join(checkpoint_dir=folder)
    weights = [torch.ones(1, requires_grad=True) for _ in "ab"]
    often, seldom = (torch.optim.SGD([weight]) for weight in weights)
    now, saves = [None], set()

    class Witness(Counting):
        def state_dict(self):
            saves.update(now)
            return {"last": 0}

    job.track(often=often, seldom=seldom, witness=Witness())
    for _ in job.epochs(1):
        for index in job.batches(range(6), save_every=1):
            now.clear()
            often.zero_grad()
            sum(weights).backward()
            often.step()
            if index % 3 == 2:
                seldom.step()
                seldom.zero_grad()
            now.append(index)
        for name in job.batches("xy", save_every=1):
            now[:] = [name]
    return saves - {None}


def test_saves_wait_for_each_optimizer_but_not_for_gradients_that_are_only_left_over(tmp_path):
    assert on_ranks(1, saved_batches, tmp_path) == [{2, 5, "x", "y"}]


BLOCKS_ITS_SAVES = """
import pathlib, convoy
job = convoy.init(checkpoint_dir="saved")
pathlib.Path("saved").mkdir(exist_ok=True)
for claim in range(1, 5):  # Files, where the checkpoints' folders belong.
    pathlib.Path("saved", f"step-00000002.{claim}.1").touch()
list(job.epochs(2))
"""


def test_a_job_whose_last_save_cannot_be_stored_fails(run, tmp_path):
    (tmp_path / "blocks.py").write_text(BLOCKS_ITS_SAVES)
    assert "step 2 was not stored" in run("blocks.py", code=1).err


def track_a_list_that_holds_itself(folder):
    job = join(checkpoint_dir=folder)
    ring = []
    ring.append(ring)
    job.track(ring=ring)
    return str(error_of(lambda: list(job.epochs(1))))


def test_a_tracked_list_that_holds_itself_is_refused(tmp_path):
    assert "or holds itself" in on_ranks(1, track_a_list_that_holds_itself, tmp_path)[0]


def keep_fewer_in_the_second_loop(folder):
    for keep in 3, 1:
        job = join(checkpoint_dir=folder, save_interval=0, keep=keep)
        list(job.epochs(2))


def test_a_later_init_changes_keep_for_the_same_directory(tmp_path):
    on_ranks(1, keep_fewer_in_the_second_loop, tmp_path)
    assert len(list(tmp_path.glob("step-*"))) == 1


def misuse(folder):
    job = join(checkpoint_dir=folder)
    return [
        str(error_of(lambda: job.track(best=0.5))),
        str(error_of(lambda: [job.track(x=torch.zeros(1)) for _ in job.epochs(1)])),
        str(error_of(lambda: list(job.batches(range(2 + job.rank))))),
    ]


def test_misuse_is_named(tmp_path):
    for errors in on_ranks(2, misuse, tmp_path):
        assert "cannot track 'best'" in errors[0]
        assert "must come before the loop" in errors[1]
        assert "rank 0 has ended its epoch, but rank 1 has more batches" in errors[2]


@pytest.mark.slow
def test_the_launcher_restarts_a_job_that_gets_further_and_it_resumes_from_memory(run):
    options = {"events": [(count, KILL) for count in (2, 8, 14, 20)], "victim": 1, "epochs": 4}
    job = run(
        "--nproc-per-node=2",
        "--checkpoint-dir=saved",
        "--save-interval=0",
        SCRIPT,
        json.dumps(options),
    )
    assert "restart 4, to resume" in job.err
    assert "resuming at epoch 3 from the snapshot in memory" in job.err
    assert digests(job) == unbroken(2, epochs=4)


RAISES_AFTER_SAVING = """
import os, torch, convoy
job = convoy.init(checkpoint_dir="saved", save_interval=0)
job.track(x=torch.ones(3))
for epoch in job.epochs(3):
    assert epoch < 2 or os.environ["TORCHELASTIC_RESTART_COUNT"] == "1"
"""


def test_a_worker_that_closes_its_loop_as_it_fails_leaves_its_snapshot(run, tmp_path):
    (tmp_path / "raises.py").write_text(RAISES_AFTER_SAVING)
    assert "resuming at epoch 2 from the snapshot in memory" in run("raises.py").err


FAILS_AFTER_SAVING = """
import os, sys, torch, convoy
checkpointer = convoy.Checkpointer(sys.argv[1])
checkpointer.save(5, {"x": torch.ones(30_000_000)})
os.kill(os.getpid(), 9)
"""


@pytest.mark.slow
def test_the_launcher_stores_a_dead_workers_snapshot_and_gives_up_without_progress(run, tmp_path):
    (tmp_path / "fails.py").write_text(FAILS_AFTER_SAVING)
    job = run("--max-restarts=0", "fails.py", "once", code=137)
    assert "storing the snapshot of step 5" in job.err
    assert figures(tmp_path / "log")["last_checkpoint"]["step"] == 5
    state = {}
    assert convoy.Checkpointer(tmp_path / "once").load(state) == 5
    assert state["x"].min() == 1

    (tmp_path / "fails.py").write_text("import convoy; convoy.init(checkpoint_dir='x'); 1 / 0")
    job = run("fails.py", code=1)
    assert "failed 3 times in a row without a new checkpoint" in job.err


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1])
def test_on_pre_emption_all_ranks_save_at_one_batch_and_exit(launch, tmp_path, number):
    options = {"by_batch": True, "loader": "workers", "victim": 1}
    flags = ["--nproc-per-node=2", "--checkpoint-dir=saved", "--preempt-signal=USR1", SCRIPT]
    job = launch(*flags, json.dumps({**options, "events": [(8, ("launcher", number))]}))
    (tmp_path / "launcher.pid").write_text(str(job.process.pid))
    job.wait_for("stopping on")
    (tmp_path / "passed on").touch()
    job.finish(128 + number)
    assert re.search(rf"saved at epoch 1, batch \d on {number.name}", job.err)
    assert "Traceback" not in job.err
    resumed = on_ranks(2, train_in, tmp_path, {**options, "folder": "saved"})
    assert resumed[0][1][0][1] >= 9
    assert [digest for digest, _ in resumed] == unbroken(2, loader="workers")


@pytest.mark.slow
def test_paddles_variables_alone_save_to_hdfs_and_resume_at_epoch_2(launch, hdfs):
    environment = {
        "HADOOP_USER_NAME": hdfs.user,  # In place of the login name.
        "PADDLE_RUNNING_ENV": "PADDLE_EDL_AUTO_CHECKPOINT",
        "PADDLE_RUNNING_PLATFORM": "PADDLE_CLOUD",
        "PADDLE_JOB_ID": "auto_checkpoint",
        "PADDLE_EDL_HDFS_HOME": str(hdfs.home),
        "PADDLE_EDL_HDFS_NAME": "",
        "PADDLE_EDL_HDFS_UGI": "",
        "PADDLE_EDL_HDFS_CHECKPOINT_PATH": "checkpoints",
        "PADDLE_EDL_ONLY_FOR_CE_TEST": "1",
        "PADDLE_EDL_SAVE_CHECKPOINT_INTER": "0",
    }
    stop = {"events": [(12, ("nobody", 0))]}
    job = launch("--nproc-per-node=2", SCRIPT, json.dumps(stop), env=environment)
    listing = "checkpoint", "list", hdfs.web_url("user/trainer/checkpoints/auto_checkpoint")
    wait_until(
        lambda: "  step 2  " in command(*listing, code=None, env=hdfs.env).stdout, lambda: job.err
    )
    job.signal(signal.SIGKILL).finish(-signal.SIGKILL)
    job = launch("--nproc-per-node=2", SCRIPT, json.dumps(stop), env=environment).finish()
    assert "resuming at epoch 2 from hdfs:checkpoints/auto_checkpoint/step-00000002" in job.err
    assert job.out.count("from batch 12") == 2
    assert digests(job) == unbroken(2)
