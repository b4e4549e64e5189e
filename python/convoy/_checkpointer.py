"""Saving and loading by hand."""

import os
import weakref
from collections.abc import MutableMapping
from typing import Any

import torch.distributed as dist

from . import _native
from ._baseline import Baseline
from ._job import default_group
from ._state_adapter import adapter_of
from ._state_kinds import check_names


class Checkpointer:
    """Saves a state, blocking only for a copy in memory, and loads the newest intact checkpoint.

    A state is a dict of tensors, plain values, and objects with ``state_dict`` and
    ``load_state_dict``. What the ranks have alike is written once, and what differs for each rank.
    Where their keys or shapes differ, it must be in a :class:`PerRank`. All ranks call ``save``,
    ``load`` and ``prepare`` together.

    Args:
        directory: A local path, or an s3://, hdfs:// or webhdfs:// URL.
        keep: How many checkpoints stay. Older ones are deleted after each save.
        memory_limit: The bytes that this rank's two snapshots may take. By default the ranks of a
            machine share half of its free memory.
        process_group: The ranks that save together; by default the job's.
    """

    def __init__(
        self,
        directory: str | os.PathLike[str],
        *,
        keep: int = 3,
        memory_limit: int | None = None,
        process_group: dist.ProcessGroup | None = None,
    ) -> None:
        if memory_limit is not None and memory_limit < 0:
            raise ValueError(f"memory_limit must be 0 or more bytes, not {memory_limit}")
        if process_group is None and (dist.is_initialized() or _native.Placement().world_size > 1):
            process_group = default_group()
        self._core = _native.Checkpoints(os.fspath(directory), keep, memory_limit, process_group)
        self._baseline = Baseline()
        weakref.finalize(self, self._core.close)  # Also when the program ends.

    def save(self, step: int, state: MutableMapping[str, Any]) -> None:
        """Returns once the state is copied. Also raises if an earlier save could not be stored."""
        if isinstance(step, bool) or not hasattr(step, "__index__"):
            raise ValueError(f"the step must be a whole number, not {step!r}")
        self._core.save(step.__index__(), self._adapter(state))

    def wait(self) -> None:
        """Returns once the last save is committed, or raises the error that prevented that."""
        self._core.wait()

    def load(self, state: MutableMapping[str, Any], *, step: int | None = None) -> int | None:
        """Fills ``state`` and returns the step, or None where there is no checkpoint.

        Tensors and objects are filled in place, and plain values are replaced. An empty ``state``
        gets all that was saved. On a mismatch this raises, and has changed nothing.
        """
        return self._core.load(self._adapter(state), step)

    def prepare(self, state: MutableMapping[str, Any]) -> None:
        """Readies memory in the background, so that the first save is as quick as the later ones.

        Call it once the optimizer has made its first step, and so has its state.
        """
        self._core.prepare(self._adapter(state))

    def close(self) -> None:
        """Waits for the last save, and releases the directory for other jobs."""
        try:
            self.wait()
        finally:
            self._core.close()

    def __enter__(self) -> "Checkpointer":
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self.close() if kind is None else self._core.close()

    def __repr__(self) -> str:
        return f"Checkpointer({self._core.url!r})"

    def _adapter(self, state: MutableMapping[str, Any]) -> _native.StateAdapter:
        if not isinstance(state, MutableMapping):
            raise ValueError(f"the state must be a dict, not {type(state).__name__}")
        check_names(state)
        return adapter_of(state, self._baseline, is_tracked=False)
