"""A state as the script built it, which is how a restart will find it."""

import weakref
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn

from ._attributes import Attributes
from ._state_kinds import is_stateful
from ._walk import walk
from ._wrappers import named_parameters, submodules

_Form = tuple[Any, ...] | None


def _form_of(tensor: torch.Tensor) -> _Form:
    if nn.parameter.is_lazy(tensor) or tensor.is_nested:
        return None
    return tensor.shape, tensor.dtype, tensor.layout == torch.strided and tensor.stride()


def _own_tensors(part: nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    pairs = (*part._parameters.items(), *part._buffers.items())
    return ((key, tensor) for key, tensor in pairs if tensor is not None)


class Baseline:
    """Tells a save what training has changed beyond the tensors' values.

    A load refuses a tensor of another shape, and converts one of another type, since the script
    has most likely been edited. If training made that change, the load must make it too.
    """

    def __init__(self) -> None:
        self._modules: weakref.WeakKeyDictionary[nn.Module, dict[str, _Form]]
        self._modules = weakref.WeakKeyDictionary()
        self._tensors: dict[str, tuple[weakref.ref[torch.Tensor], _Form]] = {}
        self._objects: dict[str, set[str]] = {}
        self.attributes = Attributes()

    def note_modules(self, state: Mapping[str, Any]) -> None:
        """Notes the tensors of each module that is seen for the first time."""
        for _, value in walk(state):
            if isinstance(value, nn.Module) and value not in self._modules:
                for _, part in submodules(value):
                    forms = {key: _form_of(tensor) for key, tensor in _own_tensors(part)}
                    self._modules.setdefault(part, forms)

    def note_start_of_loop(self, state: Mapping[str, Any]) -> None:
        self.note_modules(state)
        self._objects = {}
        for path, value in walk(state):
            if isinstance(value, torch.Tensor):
                self._tensors.setdefault(path, (weakref.ref(value), _form_of(value)))
            elif isinstance(value, nn.Module):
                self._objects[path] = set(named_parameters(value))
                for _, part in submodules(value):
                    self.attributes.note(part)
            elif is_stateful(value):
                self._objects[path] = set()
            if isinstance(value, torch.optim.Optimizer):
                self.attributes.note(value)

    def is_reshaped(self, part: nn.Module, key: str, tensor: torch.Tensor) -> bool:
        """Whether a module's tensor has another shape, type or layout, or is a new buffer."""
        if (forms := self._modules.get(part)) is None:
            return False
        return forms[key] not in (None, _form_of(tensor)) if key in forms else key in part._buffers

    def change_in_container(self, path: str, tensor: torch.Tensor) -> str | None:
        if path not in self._tensors:
            return None
        first, form = self._tensors[path]
        if first() is not tensor:
            return "replaced"
        return None if form == _form_of(tensor) else "reshaped"

    def fault_of_object(self, path: str, value: Any, names: set[str]) -> str | None:
        """Why a restart could not fill an object with a state dict, and parameters so named."""
        if path not in self._objects:
            return (
                f"this {type(value).__name__} was put there after the loop began, so a restart "
                "would have none to load into. Make it before the loop, or keep its state_dict()"
            )
        if odd := sorted(names ^ self._objects[path]):
            return (
                f"its parameter '{odd[0]}' was {'added' if odd[0] in names else 'removed'} after "
                "the loop began, so a restart would build another model. Give the model all its "
                "parameters before the loop, or end the loop and begin another"
            )
        return None
