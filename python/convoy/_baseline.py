"""A state as the script built it, which is how a restart will find it."""

import weakref
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.optim import Optimizer

from ._attributes import Attributes
from ._optimizer_parts import Groups, groups_of, parameter_paths
from ._state_kinds import is_stateful, join
from ._walk import walk
from ._warn_once import warn_once
from ._wrappers import named_parameters, submodules, unwrap

_Form = tuple[Any, ...] | None


def _form_of(tensor: torch.Tensor) -> _Form:
    if nn.parameter.is_lazy(tensor) or tensor.is_nested:
        return None
    return tensor.shape, tensor.dtype, tensor.layout == torch.strided and tensor.stride()


def _forms_in(module: nn.Module) -> dict[str, _Form]:
    return {
        join(name, key): _form_of(tensor)
        for name, part in submodules(module)
        for key, tensor in (*part._parameters.items(), *part._buffers.items())
        if tensor is not None
    }


def _ties_in(module: nn.Module) -> dict[str, str]:
    """From each parameter's name to the first name of the same parameter."""
    first: dict[int, str] = {}
    return {name: first.setdefault(id(p), name) for name, p in named_parameters(module).items()}


class _Object(NamedTuple):
    """Something with a state dict, as it was when the loop began."""

    cls: type
    parameters: dict[str, str]
    """As ``_ties_in`` returns them."""
    submodules: dict[str, type]
    forms: dict[str, _Form]


def _classes_in(module: nn.Module) -> dict[str, type]:
    """FSDP2, parametrizations and lazy modules change a module's class, which does not count."""
    made_by_torch = ("torch.distributed.", "torch.nn.utils.")
    classes = {
        name: next(c for c in type(part).__mro__ if not c.__module__.startswith(made_by_torch))
        for name, part in submodules(module)
    }
    return {name: getattr(cls, "cls_to_become", None) or cls for name, cls in classes.items()}


class Baseline:
    """Tells a save what training has changed beyond the tensors' values.

    A load refuses a tensor of another shape, and converts one of another type, since the script
    has most likely been edited. If training made that change, the load must make it too.
    """

    def __init__(self) -> None:
        self._modules: weakref.WeakKeyDictionary[nn.Module, dict[str, _Form]]
        self._modules = weakref.WeakKeyDictionary()
        self._tensors: dict[str, tuple[weakref.ref[torch.Tensor], _Form]] = {}
        self._objects: dict[str, _Object] = {}
        self._groups: weakref.WeakKeyDictionary[Optimizer, Groups] = weakref.WeakKeyDictionary()
        self._groups_by_path: dict[str, Groups] = {}
        self.attributes = Attributes()

    def note_modules(self, state: Mapping[str, Any]) -> None:
        """Notes the tensors of each module that is seen for the first time."""
        for _, value in walk(state):
            if isinstance(value, nn.Module) and unwrap(value) not in self._modules:
                self._modules[unwrap(value)] = _forms_in(value)

    def note_start_of_loop(self, state: Mapping[str, Any]) -> None:
        self.note_modules(state)
        self._objects, paths = {}, parameter_paths(state)
        for path, value in walk(state):
            if isinstance(value, torch.Tensor):
                self._tensors.setdefault(path, (weakref.ref(value), _form_of(value)))
            elif isinstance(value, nn.Module):
                classes, forms = _classes_in(value), self._modules[unwrap(value)]
                self._objects[path] = _Object(nn.Module, _ties_in(value), classes, forms)
                for name, part in submodules(value):
                    self.attributes.note(part, join(path, name) if name else path)
            elif is_stateful(value):
                self._objects[path] = _Object(type(value), {}, {}, {})
            if isinstance(value, Optimizer):
                self.attributes.note(value, path)
                self._groups_by_path[path] = self._groups.setdefault(value, groups_of(value, paths))

    def first_groups(self, path: str) -> Groups | None:
        """Those of the optimizer that was at this path when a loop first saw it."""
        return self._groups_by_path.get(path)

    def reshaped_in(self, path: str, module: nn.Module, buffers: set[str]) -> list[str]:
        """The tensors that have another shape, type or layout, and the buffers that are new.

        They are compared by name, since training may have replaced the module or a part of it.
        """
        before = self._modules.get(module)
        if before is None and path not in self._objects:
            return []
        before = self._objects[path].forms if before is None else before
        return [
            name
            for name, form in _forms_in(module).items()
            if (before[name] not in (None, form) if name in before else name in buffers)
        ]

    def change_in_container(self, path: str, tensor: torch.Tensor) -> str | None:
        if path not in self._tensors:
            return None
        first, form = self._tensors[path]
        if first() is not tensor:
            return "replaced"
        return None if form == _form_of(tensor) else "reshaped"

    def fault_of_object(self, path: str, value: Any) -> str | None:
        """Why a restart could not fill an object with a state dict."""
        if path not in self._objects:
            return (
                f"this {type(value).__name__} was put there after the loop began, so a restart "
                "would have none to load into. Make it before the loop, or keep its state_dict()"
            )
        first = self._objects[path]
        if first.cls is not (nn.Module if isinstance(value, nn.Module) else type(value)):
            return (
                f"this {type(value).__name__} took the place of the {first.cls.__name__} that a "
                "restart would load into. Make both before the loop, and track both"
            )
        before, now = first.parameters, _ties_in(value) if isinstance(value, nn.Module) else {}
        if odd := sorted(now.keys() ^ before.keys()) or [n for n in now if now[n] != before[n]]:
            name = odd[0]
            change = (
                "removed" if name not in now else "tied or untied" if name in before else "added"
            )
            return (
                f"its parameter '{name}' was {change} after the loop began, so a restart would "
                "build another model. Give the model all its parameters before the loop, or end "
                "the loop and begin another"
            )
        return None

    def warn_of_other_submodules(self, path: str, module: nn.Module) -> None:
        """A script may well put them in place again after a resume, so this is no fault."""
        before = self._objects[path].submodules if path in self._objects else {}
        now = _classes_in(module) if before else {}
        if odd := [name for name in before | now if before.get(name) is not now.get(name)]:
            warn_once(
                f"the submodule '{join(path, odd[0])}' was added, removed or replaced after the "
                "loop began, which a resume does not repeat. Make that change in every epoch "
                "from then on, or build the submodule before the loop and switch it by a number"
            )
