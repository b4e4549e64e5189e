"""Tells a buffer that the script made from one that training has put in its place."""

import weakref
from typing import Any

import torch
from torch import nn

from ._compat import own_buffers
from ._tensor_kinds import is_dense
from ._wrappers import submodules


class _Memory:
    """A tensor, and where its values lay when it was noted."""

    def __init__(self, tensor: torch.Tensor) -> None:
        # A weak reference to a dense tensor would make torch.utils.swap_tensors refuse it.
        self._dense = tensor if is_dense(tensor) else None
        self._owner: Any = weakref.ref(tensor.untyped_storage() if is_dense(tensor) else tensor)
        self._offset: Any = tensor.storage_offset() if is_dense(tensor) else 0

    def is_of(self, tensor: torch.Tensor) -> bool:
        """Whether it is the same dense tensor. Once it is not, the noted one is let go."""
        if self._dense is not tensor:
            self._dense = None
        return self._dense is not None

    def holds(self, tensor: torch.Tensor) -> bool:
        return self._owner() is tensor or (
            is_dense(tensor)
            and self._owner() is tensor.untyped_storage()
            and self._offset == tensor.storage_offset()
        )


_Notes = weakref.WeakKeyDictionary[nn.Module, dict[str, _Memory]]


def _buffers_in(module: nn.Module) -> list[tuple[nn.Module, str, torch.Tensor]]:
    return [
        (part, name, buffer)
        for _, part in submodules(module)
        for name, buffer in own_buffers(part).items()
        if buffer is not None
    ]


class FirstBuffers:
    """A load must not write a replaced buffer into the first one's memory, which the script may
    share with a constant, a parameter or another buffer."""

    def __init__(self) -> None:
        self._first: _Notes = weakref.WeakKeyDictionary()
        self._at_end_of_loop: _Notes = weakref.WeakKeyDictionary()

    def note(self, module: nn.Module) -> None:
        """A buffer that the script has set between two loops is a first one too."""
        for part, name, buffer in _buffers_in(module):
            first = self._first.setdefault(part, {})
            last = self._at_end_of_loop.get(part, {}).pop(name, None)
            if name not in first or (last is not None and not last.holds(buffer)):
                first[name] = _Memory(buffer)

    def note_end_of_loop(self, module: nn.Module) -> None:
        for part, name, buffer in _buffers_in(module):
            self._at_end_of_loop.setdefault(part, {})[name] = _Memory(buffer)

    def is_replaced(self, part: nn.Module, name: str) -> bool:
        first, buffer = self._first.get(part, {}).get(name), own_buffers(part)[name]
        return first is not None and buffer is not None and not first.holds(buffer)

    def is_same_object(self, part: nn.Module, name: str) -> bool:
        """It still is after ``buffer.data = ...``, which the script's own references follow."""
        first = self._first.get(part, {}).get(name)
        return first is not None and first.is_of(own_buffers(part)[name])
