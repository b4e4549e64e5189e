"""The persistent buffers of the modules that ``job.steps`` trains."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

from ._compat import non_persistent_names, own_buffers
from ._loop_rules import differ
from ._state_kinds import join
from ._tensor_kinds import is_dense
from ._warn_once import warn_once


class _Place(NamedTuple):
    """A module may replace a buffer, so its place is kept, not the tensor."""

    registry: dict[str, Any]
    name: str
    path: str


_Key = tuple[int, str]


class StepBuffers:
    """Gives the core the buffers that it keeps equal on all workers, and watches the others.

    The core knows buffers by index, so all workers must list the same ones. One that appears later
    may be a cache that only some workers have made. It is left out, and no shard may change it.
    """

    def __init__(self, modules: list[nn.Module]) -> None:
        self._modules = modules
        self._late: dict[_Key, torch.Tensor] = {}
        self.list_again()

    def list_again(self) -> None:
        self._listed = dict(self._present())
        self._places = list(self._listed.values())

    def get(self) -> list[torch.Tensor]:
        for registry, name, path in self._places:
            if name not in registry or registry[name] is None:
                raise ValueError(
                    f"job.steps: the buffer '{path}' was removed or set to None in the loop. "
                    "Keep a tensor in it, or register it with persistent=False"
                )
        return [registry[name] for registry, name, _ in self._places]

    def set(self, index: int, buffer: torch.Tensor) -> None:
        registry, name, _ = self._places[index]
        kind = type(registry[name])
        registry[name] = buffer if type(buffer) is kind else buffer.as_subclass(kind)

    def begin_shards(self) -> None:
        self._late = {key: buffer.detach().clone() for key, _, buffer in self._late_ones()}

    def end_shards(self) -> None:
        before, self._late = self._late, {}
        for key, path, buffer in self._late_ones():
            if key not in before or before[key].shape != buffer.shape:
                warn_once(
                    f"the buffer '{path}' is made in the loop over a step's shards, so each worker "
                    "makes its own. If its values depend on the data, make it before the loop"
                )
            elif differ(before[key], buffer):
                raise ValueError(
                    f"job.steps: a shard has changed the buffer '{path}', which was missing or "
                    "None when the loop began. Give it a tensor before the loop"
                )

    def _late_ones(self) -> Iterator[tuple[_Key, str, torch.Tensor]]:
        for key, (registry, name, path) in self._present():
            if key not in self._listed and is_dense(registry[name]):
                yield key, path, registry[name]

    def _present(self) -> Iterator[tuple[_Key, _Place]]:
        for module in self._modules:
            for prefix, part in module.named_modules():
                registry = own_buffers(part)
                for name, buffer in registry.items():
                    if buffer is not None and name not in non_persistent_names(part):
                        yield (id(registry), name), _Place(registry, name, join(prefix, name))
