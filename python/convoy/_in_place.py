"""Restores objects in place, since the script may hold other references to them."""

import inspect
from typing import Any

import torch

from ._errors import MismatchError
from ._per_rank import PerRank
from ._sharded import local_tensor
from ._state_kinds import is_distributed, is_stateful
from ._tensor_kinds import is_dense, is_wrapper, tensor_kind_of
from ._value_kinds import KINDS, is_same, kind_of
from ._walk import members_of, walk

_INTEGERS = {1: torch.uint8, 2: torch.int16}


def is_fixed(value: Any) -> bool:
    """Whether others may hold on to something in ``value``, which must then be filled in place."""
    return any(isinstance(v, torch.Tensor) or _is_object(v) for _, v in walk({"": value}))


def holds_objects(value: Any) -> bool:
    """Whether something in ``value`` has a state dict, or is trained."""
    return any(
        v.requires_grad and v.is_leaf if isinstance(v, torch.Tensor) else _is_object(v)
        for _, v in walk({"": value})
    )


def _is_object(value: Any) -> bool:
    return isinstance(value, torch.Generator | PerRank) or is_stateful(value)


def copy_into(target: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
    to, values = (local_tensor(t) if is_distributed(t) else t for t in (target, source))
    if to.numel() == 0:
        return target
    if to.dtype == values.dtype and to.itemsize in _INTEGERS and not to.is_neg():
        # Torch cannot copy all of its small types between different strides.
        to, values = (t.detach().view(_INTEGERS[to.itemsize]) for t in (to, values))
    expanded = tuple(0 if stride == 0 else slice(None) for stride in to.stride())
    to[expanded].copy_(values[expanded])
    return target


def are_alike(first: torch.Tensor, second: torch.Tensor) -> bool:
    def form_of(tensor: torch.Tensor) -> tuple[Any, ...]:
        shape = None if tensor.is_nested or tensor.is_sparse else tensor.shape
        return type(tensor), tensor.layout, tensor.dtype, tensor.device, shape

    return form_of(first) == form_of(second)


def _in_own_memory(own: Any, new: Any) -> Any:
    """The parts of a tensor, in the present parts' memory where that fits.

    Other tensors may use the same indices, so those are kept only if they are equal.
    """
    if isinstance(own, dict) and isinstance(new, dict):
        return {key: _in_own_memory(own.get(key), part) for key, part in new.items()}
    if type(own) is list and type(new) is list and len(own) == len(new):
        return list(map(_in_own_memory, own, new))
    if all(isinstance(t, torch.Tensor) and is_dense(t) for t in (own, new)) and are_alike(own, new):
        if own.is_floating_point() and own.stride() == new.stride():
            return copy_into(own, new)
        return own if torch.equal(own, new) else new
    return new


def refill(target: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
    """For tensors that are alike, and are sparse, quantized, nested or of a subclass."""
    if (target.is_sparse or is_wrapper(type(target))) and (kind := tensor_kind_of(target)):
        source = kind.build(type(target), _in_own_memory(kind.split(target), kind.split(source)))
    if is_wrapper(type(target)):
        pass  # Its attributes hold all of its values.
    elif target.is_quantized or target.is_nested or target.is_sparse:
        target.data = source.detach()
    elif target.layout == torch.strided:
        copy_into(*(torch.Tensor.as_subclass(t, torch.Tensor) for t in (target, source)))
        vars(target).clear()
    else:
        target.resize_as_sparse_(source).copy_(source)
    vars(target).update(vars(source))
    for slot, _ in inspect.getmembers(type(source), inspect.ismemberdescriptor):
        if hasattr(source, slot):
            setattr(target, slot, getattr(source, slot))
    return target


def set_attributes_anyway(target: Any, value: Any, name: str) -> None:
    """For a tracked object that has not taken its loaded ``value``, such as a frozen dataclass."""
    own, loaded = dict(members_of(target)), dict(members_of(value))
    if (
        isinstance(target, dict)
        and isinstance(value, dict)
        and is_same(*map(_pairs, (own, loaded)))
    ):
        return
    if type(target) is not type(value) or kind_of(target) is not KINDS["record"]:
        raise MismatchError(
            f"the tracked '{name}' is read-only, or of another kind, type or shape than in the "
            "checkpoint, so it cannot be filled in place. Keep it in a dict, and track that"
        )
    for key, member in loaded.items():
        object.__setattr__(target, key, member)


def _pairs(mapping: dict[Any, Any]) -> tuple[Any, ...]:
    return tuple(mapping.items())


def replace(target: Any, value: Any, filled: set[int]) -> Any:
    """Changes containers and arrays in place, since the script may have other names for them.

    One that stands in two places takes the value of the first.
    """
    if target is value or target is None or id(target) in filled:
        return value
    if isinstance(target, dict) and isinstance(value, dict):
        target.clear()
        for key, item in value.items():
            target[key] = item
        if type(target) is dict and type(value) is not dict:  # A placeholder for a Counter.
            return type(value)(target)
    elif hasattr(type(target), "_make") and isinstance(value, tuple) and len(target) == len(value):
        return target._make(value)  # Format 1 has a named tuple as a plain one.
    elif isinstance(target, list) and isinstance(value, list):
        target[:] = value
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
