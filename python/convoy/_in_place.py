"""Giving new values to objects that a script may have other names for."""

from typing import Any

import torch

from ._per_rank import PerRank
from ._state_kinds import is_stateful


def is_fixed(value: Any) -> bool:
    """Whether others may hold on to something in ``value``, which must then be filled in place."""
    if isinstance(value, torch.Tensor | torch.Generator | PerRank) or is_stateful(value):
        return True
    inner = value.values() if isinstance(value, dict) else value
    return isinstance(value, dict | list | tuple) and any(map(is_fixed, inner))


def copy_into(target: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
    expanded = tuple(0 if stride == 0 else slice(None) for stride in target.stride())
    if 0 in expanded and target.numel() > 0:
        target[expanded].copy_(source[expanded])
    else:
        target.copy_(source)
    return target


def replace(target: Any, value: Any, filled: set[int]) -> Any:
    """Changes containers and arrays in place, since the script may have other names for them.

    One that stands in two places takes the value of the first.
    """
    if target is value or target is None or id(target) in filled:
        return value
    if isinstance(target, dict) and isinstance(value, dict):
        items = [(key, replace(target.get(key), item, filled)) for key, item in value.items()]
        target.clear()
        for key, item in items:
            target[key] = item
        if type(target) is dict and type(value) is not dict:  # A placeholder for a Counter.
            return type(value)(target)
    elif isinstance(target, list | tuple) and isinstance(value, list | tuple):
        own = dict(enumerate(target))
        parts = [replace(own.get(index), item, filled) for index, item in enumerate(value)]
        if isinstance(target, tuple) or isinstance(value, tuple):
            is_named = hasattr(target, "_make") and len(target) == len(parts)
            return type(target)(*parts) if is_named else tuple(parts)
        target[:] = parts
    elif _is_same_array(target, value):
        target[...] = value
    else:
        return value
    filled.add(id(target))
    return target


def _is_same_array(target: Any, value: Any) -> bool:
    return (
        type(target).__name__ == "ndarray"
        and type(value) is type(target)
        and (target.shape, target.dtype) == (value.shape, value.dtype)
        and target.flags.writeable
    )
