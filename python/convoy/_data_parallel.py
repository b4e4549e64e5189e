"""DataParallel over Python's modules."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import nn

from . import _native
from ._job import default_group


def describe_parameters(module: nn.Module) -> list[tuple[str, torch.Tensor, bool]]:
    """Each parameter with its name, and whether all its owners give it a sparse gradient."""
    dense = {
        id(parameter)
        for owner in module.modules()
        if not (isinstance(owner, nn.Embedding | nn.EmbeddingBag) and owner.sparse)
        for parameter in owner.parameters(recurse=False)
    }
    return [(name, p, id(p) not in dense) for name, p in module.named_parameters()]


class DataParallel(nn.Module):
    """Averages a module's gradients over the ranks during every backward pass that reaches them.

    All ranks construct it together, with the module on its device. They get rank 0's parameters
    and buffers. Gradients become views into buckets, which the next pass overwrites.

    The wrapper adds no level to names: ``state_dict`` and ``named_parameters`` have the wrapped
    model's keys, and its other attributes show through.

    Args:
        module: The model.
        comm_buffer_size: A bucket of gradients closes once it holds this many MiB.
        last_comm_buffer_size: The same for the bucket that is reduced last.
        find_unused_parameters: Lets a backward pass leave out parameters.
        process_group: Any c10d group; by default the job's.
    """

    module: nn.Module

    def __init__(
        self,
        module: nn.Module,
        *,
        comm_buffer_size: float = 25,
        last_comm_buffer_size: float = 1,
        find_unused_parameters: bool = False,
        process_group: dist.ProcessGroup | None = None,
    ) -> None:
        super().__init__()
        _check_wrappable(module)
        if process_group is not None and not isinstance(process_group, dist.ProcessGroup):
            raise ValueError(
                "this rank is no member of the process_group that it gave DataParallel"
            )
        self._reducer = _native.Reducer(
            describe_parameters(module),
            [(name, buffer, False) for name, buffer in module.named_buffers()],
            default_group() if process_group is None else process_group,
            comm_buffer_size,
            last_comm_buffer_size,
            find_unused_parameters,
        )
        self.training = module.training
        # The wrapper shares the model's registries instead of being its parent.
        self.__dict__["module"] = module
        for registry in ("_parameters", "_buffers", "_non_persistent_buffers_set", "_modules"):
            self.__dict__[registry] = getattr(module, registry)
        self._wrapped = list(module.parameters())
        self._registries = _snapshot(module)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        self._before_forward()
        return self.module(*args, **kwargs)

    @torch._disable_dynamo  # type: ignore[attr-defined]
    def _before_forward(self) -> None:
        if not torch.is_grad_enabled():
            return
        if any(list(map(id, registry.values())) != ids for registry, ids, _ in self._registries):
            self._check_same_parameters()
        self._reducer.before_forward()

    def _check_same_parameters(self) -> None:
        known = {id(parameter) for parameter in self._wrapped}
        for name, parameter in self.module.named_parameters():
            if id(parameter) not in known:
                raise ValueError(
                    f"parameter '{name}' was added or replaced after the model was wrapped, so the "
                    "ranks would drift apart. Wrap the model in DataParallel once it is complete"
                )
        self._registries = _snapshot(self.module)

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """Backward passes in here only accumulate. The next one outside reduces the total."""
        before = self._reducer.set_synchronized(False)
        try:
            yield
        finally:
            self._reducer.set_synchronized(before)

    def train(self, mode: bool = True) -> "DataParallel":
        self.module.train(mode)
        self.training = mode
        return self

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self.module.state_dict(*args, **kwargs)

    def load_state_dict(self, state_dict: Mapping[str, Any], *args: Any, **kwargs: Any) -> Any:
        return self.module.load_state_dict(state_dict, *args, **kwargs)

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self.module._load_from_state_dict(*args, **kwargs)

    def apply(self, fn: Callable[[nn.Module], None]) -> "DataParallel":
        self.module.apply(fn)
        return self

    def __getattr__(self, name: str) -> Any:
        if "module" not in self.__dict__ or name.startswith("__"):
            return super().__getattr__(name)
        return getattr(self.module, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if "_registries" not in self.__dict__ or name in self.__dict__ or hasattr(nn.Module, name):
            super().__setattr__(name, value)
        else:
            setattr(self.module, name, value)

    def __repr__(self) -> str:
        return f"DataParallel({self.module!r})"

    def __getstate__(self) -> NoReturn:
        raise TypeError("a DataParallel cannot be copied or pickled. Use its .module")


def _check_wrappable(module: nn.Module) -> None:
    if not isinstance(module, nn.Module):
        raise ValueError(f"DataParallel wraps a torch.nn.Module, not {type(module).__name__}")
    if isinstance(module, DataParallel | nn.parallel.DistributedDataParallel):
        raise ValueError(f"the model is already a {type(module).__name__}")
    for name, parameter in module.named_parameters():
        if isinstance(parameter, nn.parameter.UninitializedParameter) or parameter.is_meta:
            raise ValueError(f"parameter '{name}' has no values yet. Initialise it before wrapping")


def _snapshot(module: nn.Module) -> list[tuple[Mapping[str, object], list[int], list[object]]]:
    """Each registry of parameters or children, with its members' ids and, to keep those ids from
    being used again, the members. Comparing them is much quicker than walking the model."""
    registries: list[Mapping[str, object]] = []
    for part in module.modules():
        registries += [part._parameters, part._modules]
    return [(r, list(map(id, r.values())), list(r.values())) for r in registries]
