"""The switches that act inside a model. Each stands in for the ``forward`` of some modules."""

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

from . import _native
from ._compat import BatchNorm, never_compiled, own_buffers, own_children
from ._data_parallel import DataParallel
from ._wrappers import unwrap


def _root_of(model: nn.Module) -> nn.Module:
    model = unwrap(model)
    return unwrap(model.module) if isinstance(model, DataParallel) else model


def submodules_of(model: nn.Module) -> list[tuple[str, bool]]:
    """Returns each submodule's name, and whether it can be called."""
    return [
        (name, type(module).forward is not nn.Module.forward or "forward" in vars(module))
        for name, module in _root_of(model).named_modules(remove_duplicate=False)
        if name
    ]


class ForwardOverride:
    """Replaces a module's ``forward`` until ``remove``. Copies and pickles get the original."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.earlier: Callable[..., Any] | None = vars(module).get("forward")
        if type(self.earlier) is type(self):
            self.earlier = self.earlier.earlier
        vars(module)["forward"] = self
        self.__wrapped__ = self.plain  # For those who read the signature.

    @property
    def plain(self) -> Callable[..., Any]:
        return self.earlier or functools.partial(type(self.module).forward, self.module)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError

    def remove(self) -> None:
        if vars(self.module).get("forward") is not self:
            return
        del vars(self.module)["forward"]
        if self.earlier is not None:
            vars(self.module)["forward"] = self.earlier

    def __reduce__(self) -> tuple[Any, ...]:
        if self.earlier is not None:
            return functools.partial, (self.earlier,)
        return functools.partial, (type(self.module).forward, self.module)


def _recompute(
    function: Callable[..., Any], modules: Sequence[nn.Module], args: Any, kwargs: Any
) -> Any:
    parts = [part for module in modules for part in module.modules()]
    for value in (*args, *kwargs.values()):
        if any(kind.__name__ == "Cache" for kind in type(value).__mro__):
            raise ValueError("recompute would fill the model's cache twice. Set use_cache=False")
    if any(getattr(part, "inplace", False) for part in parts):
        function = functools.partial(_on_a_copy, function)
    if torch.compiler.is_compiling() and not any(own_buffers(part) for part in parts):
        return checkpoint(functools.partial(function, **kwargs), *args, use_reentrant=False)
    return _recompute_eagerly(function, parts, args, kwargs)


def _on_a_copy(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """The first input is needed again, and a layer may overwrite it."""
    first = [value.clone() if torch.is_tensor(value) else value for value in args[:1]]
    return function(*first, *args[1:], **kwargs)


_Places = list[tuple[dict[str, Any], str, Any]]


def _tensor_places(parts: Sequence[nn.Module]) -> _Places:
    """The buffers and attributes that a ``forward`` or a hook could assign anew."""
    tables = (table for part in parts for table in (own_buffers(part), vars(part)))
    return [(t, name, v) for t in tables for name, v in t.items() if isinstance(v, torch.Tensor)]


def _put(places: _Places) -> None:
    for table, name, value in places:
        table[name] = value


@never_compiled
def _recompute_eagerly(
    function: Callable[..., Any], parts: Sequence[nn.Module], args: Any, kwargs: Any
) -> Any:
    buffers = {id(b): b for part in parts for b in own_buffers(part).values() if b is not None}
    replay, before = _native.BufferReplay(list(buffers.values())), _tensor_places(parts)
    count, has_run = len(args), False

    def run(*inputs: Any) -> Any:
        nonlocal has_run
        if not has_run:
            has_run = True
            return function(*inputs[:count], **kwargs)
        now = _tensor_places(parts)
        _put(before)
        replay.begin_run()
        try:
            return function(*inputs[:count], **kwargs)
        finally:
            replay.end_run()
            _put(now)

    # Torch keeps the random state only of the devices that it finds among the arguments.
    by_keyword = [value for value in kwargs.values() if torch.is_tensor(value)]
    result = checkpoint(run, *args, *by_keyword, use_reentrant=False)
    replay.after_first_run()
    return result


class _Checkpoint(ForwardOverride):
    is_in_stretch = False

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.is_in_stretch or not torch.is_grad_enabled():
            return self.plain(*args, **kwargs)
        return _recompute(self.plain, [self.module], args, kwargs)


class _Stretches(ForwardOverride):
    """A Sequential's ``forward`` that recomputes the members up to each checkpoint together."""

    def __call__(self, input: Any) -> Any:
        if not torch.is_grad_enabled():
            return self.plain(input)
        layers: list[nn.Module] = []
        for layer in own_children(self.module).values():
            assert layer is not None
            layers.append(layer)
            if isinstance(own := vars(layer).get("forward"), _Checkpoint):
                run = functools.partial(_run_stretch, layers, own)
                input = layer(input) if len(layers) == 1 else _recompute(run, layers, (input,), {})
                layers = []
        for layer in layers:
            input = layer(input)
        return input


def _run_stretch(layers: list[nn.Module], last: _Checkpoint, value: Any) -> Any:
    last.is_in_stretch = True
    try:
        for layer in layers:
            value = layer(value)
        return value
    finally:
        last.is_in_stretch = False


def recompute(model: nn.Module, checkpoints: Sequence[str]) -> list[ForwardOverride]:
    root = _root_of(model)
    parents = {root.get_submodule(name.rpartition(".")[0]) for name in checkpoints}
    chosen = {root.get_submodule(name) for name in checkpoints}
    chains = [parent for parent in parents if type(parent).forward is nn.Sequential.forward]
    return [*map(_Stretches, chains), *map(_Checkpoint, chosen)]


class _BatchNormOverRanks(TorchFunctionMode):
    def __init__(self, group: dist.ProcessGroup) -> None:
        super().__init__()
        self._group = group

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (self._batch_norm if func is F.batch_norm else func)(*args, **(kwargs or {}))

    def _batch_norm(
        self,
        input: torch.Tensor,
        running_mean: torch.Tensor | None,
        running_var: torch.Tensor | None,
        weight: torch.Tensor | None = None,
        bias: torch.Tensor | None = None,
        training: bool = False,
        momentum: float = 0.1,
        eps: float = 1e-5,
    ) -> torch.Tensor:
        tensors = (input, running_mean, running_var, weight, bias)
        if not training:
            return F.batch_norm(*tensors, False, momentum, eps)
        return _native.sync_batch_norm(self._group, *tensors, momentum, eps)


class _SharedStatistics(ForwardOverride):
    """The module's own ``forward`` still runs, so a subclass keeps what it adds."""

    def __init__(self, module: nn.Module, group: dist.ProcessGroup) -> None:
        super().__init__(module)
        self._group = group

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return (self._together if self.module.training else self.plain)(*args, **kwargs)

    @never_compiled
    def _together(self, *args: Any, **kwargs: Any) -> Any:
        with _BatchNormOverRanks(self._group):
            return self.plain(*args, **kwargs)


def sync_batch_norm(model: nn.Module, group: dist.ProcessGroup) -> list[ForwardOverride]:
    norms = [m for m in model.modules() if isinstance(m, BatchNorm)]
    if not norms and group.rank() == 0:
        text = "convoy: warning: sync_batch_norm is on, but the model has no batch norm"
        print(text, file=sys.stderr)
    wanted = [m for m in norms if group.size() > 1 and not isinstance(m, nn.SyncBatchNorm)]
    return [_SharedStatistics(module, group) for module in wanted]


def remove_all(overrides: list[ForwardOverride]) -> None:
    for saved in reversed(overrides):
        saved.remove()
