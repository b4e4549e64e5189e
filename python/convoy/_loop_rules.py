"""Checks of the rules that the loops ask a script to keep.

A script may break most of them on purpose, so these only warn.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn
from torch.optim.lr_scheduler import LRScheduler

from ._per_rank import PerRank
from ._state_kinds import is_stateful, join, parameters_of
from ._warn_once import warn_once


def _leaves(tracked: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """The tracked objects with their paths, at any depth of dicts and lists."""
    pending: list[tuple[str, Any]] = list(tracked.items())
    seen = set()
    while pending:
        path, value = pending.pop()
        if isinstance(value, PerRank):
            pending.append((path, value.value))
        elif not isinstance(value, dict | list | tuple):
            yield path, value
        elif id(value) not in seen:
            seen.add(id(value))
            items = value.items() if isinstance(value, dict) else enumerate(value)
            pending += [(join(path, key), item) for key, item in items]


def warn_of_untracked_parameters(tracked: Mapping[str, Any]) -> None:
    """An optimizer's state does not hold the values of its parameters."""
    held: set[int] = set()
    optimizers = {}
    for path, value in _leaves(tracked):
        if isinstance(value, nn.Module):
            held.update(map(id, value.parameters()))
        elif isinstance(value, torch.Tensor):
            held.add(id(value))
        elif isinstance(value, torch.optim.Optimizer):
            optimizers[path] = value
        elif is_stateful(value) and not isinstance(value, LRScheduler | torch.amp.GradScaler):
            return  # It may hold them.
    for path, optimizer in optimizers.items():
        if any(p.requires_grad and id(p) not in held for p in parameters_of(optimizer)):
            warn_once(
                f"the optimizer '{path}' trains a parameter that is not tracked, so a resume or a "
                "worker that joins gets its initial value. Give its module to job.track"
            )


class ShardWatch:
    """Notices tracked state that the loop over a step's shards changes.

    Each worker runs other shards, so that state would differ between the workers. Persistent
    buffers are exempt, since ``job.steps`` keeps them equal itself.
    """

    def __init__(self, tracked: Mapping[str, Any]) -> None:
        self._tracked = tracked
        self._before = self._read()

    def _read(self) -> dict[str, Any]:
        state: dict[str, Any] = {}
        for path, value in _leaves(self._tracked):
            if isinstance(value, nn.Module):
                for name, parameter in value.named_parameters(path):
                    if _has_version(parameter):
                        state[f"the parameter '{name}'"] = parameter._version
                for name, buffer in _non_persistent_buffers(value, path):
                    state[f"the non-persistent buffer '{name}'"] = buffer.detach().clone()
            elif isinstance(value, torch.Generator):
                state[f"the generator '{path}'"] = value.get_state()
            elif isinstance(value, torch.Tensor) and _has_version(value):
                state[f"the tensor '{path}'"] = value._version
            elif isinstance(value, int | float | str):
                state[f"the value '{path}'"] = repr(value)  # A NaN is not equal to itself.
        return state

    def warn_of_changes(self) -> None:
        now = self._read()
        changed = (k for k, old in self._before.items() if k in now and _differ(old, now[k]))
        if what := next(changed, None):
            warn_once(
                f"{what} changes in the loop over a step's shards, so it depends on which shards a "
                "worker runs. Change it after step.commit, or make it a persistent buffer"
            )


def _has_version(tensor: torch.Tensor) -> bool:
    return not nn.parameter.is_lazy(tensor) and not tensor.is_inference()


def _non_persistent_buffers(module: nn.Module, path: str) -> Iterator[tuple[str, torch.Tensor]]:
    for prefix, part in module.named_modules(prefix=path):
        for name in part._non_persistent_buffers_set:
            buffer = part._buffers.get(name)
            if buffer is not None and buffer.layout == torch.strided and not buffer.is_meta:
                yield join(prefix, name), buffer


def _differ(old: Any, new: Any) -> bool:
    if not isinstance(old, torch.Tensor):
        return bool(old != new)
    if (old.shape, old.dtype, old.device) != (new.shape, new.dtype, new.device):
        return False  # It is a cache that was built anew, such as a table of positions.
    return not torch.equal(old, new) and not old.isnan().any()  # A NaN is not equal to itself.


class LeftoverWatch:
    """Notices gradients that still wait for an update when an epoch ends.

    It serves epochs without ``job.batches``, which the loop does not see batch by batch. To cost
    little, it follows one parameter of each optimizer.
    """

    def __init__(self, optimizers: list[torch.optim.Optimizer]) -> None:
        self._waiting: torch.Tensor | None = None
        self._hooks = []
        for optimizer in optimizers:
            self._hooks.append(optimizer.register_step_post_hook(self._note_update))
            trained: list[Any] = [
                p for p in parameters_of(optimizer) if p.requires_grad and p.is_leaf
            ]
            if trained:
                self._hooks.append(
                    trained[-1].register_post_accumulate_grad_hook(self._note_backward)
                )

    def _note_backward(self, parameter: torch.Tensor) -> None:
        self._waiting = parameter

    def _note_update(self, *_: object) -> None:
        self._waiting = None

    def warn_of_leftovers(self) -> None:
        if self._waiting is None or (gradient := self._waiting.grad) is None:
            return
        if gradient.is_sparse or getattr(gradient, "_local_tensor", gradient).any():
            warn_once(
                "an epoch ends with accumulated gradients, which no checkpoint holds, so a resume "
                "starts without them. Make an update or call zero_grad after the last batch"
            )

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()
