"""A load fills the tensors that the script made, and never writes into one that training replaced.

Each case returns its state, a function that updates it, and what else the script holds.
"""

import warnings

import numpy as np
import pytest
import torch
from exact import describe
from ranks import join, on_ranks, printed_by
from torch import nn
from torch.utils._pytree import tree_map_only

import convoy


class Labelled(torch.Tensor):
    pass


class Wrapper(torch.Tensor):
    def __new__(cls, inner):
        return torch.Tensor._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype)

    def __init__(self, inner):
        self.inner = inner

    def __tensor_flatten__(self):
        return ["inner"], None

    @staticmethod
    def __tensor_unflatten__(parts, context, shape, strides):
        return Wrapper(parts["inner"])

    @classmethod
    def __torch_dispatch__(cls, function, classes, arguments=(), options=None):
        bare = tree_map_only(Wrapper, lambda wrapper: wrapper.inner, arguments)
        result = function(*bare, **(options or {}))
        return arguments[0] if function._schema.is_mutable else Wrapper(result)


KINDS = {
    "dense": lambda: torch.eye(2),
    "coo": lambda: torch.eye(2).to_sparse(),
    "csr": lambda: torch.eye(2).to_sparse_csr(),
    "subclass": lambda: torch.eye(2).as_subclass(Labelled),
    "wrapper": lambda: Wrapper(torch.eye(2)),
}


def holding(**buffers):
    module = nn.Module()
    for name, buffer in buffers.items():
        module.register_buffer(name, buffer)
    return module


def one_buffer_in_two_layers(make):
    shared = make()
    layers = nn.Sequential(holding(graph=shared), holding(graph=shared))
    return {"layers": layers}, lambda _: shared.mul_(2), shared


def sums_that_begin_as_one_constant(make):
    constant = make()
    first, second, plain = holding(sum=constant), holding(sum=constant), {"sum": constant}

    def update(_):
        first.sum, second.sum = first.sum + constant, second.sum * 3
        plain["sum"] = plain["sum"] * 5

    return {"first": first, "second": second, "plain": plain}, update, constant


def ties_that_training_makes(make):
    module, plain = holding(a=make(), b=make()), {"a": make(), "b": make()}

    def update(index):
        if index == 0:
            module.b, plain["a"] = module.a, plain["b"]
        module.a.mul_(2)
        plain["b"].mul_(3)

    return {"module": module, "plain": plain}, update, None


def average_that_begins_as_a_row_of_a_weight():
    model = nn.Linear(2, 2)
    model.register_buffer("average", model.weight.detach()[1])

    def update(_):
        model.average = (model.average + model.weight.detach()[1]) / 2
        model.weight.data.add_(1)

    return {"model": model}, update, None


class SavesItsSumTurned(nn.Module):
    def state_dict(self):
        return {"sum": self.sum.t().clone()}

    def load_state_dict(self, state):
        self.sum.copy_(state["sum"].t())


def replaced_buffer_that_its_module_converts():
    module, constant = SavesItsSumTurned(), torch.arange(6.0).view(2, 3)
    module.register_buffer("sum", constant)
    return {"module": module}, lambda _: setattr(module, "sum", module.sum + constant), constant


def buffer_that_switches_between_two_others():
    a, b = torch.ones(2), torch.zeros(2)
    module = holding(active=a, a=a, b=b)

    def update(index):
        module.active = b if index else a
        module.active.add_(index + 1)

    return {"module": module}, update, [a, b]


def buffers_that_are_set_through_data():
    constant = torch.ones(2)
    module = holding(mean=constant.detach(), queue=torch.ones(1))
    held = list(module.buffers())

    def update(_):
        held[0].data = 0.5 * held[0] + constant
        held[1].data = torch.cat([held[1], held[0]])

    return {"module": module}, update, [*held, constant]


def buffers_that_take_other_tracked_tensors():
    model = nn.Conv2d(2, 1, (1, 2)).to(memory_format=torch.channels_last)
    module, plain = holding(weight=torch.zeros(1, 2, 1, 2), scale=torch.zeros(2)), [torch.ones(2)]

    def update(index):
        if index == 0:
            module.weight, module.scale = model.weight.detach(), plain[0]
        model.weight.data.mul_(2)
        plain[0].mul_(3)

    return {"model": model, "module": module, "plain": plain}, update, None


def buffers_with_a_stride_of_zero():
    row, base = torch.from_numpy(np.ones(2, "f")[None]), torch.ones(2)
    module = holding(row=row, expanded=base.expand(3, 2))
    return {"module": module}, lambda _: (row.mul_(2), base.mul_(3)), [row, base]


def parts_of_tensors_that_the_script_holds():
    inner, offsets, sparse = torch.ones(2), torch.tensor([0, 1, 3]), KINDS["coo"]()
    values = sparse.values()

    def rows():
        return torch.nested.nested_tensor_from_jagged(torch.ones(3, 1), offsets)

    plain = [Wrapper(inner), sparse, jagged := rows()]
    return {"plain": plain}, lambda _: (inner.mul_(2), values.mul_(3), jagged.add_(rows())), None


def sparse_sums_that_begin_empty():
    sums = [torch.zeros(2, 2).to_sparse() for _ in range(2)]
    first, second = sums

    def update(index):
        if index > 1:
            first.add_(KINDS["coo"]())
            second.sparse_resize_((index + 1, 2), 2, 0)

    return {"sums": sums}, update, [first, second]


def subclass_that_training_unfreezes():
    weight = KINDS["subclass"]()
    optimizer = torch.optim.SGD([weight], 0.1)

    def update(_):
        weight.requires_grad_().square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    return {"weights": [weight], "optimizer": optimizer}, update, weight


OF_ANY_KIND = one_buffer_in_two_layers, sums_that_begin_as_one_constant, ties_that_training_makes
CASES = [
    *((case, make) for case in OF_ANY_KIND for make in KINDS.values()),
    (average_that_begins_as_a_row_of_a_weight,),
    (replaced_buffer_that_its_module_converts,),
    (buffer_that_switches_between_two_others,),
    (buffers_that_are_set_through_data,),
    (buffers_that_take_other_tracked_tensors,),
    (buffers_with_a_stride_of_zero,),
    (parts_of_tensors_that_the_script_holds,),
    (sparse_sums_that_begin_empty,),
    (subclass_that_training_unfreezes,),
]


def start(folder):
    warnings.simplefilter("ignore")  # Torch calls some layouts experimental.
    torch.manual_seed(0)
    return join(checkpoint_dir=folder)


def steps_of(job, count, in_shard=lambda: None):
    model = nn.Linear(1, 1)
    job.track(trained=model)
    for step in job.steps(torch.ones(16, 1), batch=2, shards=2, max_steps=count):
        for x in step:
            in_shard()
            step.backward(model(x).mean())
        step.commit()
        yield step


def train_all(folder, loop, count):
    job = start(folder)
    built = [case(*arguments) for case, *arguments in CASES]
    job.track(cases=[state for state, _, _ in built])

    def train():
        for index in job.epochs(count) if loop == "epochs" else steps_of(job, count):
            for _, update, _ in built:
                update(index if loop == "epochs" else index.index)

    assert "warning" not in printed_by(train)
    return [
        (case.__name__, describe([state, held]))
        for (case, *_), (state, _, held) in zip(CASES, built, strict=True)
    ]


@pytest.mark.parametrize("loop", ["epochs", "steps"])
def test_a_resume_ends_as_an_unbroken_run(tmp_path, loop):
    (unbroken,) = on_ranks(1, train_all, None, loop, 4)
    on_ranks(1, train_all, tmp_path, loop, 2)
    for resumed in on_ranks(2, train_all, tmp_path, loop, 4):
        assert resumed == unbroken


def roll_back_after_ties(folder):
    job, constant = start(folder), torch.full((2,), 7.0)
    model, plain = nn.Linear(1, 2), {"now": torch.ones(2), "best": torch.zeros(2)}
    model.register_buffer("copy", torch.zeros(2))
    nn.init.ones_(model.bias)
    job.track(model=model, plain=plain)
    for step in steps_of(job, 4):
        if step.index == 0:
            job.save("calm")
        if step.index == 1:
            model.copy = model.bias.detach()
            plain.update(now=constant, best=constant)
        if step.index == 2:
            step.roll_back("calm")
    return [t.tolist()[0] for t in (model.bias, model.copy, *plain.values(), constant)]


def test_a_roll_back_undoes_later_ties_and_leaves_the_other_tensor_alone(tmp_path):
    assert on_ranks(1, roll_back_after_ties, tmp_path) == [[1, 0, 1, 0, 7]]


def train_in_two_loops(folder, epochs):
    job, module, plain = start(folder), holding(scale=torch.ones(1)), {"scale": torch.ones(1)}
    job.track(module=module, plain=plain)
    list(job.epochs(1))
    held = module.scale, plain["scale"] = torch.ones(1), torch.ones(1)
    for _ in job.epochs(epochs):
        for tensor in held:
            tensor.mul_(2)
    return module.scale.item(), plain["scale"].item()


def test_a_tensor_that_the_script_sets_between_two_loops_is_filled_in_place(tmp_path):
    on_ranks(1, train_in_two_loops, tmp_path, 2)
    assert on_ranks(1, train_in_two_loops, tmp_path, 4) == [(16, 16)]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", KINDS)
def test_a_checkpointer_loads_no_two_values_into_one_tensor(tmp_path, kind):
    def state_with(first, second):
        return {"plain": [first, second], "a": holding(x=first), "b": holding(x=second)}

    saved = state_with(KINDS[kind]() * 2, KINDS[kind]() * 3)
    with convoy.Checkpointer(tmp_path) as checkpointer:
        checkpointer.save(1, saved)
    loaded = state_with(*[KINDS[kind]()] * 2)
    convoy.Checkpointer(tmp_path).load(loaded)
    assert describe(loaded) == describe(saved)


def keep_buffers_that_cannot_be_copied():
    job, model = start(None), nn.Linear(2, 2)
    model.register_buffer("bias_again", model.bias.detach())
    nested = torch.nested.nested_tensor([torch.ones(1), torch.ones(2)])
    module = holding(nested=nested, wrapper=KINDS["wrapper"]())
    job.track(model=model, module=module)
    assert printed_by(lambda: list(steps_of(job, 2))) == ""
    with pytest.raises(ValueError, match="a wrapper of other tensors"):
        list(steps_of(job, 4, lambda: module.wrapper.mul_(2)))


def test_steps_take_nested_and_wrapped_buffers_that_no_shard_changes():
    on_ranks(1, keep_buffers_that_cannot_be_copied)


def change_shared_buffers_in_shards(under_steps):
    constant = torch.full((2,), 7.0)
    flat, count, mean = torch.zeros(3), torch.zeros(1), torch.zeros(1)
    module = holding(flat=flat, part=flat[:2], count=count, mean=mean)
    module.child = holding(count=count, mean=mean, state=torch.zeros(2))
    module.turns = holding(now=torch.ones(2), before=torch.zeros(2))

    def in_shard():
        flat.add_(1)
        count.add_(1)
        mean.data = mean + 2
        module.child.state = constant
        module.turns.before, module.turns.now = module.turns.now, module.turns.now * 3

    if under_steps:
        job = start(None)
        job.track(module=module)
        assert "drifted" not in printed_by(lambda: list(steps_of(job, 3, in_shard)))
    else:
        for _ in range(3):
            in_shard()
    return [tensor.tolist() for tensor in (*module.state_dict().values(), mean, constant)]


@pytest.mark.parametrize("workers", [1, 3])
def test_a_shard_changes_buffers_that_share_memory_as_plain_torch_does(workers):
    expected = change_shared_buffers_in_shards(False)
    assert on_ranks(workers, change_shared_buffers_in_shards, True) == [expected] * workers


def tie_in_a_shard(to):
    job, model = start(None), nn.Linear(2, 2)
    model.register_buffer("mean", torch.zeros(2))
    model.register_buffer("anchor", torch.ones(2))
    job.track(model=model)
    with pytest.raises(ValueError, match=r"share the memory of .* Assign a clone"):
        list(steps_of(job, 1, lambda: setattr(model, "anchor", getattr(model, to).detach())))


@pytest.mark.parametrize("to", ["mean", "bias"])
def test_a_tie_that_a_shard_makes_is_refused(to):
    on_ranks(1, tie_in_a_shard, to)


def warnings_of_a_shard(what):
    job, model, plain = start(None), nn.Linear(1, 1), {"count": 0, "sum": torch.zeros(1)}
    job.track(model=model, plain=plain)
    changes = {
        "the value 'plain.count'": lambda: plain.update(count=plain["count"] + 1),
        "the tensor 'plain.sum'": lambda: plain["sum"].add_(1),
        "the parameter 'model.bias'": lambda: model.bias.detach().add_(1),
    }
    return printed_by(lambda: list(steps_of(job, 1, changes[what])))


@pytest.mark.parametrize(
    "what", ["the value 'plain.count'", "the tensor 'plain.sum'", "the parameter 'model.bias'"]
)
def test_tracked_state_that_a_shard_changes_is_named(what):
    assert f"{what} changes in the loop" in on_ranks(1, warnings_of_a_shard, what)[0]


class ReplacesItsBuffers(nn.Linear):
    def __init__(self):
        super().__init__(96, 96)
        self.register_buffer("basis", torch.randn(96, 96) / 10)
        self.register_buffer("sum", torch.zeros(96))
        self.register_buffer("count", self.sum)
        self.register_buffer("average", self.bias.detach())
        self.register_buffer("memory", torch.zeros(96))

    def forward(self, x):
        y = super().forward(x) @ self.basis * self.basis.sum(0)
        self.basis = torch.linalg.qr(self.basis + 0.01 * x.T @ x)[0]  # It is column-major.
        self.count.add_(1)
        self.sum = self.sum + x.mean(0)
        self.average = (self.average + x[0]) / 2
        self.memory.add_(y.mean(0))
        self.memory = self.memory.detach() / 2
        return (y + self.sum + self.average + self.memory).square().mean()


def train_with_replaced_buffers(folder, count):
    job, model = start(folder), ReplacesItsBuffers()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    job.track(model=model, optimizer=optimizer)

    def train():
        for step in job.steps(torch.randn(64, 96), batch=16, shards=2, max_steps=count):
            for x in step:
                step.backward(model(x))
            step.commit(optimizer)

    assert "warning" not in printed_by(train)
    assert model.count.tolist() == [count] * 96
    assert not torch.equal(model.average, model.bias)
    return describe(model.state_dict())


def test_buffers_that_shards_replace_or_untie_give_the_same_bits_on_any_number_of_workers(tmp_path):
    (alone,) = on_ranks(1, train_with_replaced_buffers, None, 4)
    assert on_ranks(3, train_with_replaced_buffers, None, 4) == [alone] * 3
    on_ranks(1, train_with_replaced_buffers, tmp_path, 2)
    assert on_ranks(2, train_with_replaced_buffers, tmp_path, 4) == [alone] * 2


def replace_in_two_steps(first):
    job, model = start(None), nn.Module()
    model.register_buffer("table", first())
    job.track(model=model)
    wants_gradient = model.table.requires_grad

    def replace():
        assert model.table.requires_grad == wants_gradient
        model.table = torch.arange(9.0).view(3, 3).requires_grad_(wants_gradient)

    list(steps_of(job, 2, replace))
    return model.table.flatten().tolist()


def with_overlapping_rows():
    return torch.zeros(5).unfold(0, 3, 1)


def with_a_gradient():
    return torch.zeros(3, 3, requires_grad=True)


@pytest.mark.parametrize("first", [with_overlapping_rows, with_a_gradient])
def test_a_replaced_buffer_has_the_values_that_the_shard_gave_it(first):
    assert on_ranks(1, replace_in_two_steps, first) == [list(range(9))]


def change_a_late_buffer(how):
    job, model = start(None), nn.Sequential(nn.Module())
    job.track(model=model)
    part = model[0]
    if how != "registered in a shard":
        part.register_buffer("mean", None)

    def fill():
        if getattr(part, "mean", None) is None:
            part.register_buffer("mean", torch.zeros(2))

    def in_shard():
        if how != "filled between steps":
            fill()
        if part.mean is not None:
            part.mean.add_(1)

    with pytest.raises(ValueError, match=r"changed the buffer '0\.mean'.* before the loop"):
        [fill() for _ in steps_of(job, 2, in_shard)]


@pytest.mark.parametrize(
    "how", ["filled between steps", "filled in a shard", "registered in a shard"]
)
def test_a_shard_may_not_change_a_buffer_that_appeared_in_the_loop(how):
    on_ranks(1, change_a_late_buffer, how)


def cache_in_a_shard():
    job, model = start(None), nn.Module()
    model.register_buffer("mask", None)
    job.track(model=model)
    done = []
    steps = steps_of(job, 3, lambda: setattr(model, "mask", torch.ones(3, 3).tril()))
    return printed_by(lambda: done.extend(step.index for step in steps)), done


def test_a_constant_buffer_that_a_shard_makes_gets_only_a_warning():
    for printed, done in on_ranks(2, cache_in_a_shard):
        assert "the buffer 'mask' is made in the loop" in printed
        assert done == [0, 1, 2]


def remove_in_a_shard():
    job, model = start(None), nn.BatchNorm1d(2)
    job.track(model=model)
    with pytest.raises(ValueError, match="the buffer 'running_var' was removed or set to None"):
        list(steps_of(job, 1, lambda: setattr(model, "running_var", None)))


def test_a_buffer_that_the_loop_removes_is_named():
    on_ranks(1, remove_in_a_shard)
