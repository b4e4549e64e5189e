"""Keeps ``Optimizer.load_state_dict`` from changing the state that it loads.

Torch casts every tensor to its parameter's type, rebuilds containers and strings, and replaces the
dicts of the parameter groups, which a script or a wrapper may hold. An optimizer can be hidden in
any object's ``load_state_dict``, so for the length of a load the method itself is wrapped.
"""

import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.optim import Optimizer

from ._restore_tensors import TensorReader
from ._state_kinds import is_distributed
from ._tensor_kinds import is_dense

# Torch's own optimizers keep these as float32, whatever the parameter's type.
_SCALARS = ("step", "mu_product", "eta", "mu")


def is_from_torch(optimizer: object) -> bool:
    return type(optimizer).__module__.startswith("torch.optim")


@contextmanager
def exact_optimizer_loads(reader: TensorReader) -> Iterator[None]:
    original = Optimizer.load_state_dict

    def load_state_dict(self: Optimizer, state_dict: dict[str, Any]) -> None:
        _load(self, state_dict, original, reader)

    Optimizer.load_state_dict = load_state_dict  # type: ignore[method-assign]
    try:
        yield
    finally:
        Optimizer.load_state_dict = original  # type: ignore[method-assign]


def _load(
    optimizer: Optimizer, state_dict: Any, original: Callable[..., None], reader: TensorReader
) -> None:
    """Torch still runs its checks and the hooks, but gets the state only in ``__setstate__``."""
    held: dict[str, Any] = {}

    def hold_back(_: Optimizer, final: dict[str, Any]) -> dict[str, Any]:
        held.update(final, state=dict(final["state"]))
        return {**final, "state": {}}

    def set_state(new: dict[str, Any]) -> None:
        states = held.pop("state")
        _update_groups(optimizer.param_groups, new["param_groups"])
        optimizer.state.clear()
        places = {
            number: (parameter, group)
            for group, saved in zip(optimizer.param_groups, held["param_groups"], strict=True)
            for parameter, number in zip(group["params"], saved["params"], strict=True)
        }
        # In the stored order, which is that of the parameters' first updates. Workers that have
        # loaded and workers that have not must list their tensors alike.
        for number in list(states):
            state = states.pop(number)
            if number not in places:
                optimizer.state[number] = state
                continue
            parameter, group = places[number]
            fit = _Fit(parameter, group, is_from_torch(optimizer), reader)
            optimizer.state[parameter] = fit.value(state, None)
        own = {"state": optimizer.state, "param_groups": optimizer.param_groups}
        type(optimizer).__setstate__(optimizer, {**new, **own})

    vars(optimizer)["__setstate__"] = set_state
    try:
        with optimizer.register_load_state_dict_pre_hook(hold_back):
            original(optimizer, state_dict)
    finally:
        del vars(optimizer)["__setstate__"]
    if "state" in held:
        raise RuntimeError("this version of torch loads optimizers in a way Convoy does not know")


def _update_groups(groups: list[dict[str, Any]], new_groups: list[dict[str, Any]]) -> None:
    """A learning rate that is a tensor stays the same tensor, since the script may set it."""
    sources: dict[int, Any] = {}
    for group, new in zip(groups, new_groups, strict=True):
        for key, value in new.items():
            old: Any = group.get(key)
            is_alike = torch.is_tensor(old) and torch.is_tensor(value) and old.shape == value.shape
            if (
                is_alike
                and old.dtype == value.dtype
                and sources.setdefault(id(old), value) is value
            ):
                old.detach().copy_(value)
                new[key] = old
        for key in group.keys() - new.keys():
            del group[key]
        group.update(new)


class _Fit:
    """Changes a parameter's state only as far as the parameter has changed since the save."""

    def __init__(
        self, parameter: torch.Tensor, group: dict[str, Any], is_torch: bool, reader: TensorReader
    ) -> None:
        self._parameter = parameter
        self._is_fused = bool(group.get("fused"))
        self._counts_on_device = self._is_fused or bool(group.get("capturable"))
        self._is_torch = is_torch
        self._saved_as = reader.saved_as(parameter)
        self._has_strides = reader.version > 1

    def value(self, value: Any, key: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return self._count(value) if key == "step" else self._tensor(value, key)
        if type(value) is dict:
            return {name: self.value(item, name) for name, item in value.items()}
        if type(value) in (list, tuple):
            return type(value)(map(self.value, value, itertools.repeat(None)))
        return value

    def _count(self, step: torch.Tensor) -> torch.Tensor:
        if not self._counts_on_device:
            return step.cpu() if self._is_torch else step
        dtype = torch.float32 if self._is_fused and self._is_torch else step.dtype
        return step.to(self._parameter.device, dtype)

    def _tensor(self, tensor: torch.Tensor, key: Any) -> torch.Tensor:
        parameter, saved = self._parameter, self._saved_as
        # Where the parameter is not part of this load, torch's optimizers are known to follow it.
        old_type = saved.dtype if saved else tensor.dtype if self._is_torch else parameter.dtype
        follows = tensor.dtype == old_type and not (self._is_torch and key in _SCALARS)
        if follows and tensor.is_floating_point() and parameter.is_floating_point():
            tensor = tensor.to(parameter.dtype)
        is_offloaded = tensor.is_cpu and saved is not None and not saved.is_cpu
        if not is_offloaded and not is_distributed(tensor):
            tensor = tensor.to(parameter.device)
        # A fused kernel walks the memory of the parameter and of its state side by side.
        is_alike = is_dense(tensor) and is_dense(parameter) and tensor.shape == parameter.shape
        if is_alike and (self._is_fused or not self._has_strides):
            laid_out = torch.empty_like(parameter, dtype=tensor.dtype, device=tensor.device)
            return tensor if laid_out.stride() == tensor.stride() else laid_out.copy_(tensor)
        return tensor
