"""The objects that a job saves by itself."""

from collections import deque
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import nn

from ._per_rank import PerRank
from ._state_kinds import check_names, is_stateful, stepper_of


class Trainables(NamedTuple):
    modules: list[nn.Module]
    optimizers: list[torch.optim.Optimizer]
    """For a wrapper, the one inside."""
    distributed_optimizers: list[Any]


class Tracked(dict[str, Any]):
    def add(self, objects: Mapping[str, Any]) -> None:
        check_names(objects)
        for name, value in objects.items():
            can_be_filled = isinstance(
                value, torch.Tensor | torch.Generator | PerRank | dict | list
            )
            if not (can_be_filled or is_stateful(value) or type(value).__name__ == "ndarray"):
                raise ValueError(
                    f"cannot track '{name}': a resume could not fill a {type(value).__name__} in "
                    "place. Keep it in a dict, or give it state_dict and load_state_dict"
                )
        self.update(objects)

    def trainables(self) -> Trainables:
        """At any depth. A container may be long, or hold itself."""
        found, pending, seen = Trainables([], [], []), deque(self.values()), set()
        while pending:
            value = pending.popleft()
            if isinstance(value, nn.Module):
                found.modules.append(value)
            elif isinstance(value, torch.optim.Optimizer):
                found.optimizers.append(getattr(value, "optimizer", value))
                if stepper_of(value) is not None:
                    found.distributed_optimizers.append(value)
            elif isinstance(value, PerRank | dict | list | tuple) and id(value) not in seen:
                seen.add(id(value))
                if isinstance(value, PerRank):
                    pending.append(value.value)
                else:
                    pending += value.values() if isinstance(value, dict) else value
        return found
