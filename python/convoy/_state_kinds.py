"""What saving and loading both need to know about the objects in a state."""

import sys
import weakref
from collections import Counter, OrderedDict
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from . import _native

RESERVED_PREFIX = "convoy."
OWN_KEY = "convoy.own"
"""What stands under this key, at any depth of a state, is each rank's own."""
SHARD_KEY = "convoy.shard"
"""In the state dict of an optimizer, where a part of that is one rank's: which."""
MAPPINGS: dict[str, type[dict[Any, Any]]] = {
    "counter": Counter,
    "ordered_dict": OrderedDict,
    "dict": dict,
}

_wrappers: "weakref.WeakKeyDictionary[torch.optim.Optimizer, weakref.ref[Any]]"
_wrappers = weakref.WeakKeyDictionary()


def check_names(names: Iterable[object]) -> None:
    if any(str(name).startswith(RESERVED_PREFIX) for name in names):
        raise ValueError(f"names that begin with '{RESERVED_PREFIX}' are Convoy's own")


def numpy() -> Any:
    """NumPy, if the program has imported it. Convoy does not need it."""
    return sys.modules.get("numpy")


def is_stateful(value: object) -> bool:
    return hasattr(value, "state_dict") and hasattr(value, "load_state_dict")


def is_distributed(tensor: object) -> bool:
    return isinstance(tensor, torch.Tensor) and hasattr(tensor, "placements")


def parameters_of(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    return [p for group in optimizer.param_groups for p in group["params"]]


def stepper_of(optimizer: object) -> _native.Stepper | None:
    """The core of a DistributedOptimizer."""
    return getattr(optimizer, "_stepper", None)


def put_under_a_strategy(optimizer: torch.optim.Optimizer, wrapper: object) -> None:
    """For as long as ``wrapper`` lives, the optimizer's own state is not the whole."""
    _wrappers[optimizer] = weakref.ref(wrapper)


def is_under_a_strategy(optimizer: torch.optim.Optimizer) -> bool:
    return optimizer in _wrappers and _wrappers[optimizer]() is not None


def unwrap(module: nn.Module) -> nn.Module:
    """Without the wrappers that would put their own names in front of every key."""
    while True:
        if isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel):
            module = module.module
        elif "_orig_mod" in module._modules:
            module = module.get_submodule("_orig_mod")
        else:
            return module


def join(path: str, key: object) -> str:
    return f"{path}.{key}" if path else str(key)


def local_box(tensor: Any, path: str) -> tuple[list[int], list[int]]:
    """The offsets and the shape of this rank's shard of a DTensor."""
    from torch.distributed.tensor import Replicate, Shard
    from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

    for placement in tensor.placements:
        if type(placement) not in (Shard, Replicate):
            raise ValueError(f"cannot save or load '{path}': it has the placement {placement!r}")
    if tensor.device_mesh.get_coordinate() is None:
        raise ValueError(f"cannot save or load '{path}': this rank is not in its device mesh")
    shape, offsets = compute_local_shape_and_global_offset(
        tensor.shape, tensor.device_mesh, tensor.placements
    )
    return list(offsets), list(shape)
