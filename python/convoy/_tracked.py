"""The objects that a job saves by itself."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from ._per_rank import PerRank
from ._state_kinds import RESERVED_PREFIX, is_stateful, stepper_of


class Tracked(dict[str, Any]):
    def add(self, objects: Mapping[str, Any]) -> None:
        for name, value in objects.items():
            if name.startswith(RESERVED_PREFIX):
                raise ValueError(f"names that begin with '{RESERVED_PREFIX}' are Convoy's own")
            can_be_filled = isinstance(
                value, torch.Tensor | torch.Generator | PerRank | dict | list
            )
            if not (can_be_filled or is_stateful(value) or type(value).__name__ == "ndarray"):
                raise ValueError(
                    f"cannot track '{name}': a resume could not fill a {type(value).__name__} in "
                    "place. Keep it in a dict, or give it state_dict and load_state_dict"
                )
        self.update(objects)

    def optimizers(self) -> list[torch.optim.Optimizer]:
        found = self._find(torch.optim.Optimizer)
        return [getattr(optimizer, "optimizer", optimizer) for optimizer in found]

    def distributed_optimizers(self) -> list[Any]:
        return [found for found in self._find(torch.optim.Optimizer) if stepper_of(found)]

    def modules(self) -> list[nn.Module]:
        return self._find(nn.Module)

    def _find(self, kind: type) -> list[Any]:
        found, pending = [], list(self.values())
        while pending:
            value = pending.pop(0)
            if isinstance(value, kind):
                found.append(value)
            elif isinstance(value, PerRank):
                pending.append(value.value)
            elif isinstance(value, dict | list | tuple):
                pending += value.values() if isinstance(value, dict) else value
        return found
