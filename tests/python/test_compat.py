"""Holds torch to what convoy._compat assumes of its internals."""

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from convoy import _compat


def test_a_modules_registries_have_empty_and_shared_entries():
    layer = nn.Linear(1, 1, bias=False)
    layer.register_buffer("cache", None, persistent=False)
    assert list(_compat.own_parameters(layer)) == ["weight", "bias"]
    assert _compat.own_buffers(layer) == {"cache": None}
    assert _compat.non_persistent_names(layer) == {"cache"}
    assert len(_compat.own_children(nn.Sequential(layer, layer))) == 2


def test_a_view_shares_its_bases_storage_and_version():
    base = torch.zeros(4)
    before = _compat.version_of(base)
    base[1:].add_(1)
    assert _compat.version_of(base) > before
    ids = [_compat.storage_id(t.untyped_storage()) for t in (base, base[:0], torch.zeros(0))]
    assert ids[0] == ids[1] != ids[2]


def test_a_sparse_tensor_keeps_its_repeated_indices():
    sparse = torch.sparse_coo_tensor([[2, 2]], [1.0, 5.0], (3,), check_invariants=True)
    assert _compat.raw_indices(sparse).tolist() == [[2, 2]]
    assert _compat.raw_values(sparse).tolist() == [1.0, 5.0]


@pytest.mark.parametrize("kind", [nn.BatchNorm1d, nn.BatchNorm3d, nn.SyncBatchNorm])
def test_every_batch_norm_has_one_base_class(kind):
    assert issubclass(kind, _compat.BatchNorm)


def test_a_loader_skips_a_batch_through_its_sampler():
    batches = iter(DataLoader(range(6), batch_size=2))
    next(_compat.sampler_of(batches))
    assert next(batches).tolist() == [2, 3]


def test_an_optimizers_hooks_can_be_taken_off_and_put_back():
    optimizer = torch.optim.SGD(nn.Linear(1, 1).parameters())
    calls = []
    optimizer.register_step_pre_hook(lambda *_: calls.append("before"))
    optimizer.register_step_post_hook(lambda *_: calls.append("after"))
    hooks = _compat.step_hooks(optimizer)
    _compat.set_step_hooks(optimizer, {}, {})
    optimizer.step()
    assert not calls
    _compat.set_step_hooks(optimizer, *hooks)
    optimizer.step()
    assert calls == ["before", "after"]


def test_the_compiler_leaves_a_never_compiled_function_alone():
    is_compiling = _compat.never_compiled(lambda: torch.compiler.is_compiling())
    both = torch.compile(
        lambda x: (x + 1, torch.compiler.is_compiling(), is_compiling()), backend="eager"
    )
    assert both(torch.ones(1))[1:] == (True, False)
