"""job.steps beside other features, and the rules that it asks a script to keep."""

import pytest
import torch
import torch.distributed as dist
from ranks import error_of, join, on_ranks, printed_by
from torch import nn
from torch.utils.data import TensorDataset

import convoy

DATA = TensorDataset(torch.arange(1.0, 17.0)[:, None] / 16)


def steps(job):
    return job.steps(DATA, batch=4, shards=4, shuffle=False)


def one_weight(dtype=torch.float32):
    layer = nn.Linear(1, 1, bias=False, dtype=dtype)
    nn.init.ones_(layer.weight)
    return layer


def tracked(job, model):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    job.track(model=model, optimizer=optimizer)
    return optimizer


def loop(job, model, optimizer, in_shard=lambda: None, after_commit=lambda: None):
    for step in steps(job):
        for (x,) in step:
            step.backward(model(x).mean())
            in_shard()
        step.commit(optimizer)
        after_commit()


def train_after_the_loop():
    job, earlier = join(), convoy.DataParallel(one_weight())
    loop(job, earlier, tracked(job, earlier))
    x = torch.tensor([2.0 * job.rank])

    if job.rank == 0:  # As for a saliency map.
        assert "averages no gradients" in printed_by(earlier.eval()(x).backward)
    again = convoy.DataParallel(earlier.module)
    assert printed_by(again(x).backward) == ""
    assert earlier.weight.grad.item() == 1
    del again
    earlier.zero_grad()
    earlier.train()(2 * x).backward()
    assert earlier.weight.grad.item() == 2

    torch.manual_seed(job.rank)
    later, loose = convoy.DataParallel(nn.Linear(1, 1)), nn.Parameter(torch.rand(()))
    strategy = convoy.Strategy(sharding=True)
    inner = torch.optim.SGD([*later.parameters(), loose], 1)
    before = [later.weight.item(), loose.item()]
    optimizer = convoy.DistributedOptimizer(inner, strategy)
    optimizer.minimize(later(x) + loose * x)
    return before, [later.weight.item(), loose.item()]


def test_wrappers_communicate_after_the_loop():
    (first, after), (_, other) = on_ranks(2, train_after_the_loop)
    assert after == other == pytest.approx([value - 1 for value in first])


REPLACED = """
import os, signal, torch, convoy
job = convoy.init(device="cpu")
data = torch.utils.data.TensorDataset(torch.ones(4, 1))
for name in "first", "second":
    torch.manual_seed(0)
    model = convoy.DataParallel(torch.nn.Linear(1, 1))
    optimizer = torch.optim.SGD(model.parameters())
    job.track(**{name: [model, optimizer]})
    for step in job.steps(data, batch=4, shards=2, epochs=-1):
        if step.index > 3 and job.world_size == 2:
            break
        if (step.index, job.rank) == (2, 1) and not os.path.exists("killed"):
            os.mkdir("killed")
            os.kill(os.getpid(), signal.SIGKILL)
        for (x,) in step:
            step.backward(model(x).mean())
        step.commit(optimizer)
later, loose = convoy.DataParallel(torch.nn.Linear(1, 1)), torch.nn.Linear(1, 1)
optimizer = convoy.DistributedOptimizer(torch.optim.SGD(loose.parameters()))
for train in (
    lambda x: model(x).backward(),
    lambda x: later(x).backward(),
    lambda x: optimizer.minimize(loose(x)),
):
    try:
        train(torch.ones(1))
    except (RuntimeError, ValueError) as error:
        print(error)
job.barrier()
"""


@pytest.mark.slow
def test_after_a_replacement_wrappers_serve_the_next_loop_and_refuse_to_train_outside(
    run, tmp_path
):
    (tmp_path / "train.py").write_text(REPLACED)
    out = run("--nproc-per-node=2", "train.py").out
    assert out.count("DataParallel cannot average gradients: the team of workers changed") == 4
    assert out.count("DistributedOptimizer cannot average gradients") == 2


def gain_and_freeze_parameters():
    job, model = join(), nn.ModuleList([one_weight(), one_weight()])
    extra = nn.Parameter(torch.ones(()))
    optimizer = convoy.DistributedOptimizer(tracked(job, model))
    job.track(optimizer=optimizer, extra=extra)
    sums = []
    for step in steps(job):
        if step.index == 2:
            optimizer.optimizer.add_param_group({"params": [extra]})
        for (x,) in step:
            for turn in range(2):  # As a GAN trains its halves.
                model.requires_grad_(False)[turn].requires_grad_(True)
                step.backward((model[0](x) + model[1](x) + extra * x * turn).mean())
        step.commit(optimizer)
        sums.append([layer.weight.grad.item() for layer in model])
    return sums, extra.item()


def test_parameters_that_are_added_or_frozen_in_turns_are_summed():
    means = DATA.tensors[0].view(4, 4).mean(1).tolist()
    for sums, extra in on_ranks(2, gain_and_freeze_parameters):
        assert sums == [[mean, mean] for mean in means]
        assert extra == pytest.approx(1 - 0.1 * (means[2] + means[3]))


def sum_in_float32():
    job, model = join(), one_weight(torch.bfloat16)
    model.weight.grad_dtype = torch.float32
    job.track(model=model)
    data = TensorDataset(torch.tensor([[1.0], [2**-10], [2**-11], [2**-12]]).bfloat16())
    for step in job.steps(data, batch=4, shards=4):
        for (x,) in step:
            step.backward(model(x).mean())
        step.commit()
        total = model.weight.grad.item()
    return total


def test_shards_are_summed_in_the_type_of_the_gradient():
    assert on_ranks(2, sum_in_float32) == [(1 + 2**-10 + 2**-11 + 2**-12) / 4] * 2


def break_the_rules():
    job, model = join(), one_weight()
    model.register_buffer("calls", torch.zeros(()), persistent=False)
    model.register_buffer("kept", torch.zeros(()))
    optimizer, counts, generator = tracked(job, model), {"samples": 0}, torch.Generator()
    job.track(counts=counts, generator=generator)
    loose = nn.Parameter(torch.ones(()))
    own = torch.optim.Adam([loose])

    def count():
        counts["samples"] += 1

    def output(**hooks):
        return printed_by(lambda: loop(job, model, optimizer, **hooks))

    def without_step_backward():
        for step in steps(job):
            for (x,) in step:
                model(x).mean().backward()
            step.commit(optimizer)

    assert output(in_shard=lambda: (model.kept.add_(1), own.step()), after_commit=count) == ""
    assert output(after_commit=optimizer.step) == ""
    assert "buffer 'model.calls' changes" in output(in_shard=lambda: model.calls.add_(1))
    assert "value 'counts.samples' changes" in output(in_shard=count)
    assert "'generator' changes" in output(in_shard=lambda: torch.rand(1, generator=generator))
    assert "parameter 'model.weight' changes" in output(in_shard=model.weight.detach().neg_)
    assert "Adam optimizer that is not tracked" in output(after_commit=own.step)
    assert output(after_commit=lambda: dist.all_reduce(torch.ones(1))) == ""
    subgroup = dist.new_group()
    assert "Use job.all_reduce" in output(after_commit=lambda: dist.barrier(subgroup))
    assert "in place of loss.backward()" in printed_by(without_step_backward)
    assert "stepped before step.commit" in str(error_of(lambda: output(in_shard=optimizer.step)))
    wrapper = convoy.DistributedOptimizer(torch.optim.SGD([loose]))
    assert "average no gradients" in output(after_commit=lambda: wrapper.backward(loose * 1))

    def add_late():
        if len(optimizer.param_groups) == 1:
            optimizer.add_param_group({"params": [loose]})
        (loose * 1).backward()

    assert "gained a parameter after" in str(error_of(lambda: output(in_shard=add_late)))
    job.track(other=torch.optim.SGD([nn.Parameter(torch.ones(()))]))
    assert "'other' trains a parameter that is not tracked" in output()
    job.track(norm=nn.SyncBatchNorm(1))
    assert "SyncBatchNorm communicates inside a shard" in output()
    job.track(inner=nn.Sequential(nn.parallel.DistributedDataParallel(one_weight())))
    assert "torch's DDP" in str(error_of(output))


def test_a_broken_rule_is_named():
    on_ranks(2, break_the_rules)


UNEVEN = """
import torch, convoy
job = convoy.init(device="cpu")
model, first = torch.nn.Linear(1, 1), job.rank == 0
job.track(model=model)
for step in job.steps(torch.ones(40, 1), batch=2, shards=2):
    if first and step.index == 3:
        break
    for x in step:
        step.backward(model(x).mean())
    step.commit()
"""


def test_the_launcher_warns_of_workers_that_leave_at_different_steps(run, tmp_path):
    (tmp_path / "train.py").write_text(UNEVEN)
    assert "left job.steps at different steps" in run("--nproc-per-node=2", "train.py").err


def track_what_differs(folder):
    job, model = join(checkpoint_dir=folder, save_interval=0), one_weight()
    optimizer, progress = tracked(job, model), {"best": 0}
    job.track(progress=progress)
    return printed_by(
        lambda: loop(job, model, optimizer, after_commit=lambda: progress.update(best=job.rank))
    )


def test_plain_values_that_differ_between_workers_are_named_once(tmp_path):
    printed = "".join(on_ranks(2, track_what_differs, tmp_path))
    assert printed.count('the tracked "progress" differs between ranks 0 and 1') == 1


FROZEN_LATER = """
import os, signal, torch, convoy
job = convoy.init(device="cpu")
model, is_joiner = torch.nn.Linear(1, 1), os.path.exists("killed")
model.weight.requires_grad_(False)
optimizer = torch.optim.SGD([model.bias])
job.track(model=model, optimizer=optimizer)
for step in job.steps(torch.ones(2, 1), batch=2, shards=2, epochs=-1):
    if step.index > 4 and job.world_size == 2:
        break
    if (step.index, job.rank, is_joiner) == (3, 1, False):
        os.mkdir("killed")
        os.kill(os.getpid(), signal.SIGKILL)
    for x in step:
        step.backward(model(x).mean())
    if step.commit(optimizer) and step.index == 1:
        model.bias.requires_grad_(False)
        optimizer.add_param_group({"params": [model.weight.requires_grad_()]})
print(is_joiner, [p.requires_grad for p in model.parameters()], len(optimizer.param_groups))
"""


@pytest.mark.slow
def test_a_joiner_has_the_frozen_parameters_and_the_groups_of_the_others(run, tmp_path):
    (tmp_path / "train.py").write_text(FROZEN_LATER)
    launcher = run("--nproc-per-node=2", "train.py")
    assert "True [True, False] 2" in launcher.out
    assert "drifted" not in launcher.err


def train_an_adapter_for_each_shard(sizes):
    job = join()
    adapters = nn.ParameterList(map(torch.zeros, sizes)).requires_grad_(False)
    optimizer = tracked(job, adapters)
    for step in job.steps(range(2), batch=2, shards=2):
        for task in step:
            step.backward(adapters[int(task)].requires_grad_().sum())
            adapters.requires_grad_(False)
        step.commit(optimizer)


@pytest.mark.parametrize("sizes", [(1, 1), (1, 99)])
def test_workers_that_train_different_parameters_are_refused(sizes):
    with pytest.raises(convoy.WorkerError, match="the workers train different parameters"):
        on_ranks(2, train_an_adapter_for_each_shard, sizes)


TWO_PHASES = """
import torch, convoy
for phase in range(2):
    job = convoy.init(device="cpu", checkpoint_dir="saves")
    job.track(model=(model := torch.nn.Linear(1, 1)))
    for step in job.steps(torch.ones(2, 1), batch=2, shards=2):
        for x in step:
            step.backward(model(x).mean())
        print("phase", phase, step.commit())
    torch.distributed.destroy_process_group()
"""


def test_a_loop_after_a_new_init_is_the_scripts_next_loop(run, tmp_path):
    (tmp_path / "train.py").write_text(TWO_PHASES)
    assert run("--nproc-per-node=2", "train.py").out.count("phase 1 True") == 2
