"""Step limits, bad steps, roll-backs, evaluation, and which checkpoints stay."""

import functools
import json
import os
import re

import pytest
import steered
import torch
from launching import Launch
from observing import command
from ranks import error_of, join, on_ranks, printed_by
from torch import nn

import convoy


def stored(folder):
    return sorted(int(path.parent.name[5:13]) for path in folder.glob("step-*/manifest.json"))


def result_of(folder, workers, *words):
    folder.mkdir()
    flags = f"--nproc={workers}", "--checkpoint-dir=saved", "--snapshot-budget=1"
    Launch(folder, 0, [*flags, "--max-restarts=20", steered.__file__, *words]).finish()
    listing = command("checkpoint", "list", "saved", cwd=folder).stdout
    marks = [re.findall(rf"step (\d+) .*{mark}", listing) for mark in ("kept as best", "pinned")]
    return json.loads((folder / "result").read_text()), marks, set(stored(folder / "saved"))


@pytest.fixture(scope="module")
def calm(tmp_path_factory):
    return result_of(tmp_path_factory.mktemp("calm") / "run", 1)


def test_a_steered_run_skips_rolls_back_stops_and_keeps_its_best(calm):
    result, (best, pinned), steps = calm
    skipped, rollbacks, last = result["counts"]
    assert (skipped >= 2, rollbacks, 15 < last < 199) == (True, 1, True)
    assert list(map(int, pinned)) == list(range(12, last + 2, 12))[::-1]
    # The roll-back has also taken the evaluation of step 15 out of the history.
    place = result["history"].index(min(result["history"]))
    assert best == [str(5 * (place + 1 + (place > 1)))]
    assert steps == {last + 1, *map(int, best + pinned)}


@pytest.mark.slow
@pytest.mark.parametrize(("workers", "words"), [(3, []), (2, ["sharded"])])
def test_kills_change_nothing_in_a_steered_run(calm, tmp_path, workers, words):
    assert result_of(tmp_path / "run", workers, "kills", *words) == calm
    assert len(list(tmp_path.glob("run/died at *"))) == len(steered.KILLS)


def tracked_model(folder=None, **options):
    job = join(checkpoint_dir=folder, **options)
    torch.manual_seed(0)
    model = nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
    job.track(model=model, optimizer=optimizer)
    return job, model, optimizer


def train(folder, loop, max_steps, end=None, **options):
    """Returns the steps of this run, the weight, and what was printed. `end` breaks or stops."""
    job, model, optimizer = tracked_model(folder, **options)
    data, done = torch.arange(14.0)[:, None] / 9, []

    def is_over(x):
        done.append(x.flatten().tolist())
        job.log(score=-abs(len(done) - 3))
        if len(done) == 2 and end == "save":
            job.save("mine")
        if len(done) == 4 and end == "stop":
            job.stop()
        return len(done) == 4 and end == "break"

    def in_steps():
        for step in job.steps(data, batch=2, shards=1, epochs=-1, max_steps=max_steps):
            for x in step:
                step.backward(model(x).square().mean())
            step.commit(optimizer)
            if is_over(x):
                break

    def in_batches():
        for _ in job.epochs(-1):
            for x in job.batches(data.split(2), max_steps=max_steps):
                model(x).square().mean().backward()
                optimizer.step()
                optimizer.zero_grad()
                if is_over(x):
                    return

    printed = printed_by({"steps": in_steps, "batches": in_batches}[loop])
    return done, model.weight.item(), printed + printed_by(job._core.warn_of_unsaved_steps)


def run_of(*arguments, **options):
    return on_ranks(1, functools.partial(train, *arguments, **options))[0]


each_loop = pytest.mark.parametrize("loop", ["steps", "batches"])


@each_loop
def test_max_steps_saves_and_a_higher_one_goes_on(tmp_path, loop):
    runs = [run_of(tmp_path, loop, limit) for limit in (5, 5, 7, 17)]
    whole, weight, _ = run_of(None, loop, 17)
    assert [len(done) for done, _, _ in runs] == [5, 0, 2, 10]
    assert ([x for done, _, _ in runs for x in done], runs[-1][1]) == (whole, weight)
    assert stored(tmp_path) == [5, 7, 17]
    assert not any("warning" in printed for _, _, printed in runs)


@each_loop
def test_a_break_names_the_remedy_and_a_stop_saves_for_good(tmp_path, loop):
    printed = run_of(tmp_path, loop, 9, "break")[2]
    assert re.search(r"left its loop at .* no checkpoint has its steps.* job\.stop\(\)", printed)
    done, weight, printed = run_of(tmp_path, loop, 9, "stop")
    assert (len(done), stored(tmp_path), printed) == (4, [4], "")
    again = run_of(tmp_path, loop, 9)
    assert again[:2] == ([], weight)
    assert "has stopped this loop" in again[2]


@pytest.mark.slow
def test_the_warning_of_a_break_comes_only_from_a_script_that_ends_well(run, tmp_path):
    call = "from test_loop_control import *\njob, *_ = tracked_model('saved')\n"
    (tmp_path / "train.py").write_text(call + "for x in job.batches(range(9)):\n    break")
    assert run("train.py").err.count("left its loop at epoch 0, batch 0") == 1
    (tmp_path / "train.py").write_text(call + "for x in job.batches(range(9)):\n    1 / 0")
    assert "left its loop" not in run("--max-restarts=0", "train.py", code=1).err


@each_loop
def test_named_best_regular_and_pinned_checkpoints_outlive_retention(tmp_path, loop):
    options = {"keep": 1, "keep_every": 5, "keep_best": "score", "keep_best_mode": "max"}
    run_of(tmp_path, loop, 11, "save", **options)
    assert stored(tmp_path) == [2, 3, 5, 10, 11]
    command("checkpoint", "pin", tmp_path)
    command("checkpoint", "unpin", tmp_path, "--step", "5")
    run_of(tmp_path, loop, 13, keep=1)
    command("checkpoint", "prune", tmp_path, "--keep", "1")
    assert stored(tmp_path) == [2, 3, 10, 11, 13]


def resume_from(source, *arguments, **options):
    os.environ["CONVOY_RESUME_FROM"] = str(source)
    return train(*arguments, **options)


@each_loop
def test_resume_from_begins_once_and_deletes_nothing(tmp_path, loop):
    def run(source, folder, steps):
        return on_ranks(1, functools.partial(resume_from, source, folder, loop, steps, keep=1))[0]

    first = tmp_path / "first"
    for steps in (3, 6, 9):
        run_of(first, loop, steps)
    whole, weight, _ = run_of(None, loop, 8)
    assert run(3, first, 5)[0] == whole[3:5]
    done, resumed, printed = run(3, first, 8)
    assert (done, resumed, stored(first)) == (whole[5:], weight, [3, 6, 8, 9])
    assert "has already begun from 3" in printed
    (folder,) = first.glob("step-00000006*")
    assert run(folder, tmp_path / "second", 8)[:2] == (whole[6:], weight)
    assert run(first, tmp_path / "third", 8)[:2] == ([], weight)
    assert len(run(first, tmp_path / "third", 10)[0]) == 2
    assert stored(tmp_path / "third") == [10]
    with pytest.raises(convoy.WorkerError, match=r"no such checkpoint\. Its newest .* 8, 9, 6, 3"):
        run(4, first, 8)


def roll_back_at_once(source, folder):
    os.environ["CONVOY_RESUME_FROM"] = str(source)
    job, model, optimizer = tracked_model(folder)
    for step in job.steps(torch.arange(14.0)[:, None] / 9, batch=2, shards=1, max_steps=6):
        for x in step:
            step.backward(model(x).sum())
        step.commit(optimizer)
        step.roll_back("best")
    return model.weight.item()


def test_after_resume_from_a_name_stands_for_the_first_state(tmp_path):
    _, weight, _ = run_of(tmp_path / "old", "steps", 5, keep_best="score")
    assert on_ranks(1, roll_back_at_once, tmp_path / "old", tmp_path / "new") == [weight]


def save_after_the_limit(folder):
    job, _, _ = tracked_model(folder, keep_best="misspelt")

    def loop():
        for _ in job.epochs(-1):
            list(job.batches(range(4), max_steps=2))
            job.save("late")

    return printed_by(loop)


def test_requests_that_keep_nothing_get_a_warning(tmp_path):
    (printed,) = on_ranks(1, save_after_the_limit, tmp_path)
    assert "a later job.save or best value has no effect" in printed
    assert "got no finite job.log(misspelt=...)" in printed


def test_the_flag_resume_from_reaches_the_script(run, tmp_path):
    run_of(tmp_path / "old", "steps", 3)
    (tmp_path / "train.py").write_text(
        "from test_loop_control import train\nprint(train(None, 'steps', 4)[2])"
    )
    job = run("--resume-from=old", "--checkpoint-dir=new", "train.py")
    assert f"resuming at step 3 from {tmp_path}/old/" in job.out
    assert "--checkpoint-dir" in run("--resume-from=old", "train.py", code=1).err


def bad_steps(**options):
    job, model, optimizer = tracked_model()
    weights, norms = [], []

    def loop():
        data = torch.tensor([1, 2, 3, torch.inf, 1, 2, 0, 1, 1, torch.nan, torch.nan, 1])[:, None]
        for step in job.steps(data, batch=2, shards=2, shuffle=False, **options):
            for x in step:
                step.backward((model.weight * x).abs().sqrt().mean())
            has_updated = step.commit(optimizer)
            weights.append((has_updated, step.skipped, model.weight.isfinite().item()))
            norms.append((step.grad_norm, model.weight.grad.norm().item()))

    return str(error_of(loop)), weights, norms[0]


def test_steps_that_are_not_finite_are_skipped_until_too_many_come_in_a_row():
    error, weights, (norm, expected) = on_ranks(
        2, functools.partial(bad_steps, max_skipped_in_a_row=2)
    )[1]
    assert weights == [(has, not has, True) for has in (True, False, True, False, False)]
    assert "the loss of step 5 is not finite, with the samples 10. That makes 3 such" in error
    assert norm == expected > 0
    weights = on_ranks(1, functools.partial(bad_steps, skip_non_finite=False))[0][1]
    assert weights[1] == (True, False, False)


def norms_of_a_mixed_model():
    job = join()
    torch.manual_seed(0)
    kinds = {5: torch.bfloat16, 300: torch.float32, 41: torch.float64, 9: torch.complex64}
    used = [nn.Parameter(torch.randn(size, dtype=kind)) for size, kind in kinds.items()]
    unused, left_out = nn.Parameter(torch.ones(70)), nn.Parameter(torch.ones(200))
    optimizer = torch.optim.SGD([unused, *reversed(used)], lr=0.01)
    job.track(model=nn.ParameterList([left_out, *used, unused]), optimizer=optimizer)
    norms = []
    for step in job.steps(torch.arange(1.0, 13), batch=4, shards=4):
        for x in step:
            step.backward(sum((each * x.item()).abs().square().sum() for each in [*used, left_out]))
        step.commit(optimizer)
        gradients = [each.grad.to(torch.promote_types(each.dtype, torch.float32)) for each in used]
        each_norm = [torch.linalg.vector_norm(each) for each in reversed(gradients)]
        norms.append((step.grad_norm, torch.stack(each_norm).norm().item()))
    return norms


def test_the_norm_is_that_of_the_updated_gradients_on_any_number_of_workers():
    (norms,) = on_ranks(1, norms_of_a_mixed_model)
    assert [norm == expected > 0 for norm, expected in norms] == [True] * 3
    assert on_ranks(3, norms_of_a_mixed_model) == [norms] * 3


def evaluate():
    job, model, _ = tracked_model()
    job.track(frozen=(frozen := nn.Dropout().eval()))
    calls = []

    def function(x):
        calls.append((model.training, torch.is_grad_enabled()))
        return {"mean": x.mean(), "noise": torch.rand(())}

    for step in job.steps([0], batch=1, shards=1):
        list(step)
        step.commit()
        means = step.evaluate(torch.arange(23.0), function, batch=5)
        odd = step.evaluate(
            range(23), lambda x: (x[x % 2 == 1].double().mean(), (x % 2).sum()), batch=2
        )
        after = torch.rand(()).item()
    assert set(calls) <= {(False, False)}
    return (means, odd, after, model.training, frozen.training), len(calls)


def test_an_evaluation_counts_each_sample_once_on_any_number_of_workers():
    ((expected, calls),) = on_ranks(1, evaluate)
    assert (expected[0]["mean"], expected[1], expected[3:], calls) == (11, 11, (True, False), 5)
    assert on_ranks(3, evaluate) == [(expected, 2), (expected, 2), (expected, 1)]


def shard_sizes(**options):
    job, _, _ = tracked_model()
    sizes = []
    for step in job.steps(range(64), **{"batch": 36, "shards": 4, **options}):
        sizes.append([len(shard) for shard in step])
        step.commit()
    return sizes[1:]


def each_cut():
    options = [{}, {"even_shards": True}, {"drop_last": True}, {"batch": {0: 8, 1: 24, 3: 40}}]
    return [shard_sizes(**each) for each in options]


def test_the_cuts_of_a_short_batch_and_a_growing_one():
    growing = [[6] * 4, [6] * 4, [8]]
    assert on_ranks(1, each_cut) == [[[[9, 9, 9, 1]], [[7, 7, 7, 7]], [], growing]]


class Resumable:
    position = 0

    def __iter__(self):
        while True:
            self.position += 1
            yield self.position

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


def use_loader(folder, steps):
    job, _, _ = tracked_model(folder)
    return printed_by(lambda: list(job.batches(Resumable(), max_steps=steps)))


def test_a_loaders_state_on_another_number_of_ranks_gets_a_warning(tmp_path):
    printed = [on_ranks(n, use_loader, tmp_path, steps)[0] for n, steps in [(2, 2), (2, 4), (1, 6)]]
    assert ["samples may be repeated or missed" in text for text in printed] == [False, False, True]
