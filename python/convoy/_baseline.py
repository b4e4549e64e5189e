"""Records a state as the script built it, which is how a restarted script will build it again."""

import weakref
from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.optim import Optimizer

from ._attributes import Attributes
from ._compat import non_persistent_names, own_buffers, own_parameters
from ._first_buffers import FirstBuffers
from ._held_objects import HeldObjects
from ._optimizer_parts import Groups, groups_of, parameter_paths
from ._per_rank import PerRank
from ._state_kinds import is_stateful, join
from ._tensor_kinds import is_dense
from ._walk import walk
from ._warn_once import warn_once
from ._wrappers import named_parameters, submodules, unwrap

_Form = tuple[Any, ...] | None


def _form_of(tensor: torch.Tensor) -> _Form:
    if nn.parameter.is_lazy(tensor) or tensor.is_nested:
        return None
    return tensor.shape, tensor.dtype, tensor.layout == torch.strided and tensor.stride()


def _tensors_in(module: nn.Module) -> dict[str, torch.Tensor]:
    return {
        join(name, key): tensor
        for name, part in submodules(module)
        for key, tensor in (*own_parameters(part).items(), *own_buffers(part).items())
        if tensor is not None
    }


def _forms_in(module: nn.Module) -> dict[str, _Form]:
    return {name: _form_of(tensor) for name, tensor in _tensors_in(module).items()}


def _buffers_in(module: nn.Module) -> set[str]:
    return {
        join(name, key)
        for name, part in submodules(module)
        for key, buffer in own_buffers(part).items()
        if buffer is not None and key not in non_persistent_names(part)
    }


def _shared_addresses(state: Mapping[str, Any]) -> dict[str, int]:
    """Maps paths to addresses, for tensors that are different objects over the same memory."""
    tensors: dict[str, torch.Tensor] = {}
    for path, value in walk(state):
        if isinstance(value, nn.Module):
            tensors |= {join(path, name): t for name, t in _tensors_in(value).items()}
        elif isinstance(value, torch.Tensor):
            tensors[path] = value
    addresses = {path: t.data_ptr() for path, t in tensors.items() if is_dense(t) and t.numel()}
    users = Counter({id(tensors[path]): address for path, address in addresses.items()}.values())
    return {path: address for path, address in addresses.items() if users[address] > 1}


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
    buffers: set[str]
    """The persistent ones."""


def _classes_in(module: nn.Module) -> dict[str, type]:
    """Each submodule's class, ignoring changes by FSDP2, parametrizations and lazy modules."""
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
        self._tensors_at_end_of_loop: dict[str, weakref.ref[torch.Tensor]] = {}
        self._objects: dict[str, _Object] = {}
        self._groups: weakref.WeakKeyDictionary[Optimizer, Groups] = weakref.WeakKeyDictionary()
        self._groups_by_path: dict[str, tuple[Groups, Groups]] = {}
        self._containers: dict[str, Any] = {}
        self._shared: dict[str, int] = {}
        self._held = HeldObjects()
        self.attributes = Attributes()
        self.buffers = FirstBuffers()

    def note_modules(self, state: Mapping[str, Any]) -> None:
        """Notes the tensors of each module that is seen for the first time."""
        for _, value in walk(state):
            if isinstance(value, nn.Module) and unwrap(value) not in self._modules:
                self._modules[unwrap(value)] = _forms_in(value)
                self.buffers.note(value)

    def note_start_of_loop(self, state: Mapping[str, Any]) -> None:
        self.note_modules(state)
        self._objects, paths = {}, parameter_paths(state)
        self._shared = _shared_addresses(state) | self._shared
        self._held.note(state)
        for path, value in walk(state):
            if isinstance(value, torch.Tensor):
                _, form = self._tensors.setdefault(path, (weakref.ref(value), _form_of(value)))
                last = self._tensors_at_end_of_loop.pop(path, None)
                if last is not None and last() is not value:  # The script has set it since.
                    self._tensors[path] = weakref.ref(value), form
            elif isinstance(value, nn.Module):
                self.buffers.note(value)
                classes, forms = _classes_in(value), self._modules[unwrap(value)]
                self._objects[path] = _Object(
                    nn.Module, _ties_in(value), classes, forms, _buffers_in(value)
                )
                for name, part in submodules(value):
                    self.attributes.note(part, join(path, name) if name else path)
            elif is_stateful(value):
                self._objects[path] = _Object(type(value), {}, {}, {}, set())
            elif not isinstance(value, PerRank | torch.Generator):
                self._containers.setdefault(path, value)
            if isinstance(value, Optimizer):
                self.attributes.note(value, path)
                now = groups_of(value, paths)
                self._groups_by_path[path] = self._groups.setdefault(value, now), now

    def note_end_of_loop(self, state: Mapping[str, Any]) -> None:
        for path, value in walk(state):
            if isinstance(value, torch.Tensor):
                self._tensors_at_end_of_loop[path] = weakref.ref(value)
            elif isinstance(value, nn.Module):
                self.buffers.note_end_of_loop(value)

    def is_regrouped(self, path: str, groups: Groups) -> bool:
        """Whether an optimizer's groups are others than when a loop first saw it.

        A load finds a parameter by its path, and one without a path only by its place.
        """
        first, at_start = self._groups_by_path.get(path, (groups, groups))
        if sum(g.count(None) for g in groups) != sum(g.count(None) for g in at_start):
            raise ValueError(
                f"cannot save '{path}': it has gained or lost a parameter that is not tracked, so "
                "a restart could not tell which. Make the parameter before the loop, and track it"
            )
        return groups != first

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
            for name, tensor in _tensors_in(module).items()
            if (before[name] not in (None, _form_of(tensor)) if name in before else name in buffers)
            or (self._shared and self._has_left_shared_memory(join(path, name), tensor))
        ]

    def change_in_container(self, path: str, tensor: torch.Tensor) -> str | None:
        if path not in self._tensors:
            return None
        first, form = self._tensors[path]
        if first() is not tensor:
            return "replaced"
        is_same = form == _form_of(tensor) and not self._has_left_shared_memory(path, tensor)
        return None if is_same else "reshaped"

    def _has_left_shared_memory(self, path: str, tensor: torch.Tensor) -> bool:
        """A moving average may alias the model until its first update gives it its own memory."""
        return path in self._shared and self._shared[path] != tensor.data_ptr()

    def changes_in_containers(self, state: Mapping[str, Any]) -> dict[str, list[str]]:
        """The paths of the containers that training has replaced, and of what it has taken out."""
        now = dict(walk(state))
        replaced = [p for p, first in self._containers.items() if now.get(p, first) is not first]
        removed = [path for path in self._objects if not is_stateful(now.get(path))]
        for path in removed:
            holder, _, index = path.rpartition(".")
            if isinstance(now.get(holder), list) and int(index) >= len(now[holder]):
                raise ValueError(
                    f"cannot save '{path}': it was taken out of its list, so a restart could not "
                    "tell which objects are left. Put None in its place"
                )
        removed += [path for path in self._containers if path not in now]
        return {k: v for k, v in (("replaced", replaced), ("removed", removed)) if v}

    def fault_of_object(self, path: str, value: Any) -> str | None:
        """Returns why a restart could not fill this object from its state dict, or None."""
        if path not in self._objects:
            return None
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
        buffers = _buffers_in(value) if isinstance(value, nn.Module) else set()
        homeless = {name for name in buffers if name.rpartition(".")[0] not in first.submodules}
        if odd := sorted(homeless | (first.buffers - buffers)):
            change = "came with a new submodule" if odd[0] in homeless else "was removed"
            return (
                f"its buffer '{odd[0]}' {change} after the loop began, so a restart would build "
                "another model. Make that change before the loop"
            )
        return None

    def warn_of_changes(self, path: str, value: Any) -> None:
        """Warns of changes that a resume does not repeat, but that a script may be prepared for."""
        if path not in self._objects:
            return warn_once(
                f"'{path}' was put there after the loop began, so a resume returns its state dict "
                f"in its place. Make the {type(value).__name__} before the loop"
            )
        self._held.warn_of_changes(path)
        before = self._objects[path].submodules
        now = _classes_in(value) if before else {}
        if odd := [name for name in before | now if before.get(name) is not now.get(name)]:
            warn_once(
                f"the submodule '{join(path, odd[0])}' was added, removed or replaced after the "
                "loop began, which a resume does not repeat. Make that change in every epoch "
                "from then on, or build the submodule before the loop and switch it by a number"
            )
