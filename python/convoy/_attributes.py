"""The attributes of modules and optimizers that training changes, though no state dict has them.

A counter or a temperature is saved. A tensor there is most often a cache or an activation, and a
number that changes with one describes it, so those only get a warning.
"""

import weakref
from collections.abc import Sized
from typing import Any

import torch
from torch import nn

from . import _native
from ._nodes import fact_of, plain_value
from ._state_kinds import join

_NUMBERS = (bool, int, float)
_OF_TORCH = {*vars(nn.Module()), "state", "param_groups", "defaults", "_opt_called"}
_SAVE_METHODS = ("state_dict", "get_extra_state", "_save_to_state_dict")


def _owner_of(part: Any) -> Any:
    """The object that has the user's attributes, which Convoy's own wrappers only pass on."""
    is_wrapper = type(part).__name__ in ("DataParallel", "DistributedOptimizer")
    return vars(part).get("module", vars(part).get("optimizer", part)) if is_wrapper else part


def restore_attributes(parts: dict[str, Any], node: Any) -> None:
    """``parts`` are a module's submodules by name, or an optimizer under the empty name."""
    for name, key, value in fact_of(node, "attributes", ()):
        if name in parts:
            vars(_owner_of(parts[name]))[key] = plain_value(value)


def _attributes_of(owner: Any) -> dict[str, Any]:
    own = vars(owner)
    found = {name: own[name] for name in own.keys() - _OF_TORCH}
    for name in own.get("_non_persistent_buffers_set", ()):
        found[name] = own["_buffers"].get(name)
    return found


def _mark_of(value: Any) -> Any:
    """Changes when the value does. A tensor is not read for it."""
    if type(value) in _NUMBERS:
        return repr(value)
    if isinstance(value, torch.Tensor):
        if value.grad_fn is not None:  # It is computed from parameters, as a pruned weight is.
            return None
        return "tensor", id(value), 0 if value.is_inference() else value._version
    if type(value) in (list, dict, set):
        return "container", len(value)
    return None if value is None or callable(value) or isinstance(value, Sized) else "object"


def _saves_itself(owner: Any) -> bool:
    base = nn.Module if isinstance(owner, nn.Module) else torch.optim.Optimizer
    return any(getattr(type(owner), m, None) is not getattr(base, m, None) for m in _SAVE_METHODS)


class Attributes:
    def __init__(self) -> None:
        self._marks: weakref.WeakKeyDictionary[Any, dict[str, Any]] = weakref.WeakKeyDictionary()
        self._by_path: dict[str, dict[str, Any]] = {}
        """For an object that training has put in the place of another."""
        self._warned_of: set[tuple[type, str]] = set()

    def note(self, part: Any, path: str) -> None:
        """Remembers an object's attributes, unless it has been seen before."""
        if (owner := _owner_of(part)) not in self._marks:
            self._marks[owner] = {k: _mark_of(v) for k, v in _attributes_of(owner).items()}
        self._by_path[path] = self._marks[owner]

    def changed_numbers(self, part: Any, path: str) -> dict[str, Any]:
        owner = _owner_of(part)
        if (marks := self._marks.get(owner, self._by_path.get(path))) is None:
            return {}
        changed = {k: v for k, v in _attributes_of(owner).items() if _mark_of(v) != marks.get(k)}
        if all(type(value) in _NUMBERS for value in changed.values()):
            return dict(sorted(changed.items()))
        # What began as None or did not exist is taken for a cache.
        lost = sorted(name for name in changed if marks.get(name) is not None)
        for name in () if _saves_itself(owner) else lost:
            if (type(owner), name) in self._warned_of:
                continue
            self._warned_of.add((type(owner), name))
            _native.notify(
                f"warning: '{join(path, name)}' has changed in training, and no state_dict "
                "holds it, so a resume starts from its first value. If training depends on it, "
                "keep it in a persistent buffer, in the optimizer's state or in a tracked dict"
            )
        return {}
