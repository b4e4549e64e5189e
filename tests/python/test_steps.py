"""What job.steps computes, without failures."""

import subprocess

import pytest
import torch
import torch.nn.functional as F
from commit_log import commits
from live import PROGRAMS, assert_same_bits, each_language, final_digests, train_in, undisturbed
from ranks import error_of, join, on_ranks
from states import assert_same, digest
from torch import nn
from torch.utils.data import TensorDataset

import convoy


@pytest.mark.parametrize("workers", [2, 3, 4, 5])
@each_language
def test_any_number_of_workers_gives_the_same_bits(run, tmp_path, program, workers):
    words = ["4", "loaders"] if workers == 2 else ["4"]
    if program.suffix == ".py":
        on_ranks(workers, train_in, tmp_path, *words)
    else:
        job = run(f"--nproc-per-node={workers}", program, *words)
        assert final_digests(job) == {undisturbed(program, 20)[19]}
        assert ("rank 4 stands by" in job.err) == (workers == 5)
    assert len(commits(tmp_path)) == 20 * workers
    assert_same_bits(tmp_path, program)


def make_model(dtype=torch.float32):
    torch.manual_seed(0)
    wide = [nn.Linear(600, 600), nn.Tanh(), nn.Linear(600, 600)]  # Alike, and large enough to lend.
    return nn.Sequential(nn.Linear(3, 600), *wide, nn.Linear(600, 1)).to(dtype)


def make_rows():
    torch.manual_seed(1)
    return [torch.randn(1 + index % 5, 3) for index in range(29)]


def loss_of(model, tokens):
    return F.mse_loss(model(tokens).squeeze(1), tokens.sum(1))


def train_on_tokens(shards, by_tokens, dtype=torch.float32):
    job, model = join(), make_model(dtype)
    first = torch.optim.SGD(model[:2].parameters(), 0.05, momentum=0.9)
    second = torch.optim.SGD(model[2:].parameters(), 0.02)
    job.track(model=model, optimizers=[first, second])
    rows = [(row if by_tokens else row[:1]).to(dtype) for row in make_rows()]
    losses = []
    for step in job.steps(
        rows, batch=12, shards=shards, epochs=2, shuffle=False, collate_fn=torch.cat
    ):
        for tokens in step:
            step.backward(loss_of(model, tokens), len(tokens) if by_tokens else None)
        assert step.commit(first, second, clip_norm=0.5)
        losses.append(step.loss)
    return losses, digest(model)


@pytest.mark.parametrize("by_tokens", [False, True])
def test_the_losses_are_those_of_a_plain_loop_with_a_short_last_batch_and_clipping(by_tokens):
    model = make_model()
    groups = [
        {"params": model[:2].parameters(), "momentum": 0.9},
        {"params": model[2:].parameters(), "lr": 0.02},
    ]
    optimizer = torch.optim.SGD(groups, 0.05)
    rows = [row if by_tokens else row[:1] for row in make_rows()]
    expected = []
    for start in [0, 12, 24] * 2:
        optimizer.zero_grad()
        loss = loss_of(model, torch.cat(rows[start : start + 12]))
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        expected.append(loss.item())
    for losses, _ in on_ranks(3, train_on_tokens, 5, by_tokens):
        assert losses == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_shard_count_that_is_no_power_of_two_gives_the_same_bits(dtype):
    results = [on_ranks(workers, train_on_tokens, 7, True, dtype)[0] for workers in (1, 2, 3)]
    assert results[0] == results[1] == results[2]


def record_samples():
    job, model = join(), nn.Linear(1, 1)
    unused = nn.Linear(1, 1)
    optimizer = torch.optim.AdamW([*model.parameters(), *unused.parameters()])
    job.track(model=model, optimizer=optimizer)
    seen = [[], []]
    for step in job.steps(TensorDataset(torch.arange(50.0)[:, None]), batch=12, shards=5, epochs=2):
        assert job.active_range.epoch == step.epoch
        for (x,) in step:
            seen[step.epoch] += x.flatten().tolist()
            step.backward(model(x).mean())
        step.commit(optimizer)
        assert unused.weight.grad is None
    assert job.active_range is None
    return seen, len(optimizer.state)


def test_each_sample_counts_once_an_epoch_and_an_unused_parameter_gets_no_gradient():
    (first, states), (second, _) = on_ranks(2, record_samples)
    assert sorted(first[0] + second[0]) == sorted(first[1] + second[1]) == list(range(50))
    assert first[0] != first[1]
    assert states == 2


def loop(job, model, optimizer, samples=8, **changes):
    options = {"batch": 4, "shards": 2, **changes}
    for step in job.steps(TensorDataset(torch.ones(samples, 1)), **options):
        for (x,) in step:
            step.backward(model(x).mean())
        step.commit(optimizer)


def resume_with(folder, changes):
    job, model = join(checkpoint_dir=folder), nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters())
    job.track(model=model, optimizer=optimizer)
    return str(error_of(lambda: loop(job, model, optimizer, **changes)))


def test_a_resume_with_other_settings_says_so(tmp_path):
    assert on_ranks(1, resume_with, tmp_path, {}) == ["None"]
    for name, before, now in [("batch", 4, 2), ("shards", 2, 1), ("seed", 0, 9), ("samples", 8, 7)]:
        (error,) = on_ranks(1, resume_with, tmp_path, {name: now})
        assert f"has {name} {now}, but the checkpoint has {name} {before}" in error


def misuse():
    job, model = join(), nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters())
    data = TensorDataset(torch.ones(8, 1))
    errors = [error_of(lambda: loop(job, model, optimizer))]
    job.track(model=model)
    errors += [
        error_of(lambda: loop(job, model, optimizer)),
        error_of(lambda: loop(job, model, optimizer, shards=5)),
        error_of(lambda: list(job.steps(data, batch=4, shards=2))),
        str(error_of(lambda: [step.commit() for step in job.steps(data, batch=4, shards=2)])),
    ]
    job.track(own=convoy.PerRank(1))
    return [str(error) for error in [*errors, error_of(lambda: loop(job, model, optimizer))]]


def test_misuse_is_named():
    expected = [
        "no model",
        "not tracked",
        "shards must be from 1 to 4",
        "was not committed",
        "before the end",
        "PerRank",
    ]
    for error, text in zip(on_ranks(1, misuse)[0], expected, strict=True):
        assert text in error


def test_cpp_resumes_inside_and_between_epochs_with_the_same_bits(run):
    flags = ["--nproc-per-node=2", PROGRAMS["c++"], "epochs"]
    broken = ["--checkpoint-dir=saved", *flags, "kill:6:1", "term:11:0"]
    first, second = run(*broken, code=143), run(*broken)
    assert "resuming at epoch 1 from" in first.err
    assert "resuming at epoch 2, batch 2 from" in second.err
    assert final_digests(second) == final_digests(run(*flags)) != set()


def test_weights_pass_between_python_and_cpp(tmp_path):
    layers = {"first": nn.Linear(4, 8), "norm": nn.BatchNorm1d(8), "sometimes": nn.Linear(8, 8)}
    model = nn.ModuleDict({**layers, "head": nn.Linear(8, 2)})
    state = {"model": model, "history": [0.5]}
    with convoy.Checkpointer(tmp_path) as checkpointer:
        checkpointer.save(1, state)
        doubled = [2 * parameter for parameter in model.parameters()]
    subprocess.run([PROGRAMS["c++"], "double", tmp_path], check=True)
    assert convoy.Checkpointer(tmp_path).load(state) == 2
    assert_same([parameter.data for parameter in model.parameters()], doubled)
    assert state["history"] == [0.5, -float("inf")]


def train_with_odd_buffers(directory, steps):
    job = convoy.init(device="cpu", checkpoint_dir=directory)
    torch.manual_seed(0)
    model, average = nn.Linear(4, 1), nn.Module()
    for module, name in (model, "scale"), (model, "twin"), (average, "scale"):
        module.register_buffer(name, torch.rand(4))
    average.register_buffer("weight", torch.zeros(1, 4))
    average.register_buffer("last", torch.zeros(1))
    model.register_buffer("adjacency", torch.eye(4).roll(1, 0).to_sparse())
    model.register_buffer("rows", torch.rand(1, 4).expand(2, 4))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    job.track(average=average, model=model, optimizer=optimizer)
    for step in job.steps(torch.rand(8, 4), batch=4, shards=2, epochs=-1, max_steps=steps):
        for x in step:
            x = (model.adjacency @ x.t()).t() + model.rows + average.last
            step.backward(model(x + model.twin + average.scale + average.weight).square().mean())
        step.commit(optimizer)
        if step.index == 1:
            model.twin = average.scale = model.scale
            average.weight, average.last = model.weight.detach(), model.scale[3:]
        model.scale.mul_(0.5)
    return model.weight.tolist()


def test_sparse_and_expanded_buffers_and_those_that_training_ties_resume_exactly(tmp_path):
    on_ranks(1, train_with_odd_buffers, tmp_path / "stopped", 3)
    resumed = on_ranks(2, train_with_odd_buffers, tmp_path / "stopped", 6)
    assert resumed == 2 * on_ranks(1, train_with_odd_buffers, tmp_path / "unbroken", 6)


def change_a_sparse_buffer(in_place):
    job, model = convoy.init(device="cpu"), nn.Linear(1, 1)
    model.register_buffer("adjacency", torch.eye(2).to_sparse())
    job.track(model=model)

    def train():
        for step in job.steps(torch.ones(2, 1), batch=2, shards=2):
            for _ in step:
                model.adjacency = model.adjacency.mul_(2) if in_place else model.adjacency * 2
            step.commit()

    with pytest.raises(ValueError, match="a shard has changed a buffer that is sparse"):
        train()


@pytest.mark.parametrize("in_place", [False, True])
def test_a_shard_may_not_change_a_sparse_buffer(in_place):
    on_ranks(1, change_a_sparse_buffer, in_place)
