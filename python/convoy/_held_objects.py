"""Modules and optimizers that are saved only through some other object's state dict.

A save cannot see how such an object saves them, and so cannot restore what their own state dicts
leave out. It can still notice that training has changed that.
"""

from collections.abc import Mapping
from typing import Any

from torch import nn
from torch.optim import Optimizer

from ._compat import non_persistent_names, own_buffers
from ._state_kinds import is_stateful, join
from ._walk import walk
from ._warn_once import warn_once
from ._wrappers import submodules


def _structure_of(held: nn.Module | Optimizer) -> dict[str, Any]:
    if isinstance(held, Optimizer):
        return {"parameter groups": [len(group["params"]) for group in held.param_groups]}
    built = [p for p in held.parameters() if not nn.parameter.is_lazy(p)]
    buffers = [
        buffer.shape
        for _, part in submodules(held)
        for key, buffer in own_buffers(part).items()
        if buffer is not None
        and key not in non_persistent_names(part)
        and not nn.parameter.is_lazy(buffer)
    ]
    frozen = [index for index, p in enumerate(built) if not p.requires_grad]
    return {"frozen parameters": frozen, "buffers' shapes": buffers}


class HeldObjects:
    def __init__(self) -> None:
        self._by_holder: dict[str, list[tuple[str, Any, dict[str, Any]]]] = {}

    def note(self, state: Mapping[str, Any]) -> None:
        values = dict(walk(state))
        tracked = {id(value) for value in values.values()}
        tracked |= {id(m) for v in values.values() if isinstance(v, nn.Module) for m in v.modules()}
        tracked |= {
            id(vars(v).get("optimizer")) for v in values.values() if isinstance(v, Optimizer)
        }
        self._by_holder = {
            path: [
                (join(path, name), held, _structure_of(held))
                for name, held in walk(getattr(holder, "__dict__", {}))
                if isinstance(held, nn.Module | Optimizer) and id(held) not in tracked
            ]
            for path, holder in values.items()
            if is_stateful(holder) and not isinstance(holder, nn.Module | Optimizer)
        }

    def warn_of_changes(self, holder: str) -> None:
        for path, held, before in self._by_holder.get(holder, ()):
            for what, now in _structure_of(held).items():
                if now != before[what]:
                    warn_once(
                        f"training has changed the {what} of '{path}'. A resume restores that only "
                        "for a module or an optimizer that is given to job.track itself"
                    )
