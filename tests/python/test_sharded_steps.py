"""job.steps under FSDP2."""

import functools
import os
import random
import signal

import pytest
import sharded
import torch
import torch.distributed as dist
from commit_log import commits, team_of
from elastic_nodes import ElasticNodes
from launching import events, repeats
from ranks import error_of, join, on_ranks, printed_by
from torch import nn

import convoy

SCRIPT = sharded.__file__
FLOAT32 = [
    ("loaders", "evaluates"),
    ("meta", "checkpointed", "frozen"),
    ("tied", "ignored", "by_columns"),
    ("hsdp",),
]


def train_each(cases, *words):
    """In one process group, since it takes longer to start than to train."""
    results = []
    for case in cases:
        results.append(sharded.train(6, (*case, *words)))
        convoy.init()._tracked.clear()
    return results


@functools.cache
def unsharded():
    return on_ranks(1, train_each, FLOAT32)[0]


@pytest.mark.parametrize("workers", [1, 2, 3, 4, pytest.param(8, marks=pytest.mark.slow)])
def test_any_number_of_workers_gives_the_bits_of_the_unsharded_model(workers):
    assert len({digest for digest, _ in unsharded()}) >= 3
    assert on_ranks(workers, train_each, FLOAT32, "sharded") == [unsharded()] * workers


def test_mixed_precision_gives_the_same_bits_on_any_number_of_workers():
    cases = [("bfloat16", "hsdp")]
    one, four = (on_ranks(workers, train_each, cases, "sharded")[0] for workers in (1, 4))
    assert one == four != unsharded()[-1:]
    assert one[0][1] == pytest.approx(unsharded()[-1][1], abs=0.05)


@pytest.mark.parametrize("workers", [1, 3])
def test_the_simulated_accelerator_gives_the_same_bits(workers):
    (expected,) = on_ranks(1, sharded.train, 6, ["accelerator"])
    assert on_ranks(workers, sharded.train, 6, ["accelerator", "sharded"]) == [expected] * workers


def test_a_checkpoint_passes_between_sharded_and_unsharded_jobs(tmp_path):
    for workers, steps, words in [(3, 3, ["sharded"]), (2, 6, []), (4, 9, ["sharded", "hsdp"])]:
        digest, losses = on_ranks(workers, sharded.train, steps, words, tmp_path)[0]
        assert len(losses) == 3
    assert digest == on_ranks(1, sharded.train, 9, [])[0][0]


class Normalised(torch.optim.SGD):
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            parameter.grad /= parameter.grad.square().sum().sqrt() + 1
        super().step()


def train_with_each(names, *words):
    results = {}
    for name in names:
        make = getattr(torch.optim, name.removeprefix("fused "), Normalised)
        make = functools.partial(make, fused=True) if "fused" in name else make
        make = functools.partial(make, momentum=0.9) if name == "SGD" else make
        warnings = printed_by(
            lambda name=name, make=make: results.update({name: sharded.train(3, words, None, make)})
        )
        results[name] = results[name][0], name in warnings
        convoy.init()._tracked.clear()
    return results


@pytest.mark.slow
def test_an_optimizer_keeps_the_bits_or_is_named():
    from convoy._fsdp import _EXACT_OPTIMIZERS

    names = [*sorted(_EXACT_OPTIMIZERS), "fused AdamW", "Normalised"]
    (whole,) = on_ranks(1, train_with_each, names)
    found = on_ranks(3, train_with_each, names, "sharded")[0]
    assert {name for name in names if found[name][1]} == {"fused AdamW", "Normalised"}
    assert {name for name in names if found[name][0] != whole[name][0]} <= set(names[-2:])


def one_step(job, model, shards=2, loss_of=lambda model, x: model(x).sum()):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    job.track(model=model, optimizer=optimizer)
    for step in job.steps(torch.eye(8)[:shards], batch=shards, shards=shards, shuffle=False):
        for x in step:
            step.backward(loss_of(model, x))
        step.commit(optimizer)


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList([nn.Linear(8, 8), nn.Linear(8, 8)])

    def forward(self, x):
        return self.experts[int(x.argmax()) % 2](x)


def misuse():
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import parallel

    job, errors = join(), []
    torch.manual_seed(0)
    mesh = dist.init_device_mesh("cpu", (2, 1), mesh_dim_names=("a", "b"))
    models = [
        parallel.parallelize_module(nn.Linear(8, 8), mesh["a"], parallel.ColwiseParallel()),
        fully_shard(nn.Linear(8, 8), mesh=mesh["b"]),
        fully_shard(nn.Linear(8, 8), mesh=mesh),
        fully_shard(Experts()),
    ]
    errors = [str(error_of(lambda model=model: one_step(job, model))) for model in models]
    penalized = fully_shard(nn.Linear(8, 8))
    penalty = lambda model, x: model.weight.sum().full_tensor() + model(x).sum()  # noqa: E731
    errors.append(str(error_of(lambda: one_step(job, penalized, 2, penalty))))
    halves = fully_shard(nn.Linear(8, 8).bfloat16())
    errors.append(printed_by(lambda: one_step(job, halves, 2, lambda m, x: m(x.bfloat16()).sum())))
    with torch.device("meta"):
        model = fully_shard(nn.Linear(8, 64))
    torch.manual_seed(0)
    model.to_empty(device="cpu").reset_parameters()
    printed = printed_by(lambda: one_step(job, model))
    return [*errors, printed]


def test_what_cannot_keep_the_bits_is_named():
    expected = [
        "not tensor parallel",
        "a device mesh of all 2 workers",
        "whose last dimension is 1",
        "every shard must give gradients to the same parameters",
        "uses the sharded 'weight' outside the model's forward pass",
        "SGD on 16-bit parameters",
        "convoy.same_initial_weights()",
    ]
    for error, text in zip(on_ranks(2, misuse)[0], expected, strict=True):
        assert text in error


def replicas_without_a_seed():
    from torch.distributed.fsdp import fully_shard

    job = join()
    torch.manual_seed(job.rank)
    mesh = dist.init_device_mesh("cpu", (2, 2), mesh_dim_names=("a", "b"))
    return str(error_of(lambda: one_step(job, fully_shard(nn.Linear(8, 8), mesh=mesh))))


def test_hsdp_replicas_that_begin_differently_are_refused():
    assert all("begin with different weights" in e for e in on_ranks(4, replicas_without_a_seed))


def train_with_empty_shards(is_sharded):
    """In step 1 one shard has no tokens, and in step 2 none has."""
    from torch.distributed.fsdp import fully_shard

    job = join()
    torch.manual_seed(0)
    model = nn.Linear(1, 4)
    if is_sharded:
        fully_shard(model, ignored_params={model.bias})
    with convoy.same_initial_weights(), torch.no_grad():
        model.weight.copy_(torch.normal(model.weight, 0.01))
    optimizer = torch.optim.AdamW(model.parameters(), 0.1)
    job.track(model=model, optimizer=optimizer)
    tokens = torch.tensor([1.0, 2, 0, 3, 0, 0, 4, 5])[:, None]
    for step in job.steps(tokens, batch=2, shards=2, shuffle=False):
        for x in step:
            step.backward(model(x).square().sum() / x.sum(), weight=x.sum())
        assert step.commit(optimizer)
    return sharded.digest(model)


def test_shards_without_weight_count_as_in_the_unsharded_model():
    assert (
        on_ranks(3, train_with_empty_shards, True)
        == on_ranks(1, train_with_empty_shards, False) * 3
    )


def train_after_the_loop():
    from torch.distributed.fsdp import fully_shard

    job, model = join(), fully_shard(nn.Linear(8, 2, bias=False))
    one_step(job, model)
    model(torch.full((8,), job.rank + 1.0)).sum().backward()
    return model.weight.grad.to_local().tolist()


def test_fsdp_averages_as_before_once_the_loop_is_over():
    assert on_ranks(2, train_after_the_loop) == [[[1.5] * 8]] * 2


def peak_on_the_device(folder):
    from accelerated import join
    from torch.distributed.fsdp import fully_shard

    job = join(checkpoint_dir=folder)
    mesh = dist.device_mesh.DeviceMesh.from_group(job.process_group, "sim")
    with torch.sim.counting() as counted:
        with torch.device("meta"):
            model = nn.Sequential(nn.Linear(8, 256), *(nn.Linear(256, 256) for _ in range(60)))
        for part in (*model, model):
            fully_shard(part, mesh=mesh)
        with convoy.same_initial_weights():
            for part in model.to_empty(device=job.device):
                part.reset_parameters()
        one_step(job, model, 4, lambda model, x: model(x.to(job.device)).sum())
    return counted.peak_bytes / sum(p.numel() * 4 for p in model.parameters())


def test_no_worker_holds_the_whole_model_in_training_or_in_a_resume(tmp_path):
    """A quarter of the weights and of the gradients, and a few layers."""
    for _ in range(2):
        assert max(on_ranks(4, peak_on_the_device, tmp_path)) < 0.7


def assert_unsharded_bits(folder, *words):
    done = commits(folder)
    (folder / "whole").mkdir()
    steps = max(commit.step for commit in done) // 3 * 3 + 3
    on_ranks(1, train_in, folder / "whole", steps, ["logs", *words])
    expected = [commit.digest for commit in commits(folder / "whole")]
    assert [commit for commit in done if commit.digest != expected[commit.step]] == []


def train_in(folder, *arguments):
    os.chdir(folder)
    sharded.train(*arguments)


@pytest.mark.slow
def test_chaos_restarts_a_sharded_job_from_memory_at_no_cost_in_restarts(launch, tmp_path):
    flags = ["--chaos", "--chaos-interval=1", "--max-restarts=1", "--snapshot-budget=1"]
    job = launch("--nproc=2", "--checkpoint-dir=saved", *flags, SCRIPT, -1, "sharded", "logs")
    job.wait_for_event("recovery", 2, **{"from": "memory", "workers": "warm"})
    team_of(tmp_path, 2, job)
    job.signal(signal.SIGTERM).finish(128 + signal.SIGTERM)
    assert "has had no effect" not in job.err
    assert_unsharded_bits(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(
    "words", [pytest.param([], marks=pytest.mark.soak), ["accelerator"]], ids=["cpu", "simulated"]
)
def test_random_kills_and_resizes_change_no_bit(launch, tmp_path, words):
    flags = ElasticNodes.OUTLASTING
    nodes = ElasticNodes(launch, tmp_path, SCRIPT, -1, "sharded", "logs", *words, flags=flags)
    nodes.suffer(random.Random(len(words)), repeats(4, 50))
    assert {"memory", "mirror"} & {event["from"] for event in events(tmp_path / "log", "restore")}
    assert_unsharded_bits(tmp_path, *words)
