"""DataParallel with unusual models, and with mistakes."""

import os
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from ranks import error_of, join, on_ranks
from torch import nn
from torch.utils.checkpoint import checkpoint

import convoy


class Zoo(nn.Module):
    """Tied, frozen, sparse, mixed-type, channels-last and large parameters."""

    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(9, 4, sparse=True)
        self.tied_table = nn.Embedding(4, 4, sparse=True)
        self.tied_linear = nn.Linear(4, 4)
        self.tied_linear.weight = self.tied_table.weight
        self.frozen = nn.Linear(4, 4).requires_grad_(False)
        self.wide = nn.Linear(4, 4).double()
        self.narrow = nn.Parameter(torch.ones(4, dtype=torch.bfloat16))
        self.phase = nn.Parameter(torch.ones(4, dtype=torch.complex64))
        self.conv = nn.Conv2d(4, 2, 2).to(memory_format=torch.channels_last)
        self.large = nn.Sequential(nn.Linear(4, 600), *(nn.Linear(600, 600) for _ in range(3)))
        self.register_buffer("count", torch.randint(1000, (2,)))

    def forward(self, ids):
        x = self.tied_linear(self.frozen(self.words(ids) + self.tied_table(ids % 4)))
        x = self.wide(x.double()).float() * self.narrow * (self.phase * (1 + 2j)).real
        image = x.reshape(-1, 4, 1, 1).expand(-1, 4, 2, 2)
        return self.conv(image).mean() + self.large(x).square().mean()


def batch_of(rank, step, rows=3):
    return torch.randint(9, (rows,), generator=torch.Generator().manual_seed(10 * step + rank))


def mean_gradients(model, size, step, rows):
    model.zero_grad()
    for rank in range(size):
        (model(batch_of(rank, step, rows)) / size).backward()
    return [p.grad for p in model.parameters()]


def train_zoo(backend, rows):
    job = join()
    torch.manual_seed(0)
    reference = Zoo()
    torch.manual_seed(job.rank)
    model = convoy.DataParallel(Zoo(), process_group=dist.new_group(backend=backend))
    torch.testing.assert_close(model.state_dict(), reference.state_dict(), rtol=0, atol=0)
    for step in range(4):
        model.zero_grad(set_to_none=step != 2)
        model(batch_of(job.rank, step, rows)).backward()
        gradients = [p.grad for p in model.parameters()]
        expected = mean_gradients(reference, job.world_size, step, rows)
        for ours, theirs in zip(gradients, expected, strict=True):
            assert (ours is None) == (theirs is None)
            if ours is not None:
                loose = {"rtol": 0.05, "atol": 1e-3} if ours.dtype == torch.bfloat16 else {}
                loose = loose or {"rtol": 1e-4, "atol": 1e-5}
                torch.testing.assert_close(ours.to_dense(), theirs.to_dense(), **loose)
    assert model.words.weight.grad.is_sparse
    assert model.conv.weight.grad.stride() == model.conv.weight.stride()
    return [g.to_dense().clone() for g in gradients if g is not None]


# With 600 rows, activations have the size of the large weights, and borrow their shared memory.
@pytest.mark.parametrize(("backend", "rows"), [("convoy", 3), ("convoy", 600), ("gloo", 3)])
def test_unusual_parameters_get_the_mean_gradient_with_the_same_bits_everywhere(backend, rows):
    first, *others = on_ranks(3, train_zoo, backend, rows)
    for other in others:
        torch.testing.assert_close(other, first, rtol=0, atol=0)


def is_in_shared_memory(tensor):
    for line in Path("/proc/self/maps").read_text().splitlines():
        start, end = (int(address, 16) for address in line.split()[0].split("-"))
        if start <= tensor.data_ptr() < end:
            return "memfd:convoy" in line
    return False


def hold_gradients():
    rank = join().rank
    model = convoy.DataParallel(nn.Linear(1000, 1000))
    born_shared = []
    model.weight.register_hook(lambda gradient: born_shared.append(is_in_shared_memory(gradient)))
    kept = []
    for step in range(3):
        model.zero_grad()
        model(torch.full((1, 1000), float(step + rank))).sum().backward()
        assert is_in_shared_memory(model.weight.grad)
        assert is_in_shared_memory(model.bias.grad)
        assert (model.weight.grad == step + 0.5).all()
        if rank == 1 and step == 1:
            kept.append(model.weight.grad)
    model.bias.grad.data = torch.full((1000,), 10.0 * rank)
    model(torch.zeros(1, 1000)).sum().backward()
    return born_shared[:3], model.bias.grad[0].item()


def test_gradients_live_in_shared_memory_whatever_the_program_does_with_them():
    assert on_ranks(2, hold_gradients) == [([True, True, True], 6), ([True, True, False], 6)]


def hold_gradients_without_the_allocator():
    os.environ["CONVOY_BUCKET_ALLOCATOR"] = "0"
    return hold_gradients()


def test_without_the_bucket_allocator_gradients_are_copied_and_come_out_the_same():
    assert on_ranks(2, hold_gradients_without_the_allocator) == [([False] * 3, 6)] * 2


def overlap():
    job = join()
    model = convoy.DataParallel(
        nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 1)),
        last_comm_buffer_size=1e-5,
        comm_buffer_size=1e-5,
    )
    backend = job.process_group._get_backend(torch.device("cpu"))
    before = backend._get_sequence_number_for_group()
    started = []
    model.module[0].weight.register_hook(
        lambda _: started.append(backend._get_sequence_number_for_group())
    )
    model(torch.ones(2)).backward()
    return started[0] - before


def test_the_last_layer_is_being_reduced_before_the_first_has_its_gradient():
    assert min(on_ranks(2, overlap)) >= 1


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.parts = nn.ParameterDict({name: nn.Parameter(torch.ones(())) for name in "abc"})

    def forward(self, names):
        return sum(self.parts[name] for name in names)

    def gradients(self):
        return [None if p.grad is None else p.grad.item() for p in self.parameters()]


def use_some(find_unused):
    rank = join().rank
    model = convoy.DataParallel(Branches(), find_unused_parameters=find_unused)
    error = error_of(lambda: model("ab" if rank == 0 else "a").backward())
    first = model.gradients()
    model.zero_grad()
    with model.no_sync():
        model("bc").backward()
    model("a").backward()
    return error, first, model.gradients()


def test_a_parameter_that_no_rank_used_keeps_no_gradient():
    assert on_ranks(2, use_some, True) == [(None, [1, 0.5, None], [1, 1, 1])] * 2


def test_without_the_flag_every_rank_hears_which_parameter_had_no_gradient():
    for error, _, later in on_ranks(2, use_some, False):
        assert "no gradient reached parameter 'parts.b' on rank 1, 'parts.c' on any rank" in str(
            error
        )
        assert later == [1, 1, 1]


def change_the_model():
    rank = join().rank
    inner = Branches()
    inner.parts["c"].requires_grad_(False)
    model = convoy.DataParallel(inner)
    seen = []
    for change, used in [
        (lambda: None, "ab"),
        (lambda: inner.parts["c"].requires_grad_(True), "abc"),
        (lambda: inner.parts["a"].requires_grad_(False), "bc"),
        (model.double, "bc"),
    ]:
        model.zero_grad()
        change()
        (model(used) * rank).backward()
        seen.append(model.gradients())
    inner.parts["b"] = nn.Parameter(torch.ones(()))
    return seen, error_of(lambda: model("b"))


def test_freezing_and_converting_are_followed_and_replacing_is_refused():
    for seen, error in on_ranks(2, change_the_model):
        assert seen == [[0.5, 0.5, None], [0.5] * 3, [None, 0.5, 0.5], [None, 0.5, 0.5]]
        assert "parameter 'parts.b' was added or replaced" in str(error)


def recompute(reentrant):
    rank = join().rank
    layers = nn.Sequential(*(nn.Linear(1, 1, bias=False) for _ in range(3)))
    model = convoy.DataParallel(layers.apply(lambda m: [nn.init.ones_(p) for p in m.parameters()]))
    x = layers[0](torch.tensor([float(rank)]))
    for layer in layers[1:]:
        x = checkpoint(layer, x, use_reentrant=reentrant)
    x.backward()
    return [p.grad.item() for p in model.parameters()]


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointed_layers_are_reduced_in_one_pass(reentrant):
    assert on_ranks(2, recompute, reentrant) == [[0.5] * 3] * 2


def wrap_different_models():
    rank = join().rank
    return [
        error_of(
            lambda: convoy.DataParallel(nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 3 + rank)))
        ),
        error_of(lambda: convoy.DataParallel(nn.Linear(2, 2, bias=rank == 1))),
        error_of(lambda: convoy.DataParallel(nn.Linear(2, 2), find_unused_parameters=rank == 1)),
    ]


def test_models_that_differ_are_refused_on_every_rank():
    for shape, missing, setting in on_ranks(2, wrap_different_models):
        assert isinstance(shape, ValueError)
        assert (
            "'1.weight' (float [3, 2] on cpu) where rank 1 has parameter '1.weight' (float [4, 2]"
            in str(shape)
        )
        assert "nothing more where rank 1 has parameter 'bias'" in str(missing)
        assert "find_unused_parameters on" in str(setting)


def run_out_early(backend, afterwards):
    job = join()
    group = dist.new_group(backend=backend)
    model = convoy.DataParallel(nn.Linear(1, 1), process_group=group)
    model(torch.ones(1)).backward()
    if backend == "gloo":
        group.set_timeout(timedelta(seconds=3))
    if job.rank != 1:
        error = error_of(lambda: model(torch.ones(1)).backward())
    elif afterwards == "exit":
        return None
    else:
        error = error_of(lambda: dist.all_reduce(torch.ones(32), group=group))
    if afterwards != "exit":
        job.barrier()
    return error


@pytest.mark.parametrize("afterwards", ["exit", "all_reduce"])
@pytest.mark.parametrize("backend", ["convoy", "gloo"])
def test_a_rank_that_runs_out_of_batches_is_named(backend, afterwards):
    message = str(on_ranks(2, run_out_early, backend, afterwards)[0])
    assert "gradients of step 1" in message
    assert "rank 1" in message
    assert "ran out of batches" in message


def fail_in_backward():
    join()
    model = convoy.DataParallel(nn.Linear(1, 1))
    x = torch.ones(1, requires_grad=True) * 2
    x.register_hook(lambda _: 1 / 0)
    error_of(model(x).backward)
    return error_of(lambda: model(x))


def test_a_backward_pass_that_broke_off_is_not_trained_over():
    assert all("ended early" in str(error) for error in on_ranks(2, fail_in_backward))


def look_at_the_wrapper():
    def make():
        return nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))

    model, other = convoy.DataParallel(make()), make()
    assert list(model.state_dict()) == list(other.state_dict())
    assert list(dict(model.named_parameters())) == list(dict(other.named_parameters()))
    nn.Sequential(model).load_state_dict(nn.Sequential(other).state_dict())
    assert model.module[0].weight.equal(other[0].weight)
    assert not model.eval().module[1].training
    return [
        error_of(lambda: convoy.DataParallel(model)),
        error_of(lambda: convoy.DataParallel(nn.ReLU())),
        error_of(lambda: convoy.DataParallel(make().requires_grad_(False))),
        error_of(lambda: convoy.DataParallel(make(), comm_buffer_size=0)),
    ]


def test_the_wrapper_adds_no_level_to_names_and_refuses_misuse():
    hints = ["already", "with parameters", "all are frozen", "above 0"]
    for error, hint in zip(on_ranks(1, look_at_the_wrapper)[0], hints, strict=True):
        assert hint in str(error)


def two_models_on_gloo():
    rank = join().rank
    group = dist.new_group(backend="gloo")
    first, second = (convoy.DataParallel(nn.Linear(n, 3), process_group=group) for n in (5, 3))
    for _ in range(20):
        second(first(torch.full((5,), float(rank)))).sum().backward()
    return first.weight.grad.tolist()


def test_two_models_in_one_backward_pass_keep_their_collectives_in_order():
    first, second = on_ranks(2, two_models_on_gloo)
    assert first == second


def change_behind_the_wrapper():
    rank = join().rank
    conv = convoy.DataParallel(nn.Conv2d(3, 2, 3)).to(memory_format=torch.channels_last)
    conv(torch.ones(1, 3, 3, 3)).sum().backward()
    assert conv.weight.grad.stride() == conv.weight.stride()
    conv.stride = (2, 2)
    assert conv.module.stride == (2, 2)

    table = convoy.DataParallel(nn.Embedding(3, 2, sparse=True))
    (table(torch.tensor([rank])) @ table.weight.T).sum().backward()
    assert not table.weight.grad.is_sparse

    large = convoy.DataParallel(nn.Linear(600, 600, bias=False))
    with large.no_sync():
        large(torch.ones(600)).sum().backward()
    gradient = large.weight.grad.clone() if rank == 1 else large.weight.grad
    dist.all_reduce(gradient)
    return gradient.unique().tolist()


def test_layouts_attributes_and_own_collectives_work_as_without_the_wrapper():
    assert on_ranks(2, change_behind_the_wrapper) == [[2], [2]]
