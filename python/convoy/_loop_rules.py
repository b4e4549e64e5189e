"""Checks of the rules that the loops ask a script to keep.

A script may break most of them on purpose, so these only warn.
"""

import weakref
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn
from torch.optim.lr_scheduler import LRScheduler
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook

from ._compat import non_persistent_names, own_buffers, version_of
from ._state_kinds import PLAIN_TYPES, is_stateful, join, parameters_of
from ._walk import members_of, walk
from ._warn_once import warn_once


def _values(tracked: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """Every tracked value with its path, the plain ones too."""
    for path, value in walk(tracked):
        yield path, value
        yield from ((join(path, k), v) for k, v in members_of(value) if type(v) in PLAIN_TYPES)


def _may_hide_objects(value: Any) -> bool:
    """Whether its state dict could hold a module or an optimizer that is not tracked by itself."""
    known = nn.Module | Optimizer | LRScheduler | torch.amp.GradScaler
    return is_stateful(value) and not isinstance(value, known)


def warn_of_untracked_parameters(tracked: Mapping[str, Any]) -> None:
    """A loop saves such a parameter with its optimizer, but cannot find the rest of its module."""
    held: set[int] = set()
    optimizers = {}
    for path, value in walk(tracked):
        if isinstance(value, nn.Module):
            held.update(map(id, value.parameters()))
        elif isinstance(value, torch.Tensor):
            held.add(id(value))
        elif isinstance(value, Optimizer):
            optimizers[path] = value
        elif _may_hide_objects(value):
            return
    for path, optimizer in optimizers.items():
        if any(p.requires_grad and id(p) not in held for p in parameters_of(optimizer)):
            warn_once(
                f"the optimizer '{path}' trains a parameter that is not tracked. Its value is "
                "saved, but no buffer of its module is. Give the module or the tensor to job.track"
            )


class OptimizerWatch:
    """Notices an optimizer that has state and trains a tracked module, but is not tracked.

    A script that makes a new optimizer in its loop leaves the old one tracked in this way.
    """

    def __init__(self, tracked: Mapping[str, Any]) -> None:
        self._tracked = tracked
        self._seen: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._hook = register_optimizer_step_post_hook(self._check)

    def _check(self, optimizer: Optimizer, *_: object) -> None:
        if torch.compiler.is_compiling() or optimizer in self._seen or not optimizer.state:
            return
        self._seen.add(optimizer)
        values = [value for _, value in walk(self._tracked)]
        known = [o for v in values if isinstance(v, Optimizer) for o in _with_inner_ones(v)]
        self._seen.update(known)
        if optimizer in known or any(map(_may_hide_objects, values)):
            return
        held = {id(p) for v in values if isinstance(v, nn.Module) for p in v.parameters()}
        if not held.isdisjoint(map(id, parameters_of(optimizer))):
            warn_once(
                f"the {type(optimizer).__name__} that trains a tracked module is not tracked, so "
                "a resume loses its state. To replace an optimizer in the loop, keep it in a "
                "tracked dict"
            )

    def close(self) -> None:
        self._hook.remove()


def _with_inner_ones(optimizer: Optimizer) -> list[Optimizer]:
    found = [optimizer]
    for outer in found:
        for value in vars(outer).values():
            members = value if type(value) in (list, tuple) else [value]
            found += [m for m in members if isinstance(m, Optimizer) and m not in found]
    return found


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
        for path, value in _values(self._tracked):
            if isinstance(value, nn.Module):
                for name, parameter in value.named_parameters(path):
                    if _has_version(parameter):
                        state[f"the parameter '{name}'"] = version_of(parameter)
                for name, buffer in _non_persistent_buffers(value, path):
                    state[f"the non-persistent buffer '{name}'"] = buffer.detach().clone()
            elif isinstance(value, torch.Generator):
                state[f"the generator '{path}'"] = value.get_state()
            elif isinstance(value, torch.Tensor) and _has_version(value):
                state[f"the tensor '{path}'"] = version_of(value)
            elif isinstance(value, int | float | str):
                state[f"the value '{path}'"] = repr(value)  # A NaN is not equal to itself.
        return state

    def warn_of_changes(self) -> None:
        now = self._read()
        changed = (k for k, old in self._before.items() if k in now and differ(old, now[k]))
        if what := next(changed, None):
            warn_once(
                f"{what} changes in the loop over a step's shards, so it depends on which shards a "
                "worker runs. Change it after step.commit, or make it a persistent buffer"
            )


def _has_version(tensor: torch.Tensor) -> bool:
    return not nn.parameter.is_lazy(tensor) and not tensor.is_inference()


def _non_persistent_buffers(module: nn.Module, path: str) -> Iterator[tuple[str, torch.Tensor]]:
    for prefix, part in module.named_modules(prefix=path):
        for name in non_persistent_names(part):
            buffer = own_buffers(part).get(name)
            if buffer is not None and buffer.layout == torch.strided and not buffer.is_meta:
                yield join(prefix, name), buffer


def differ(old: Any, new: Any) -> bool:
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

    def __init__(self, optimizers: list[Optimizer]) -> None:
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
