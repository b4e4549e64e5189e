"""DataParallel over Python's modules."""

import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from . import _native
from ._compat import never_compiled, own_buffers, own_children, own_parameters, running_ddp
from ._job import default_group
from ._state_kinds import is_distributed
from ._warn_once import warn_once


def is_under_fsdp(parameter: torch.Tensor) -> bool:
    """FSDP1 marks its parameters, and FSDP2 makes them DTensors."""
    return is_distributed(parameter) or hasattr(parameter, "_fsdp_flattened")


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
    and buffers. Gradients become views into buckets, which the next pass overwrites. A forward
    pass never communicates, and neither does ``copy.deepcopy``, so one rank may do either alone.

    The wrapper adds no level to names: ``state_dict`` and ``named_parameters`` have the wrapped
    model's keys, and its other attributes show through.

    Args:
        module: The model.
        comm_buffer_size: A bucket of gradients closes once it holds this many MiB.
        last_comm_buffer_size: The same for the bucket that is reduced last.
        find_unused_parameters: Lets a backward pass leave out parameters.
        broadcast_buffers: Gives all ranks rank 0's buffers after each backward pass that averages.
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
        broadcast_buffers: bool = True,
        process_group: dist.ProcessGroup | None = None,
    ) -> None:
        super().__init__()
        _check_wrappable(module)
        if process_group is not None and not isinstance(process_group, dist.ProcessGroup):
            raise ValueError(
                "this rank is no member of the process_group that it gave DataParallel"
            )
        sizes = comm_buffer_size, last_comm_buffer_size
        self._reducer_options = (*sizes, find_unused_parameters, broadcast_buffers)
        self.training = module.training
        # The wrapper shares the model's registries instead of being its parent.
        self.__dict__["module"] = module
        for registry in ("_parameters", "_buffers", "_non_persistent_buffers_set", "_modules"):
            self.__dict__[registry] = getattr(module, registry)
        self._make_reducer(process_group, is_copy=False)

    def _make_reducer(self, group: dist.ProcessGroup | None, *, is_copy: bool) -> None:
        self._reducer_group = default_group() if group is None else group
        self._buffer_lister = _BufferLister(self.module)
        self._reducer = _native.Reducer(
            describe_parameters(self.module),
            self._buffer_lister,
            self._reducer_group,
            *self._reducer_options,
            is_copy,
        )
        self._wrapped = list(self.module.parameters())
        self._registries = _snapshot(self.module)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        self._before_forward()
        return self.module(*args, **kwargs)

    @never_compiled
    def _before_forward(self) -> None:
        if not torch.is_grad_enabled():
            return self._reducer.before_forward(self.module.training)
        outer = running_ddp()
        if outer is not None and any(part is self for part in outer.modules()):
            raise ValueError("a DataParallel is inside torch's DDP. Use only one of the wrappers")
        if any(list(map(id, registry.values())) != ids for registry, ids, _ in self._registries):
            self._check_same_parameters()
        self._reducer.before_forward(self.module.training)

    def _check_same_parameters(self) -> None:
        known = {id(parameter) for parameter in self._wrapped}
        for name, parameter in self.module.named_parameters():
            if id(parameter) not in known:
                raise ValueError(
                    f"parameter '{name}' was added or replaced after the model was wrapped, so the "
                    "ranks would drift apart. Wrap the model in DataParallel once it is complete"
                )
        self._registries = _snapshot(self.module)
        self._buffer_lister.follow(self.module)

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """Backward passes in here only accumulate. The next one outside reduces the total."""
        before = self._reducer.set_synchronized(False)
        try:
            yield
        finally:
            self._reducer.set_synchronized(before)

    def train(self, mode: bool = True) -> "DataParallel":
        if not mode and self._reducer.has_unsent_buffers and _has_running_statistics(self.module):
            warn_once(
                "an evaluation begins between two reductions, so batch norm's statistics may "
                "differ between ranks. Evaluate after an update, or average its result over the "
                "ranks before a scheduler or early stopping sees it"
            )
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

    def __getstate__(self) -> dict[str, Any]:
        """A pickle gets the default group of the process that loads it."""
        if self._reducer_group is not dist.group.WORLD:
            raise TypeError("only a DataParallel on the default group can be pickled. Use .module")
        return self._state_without_reducer()

    def __setstate__(self, state: dict[str, Any], group: dist.ProcessGroup | None = None) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self._make_reducer(group, is_copy=True)

    def __deepcopy__(self, memo: dict[int, Any]) -> "DataParallel":
        twin = memo[id(self)] = type(self).__new__(type(self))
        twin.__setstate__(copy.deepcopy(self._state_without_reducer(), memo), self._reducer_group)
        return twin

    def __copy__(self) -> "DataParallel":
        """It has the same parameters, so it must share the reducer too."""
        twin = type(self).__new__(type(self))
        vars(twin).update(vars(self))
        return twin

    def _state_without_reducer(self) -> dict[str, Any]:
        state: dict[str, Any] = super().__getstate__()  # type: ignore[no-untyped-call]
        for name in ("_reducer_group", "_buffer_lister", "_reducer", "_wrapped", "_registries"):
            del state[name]
        return state


class _BufferLister:
    """Lists a model's present buffers, much more quickly than ``named_buffers`` does.

    A module may replace a buffer in its forward pass, so this keeps registries and not tensors.
    """

    def __init__(self, module: nn.Module) -> None:
        self.follow(module)

    def follow(self, module: nn.Module) -> None:
        self._registries = [(prefix, own_buffers(part)) for prefix, part in module.named_modules()]

    def __call__(self) -> list[tuple[str, torch.Tensor, bool]]:
        return [
            (f"{prefix}.{name}" if prefix else name, buffer, False)
            for prefix, registry in self._registries
            if registry
            for name, buffer in registry.items()
            if buffer is not None
        ]


def _has_running_statistics(module: nn.Module) -> bool:
    """Ignores modules that SyncBatchNorm or a strategy's ``forward`` synchronises."""
    own = (p for p in module.modules() if not isinstance(p, nn.SyncBatchNorm))
    return any(getattr(p, "track_running_stats", False) and "forward" not in vars(p) for p in own)


def _check_wrappable(module: nn.Module) -> None:
    if not isinstance(module, nn.Module):
        raise ValueError(f"DataParallel wraps a torch.nn.Module, not {type(module).__name__}")
    if isinstance(module, DataParallel | nn.parallel.DistributedDataParallel):
        raise ValueError(f"the model is already a {type(module).__name__}")
    if any(isinstance(part, nn.parallel.DistributedDataParallel) for part in module.modules()):
        raise ValueError("the model holds a DistributedDataParallel. Use only one of the wrappers")
    for name, parameter in module.named_parameters():
        if is_under_fsdp(parameter):
            raise ValueError(
                f"parameter '{name}' is sharded or under FSDP, which DataParallel cannot average. "
                "Use fully_shard alone, on a mesh with a dimension for the replicas"
            )
        if isinstance(parameter, nn.parameter.UninitializedParameter) or parameter.is_meta:
            raise ValueError(f"parameter '{name}' has no values yet. Initialise it before wrapping")


def _snapshot(module: nn.Module) -> list[tuple[Mapping[str, object], list[int], list[object]]]:
    """Each registry of parameters or children, with its members' ids and, to keep those ids from
    being used again, the members. Comparing them is much quicker than walking the model."""
    registries: list[Mapping[str, object]] = []
    for part in module.modules():
        registries += [own_parameters(part), own_children(part)]
    return [(r, list(map(id, r.values())), list(r.values())) for r in registries]
