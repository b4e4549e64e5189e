"""What an optimizer's own ``state_dict`` leaves out: its parameters, and sometimes state."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer

from ._errors import MismatchError
from ._state_kinds import OWN_KEY, join
from ._walk import walk
from ._wrappers import named_parameters

Groups = list[list[str | None]]
"""The path of each parameter in each group of an optimizer, or None if the state lacks it."""


def parameters_in(state: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    """What an optimizer may train, by path: the modules' parameters, and then the bare tensors."""
    found, bare = dict[str, torch.Tensor](), {}
    for path, value in walk(state):
        if isinstance(value, nn.Module):
            found.update((join(path, name), p) for name, p in named_parameters(value).items())
        elif isinstance(value, torch.Tensor):
            bare[path] = value
    return found | bare


def parameter_paths(state: Mapping[str, Any]) -> dict[int, str]:
    """Maps each parameter's id to its first path."""
    return {id(tensor): path for path, tensor in reversed(parameters_in(state).items())}


def groups_of(optimizer: Optimizer, paths: Mapping[int, str]) -> Groups:
    groups = getattr(optimizer, "param_groups", ())
    return [[paths.get(id(parameter)) for parameter in group["params"]] for group in groups]


def has_own_layout(optimizer: Optimizer) -> bool:
    return type(optimizer).state_dict is not Optimizer.state_dict


def inner_optimizers(optimizer: Optimizer) -> dict[str, Optimizer]:
    """Returns the optimizers that a wrapper like SAM or Lookahead steps but does not save."""
    if has_own_layout(optimizer):
        return {}
    found = {}
    for name, value in vars(optimizer).items():
        members = enumerate(value) if type(value) in (list, tuple) else [("", value)]
        for index, member in members:
            if isinstance(member, Optimizer) and member.state is not optimizer.state:
                found[f"{name}{index}"] = member
    return found


class _ZeroShard:
    """This rank's part of torch's ZeroRedundancyOptimizer.

    That one's own state dict is on one rank, and is as old as the last ``consolidate_state_dict``.
    """

    def __init__(self, optimizer: Any) -> None:
        self._optimizer = optimizer

    def state_dict(self) -> dict[str, Any]:
        groups = self._optimizer.param_groups
        return {
            "ranks": dist.get_world_size(self._optimizer.process_group),
            "settings": [{k: v for k, v in group.items() if k != "params"} for group in groups],
            OWN_KEY: self._optimizer.optim.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["ranks"] != dist.get_world_size(self._optimizer.process_group):
            raise MismatchError(
                f"a ZeroRedundancyOptimizer loads only on the {state['ranks']} ranks that saved "
                "it. The sharding of convoy.Strategy loads on any number"
            )
        self._optimizer.optim.load_state_dict(state[OWN_KEY])
        for group, settings in zip(self._optimizer.param_groups, state["settings"], strict=True):
            group.update(settings)


def saved_form_of(optimizer: torch.optim.Optimizer) -> Any:
    """The object whose ``state_dict`` and ``load_state_dict`` stand for the optimizer's."""
    is_zero = any(base.__name__ == "ZeroRedundancyOptimizer" for base in type(optimizer).__mro__)
    return _ZeroShard(optimizer) if is_zero else optimizer
