"""The data loaders that Hugging Face's Accelerate has prepared. Nothing here imports Accelerate.

Such a loader wraps a DataLoader, and fetches a batch ahead to know the last one. It pads a short
last batch with samples of the first, so a resumed pass has to show it the first batch again.
"""

import sys
from collections.abc import Callable, Iterator
from typing import Any

from ._cursor import Reader
from ._loaders import StandIn, note_loader, restore_loader
from ._warn_once import warn_once


def warn_if_unaware_of_workers(workers: int) -> None:
    """Without an accelerator, Accelerate ignores the launcher unless it is told to use the CPU."""
    state = sys.modules.get("accelerate.state")
    if workers > 1 and state and state.is_initialized() and state.PartialState().num_processes == 1:
        warn_once(
            f"the job has {workers} workers, but Accelerate takes each for a job of its own, and "
            "averages no gradients. Give Accelerator cpu=True, or TrainingArguments use_cpu=True"
        )


def is_prepared(loader: Any) -> bool:
    return type(loader).__module__.startswith("accelerate.") and hasattr(loader, "base_dataloader")


class PreparedLoaderState:
    """What decides the order of a prepared loader's next pass."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def state_dict(self) -> dict[str, Any]:
        generator = getattr(self._loader, "synchronized_generator", None)
        return {
            "epoch": getattr(self._loader, "iteration", 0),
            "generator": None if generator is None else generator.get_state(),
            "seed": getattr(self._sampler(), "initial_seed", None),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        # A script that calls set_epoch itself may count in its own way.
        if state["epoch"] and getattr(self._loader, "iteration", None) == 0:
            self._loader.set_epoch(state["epoch"])
        generator = getattr(self._loader, "synchronized_generator", None)
        if generator is not None and state["generator"] is not None:
            generator.set_state(state["generator"])
        if state["seed"] is not None and hasattr(self._sampler(), "initial_seed"):
            self._sampler().initial_seed = state["seed"]

    def _sampler(self) -> Any:
        batches = self._loader.batch_sampler
        return getattr(getattr(batches, "batch_sampler", batches), "sampler", None)


class TrackedLoader(PreparedLoaderState):
    """A prepared loader that the script has given to ``job.track``."""

    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), **note_loader(self._loader)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if "reused" not in state:  # Older checkpoints have a stateful loader's own state.
            self._loader.load_state_dict(state)
            return
        restore_loader(self._loader, state)
        super().load_state_dict(state)


def read_prepared(
    loader: Any, skip: int, notes: Any, follow: Callable[[Reader, int], Iterator[Any]]
) -> Iterator[Any]:
    """Returns an iterator at batch ``skip``. ``notes`` are those of the saved pass, or None.
    ``follow`` makes the iterator of the DataLoader inside."""
    inner, order = loader.base_dataloader, PreparedLoaderState(loader)
    if notes is not None:
        order.load_state_dict(notes)
    # A dispatcher reads all ranks' batches on rank 0.
    dispatches = type(loader).__name__ == "DataLoaderDispatcher"
    reads_one = not dispatches or loader.split_batches or getattr(loader, "submesh_tp", None)
    group = 1 if reads_one else loader.state.num_processes
    is_read_here = not dispatches or loader.state.process_index == 0
    reader = Reader(inner, True, group, repeats_first=True, notes=order.state_dict)

    def iterate_inner() -> Iterator[Any]:
        loader.base_dataloader = inner
        return follow(reader, skip if is_read_here else 0)

    def batches() -> Iterator[Any]:
        loader.base_dataloader = StandIn(inner, iterate_inner)
        try:
            yield from loader
        finally:
            loader.base_dataloader = inner

    iterator = batches()
    if skip > 0:
        next(iterator, None)
    return iterator
