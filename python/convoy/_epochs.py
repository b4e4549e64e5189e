"""``job.epochs`` and ``job.batches``: Python's side of the loop that resumes by itself."""

import json
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Generic, TypeVar

import torch

from . import _native
from ._loaders import batch_size_of
from ._nodes import pairs_of
from ._passes import Passes
from ._per_rank import PerRank
from ._restore import stage
from ._state_adapter import adapter_of
from ._state_kinds import parameters_of
from ._tracked import Tracked
from ._warn_once import warn_once

_T = TypeVar("_T")
_PASSES = "convoy.passes"


@dataclass(frozen=True)
class ActiveRange:
    """The loop that is running."""

    epochs: int
    """How many it has in all. Below 0: no end."""
    first_epoch: int
    """The epoch at which this process began: above 0 after a resume."""
    epoch: int
    batches: int
    """How many batches the running ``job.batches`` has finished."""


class Loop(Generic[_T]):
    """What a job's loops return. Only the ``for`` statement holds the generator, so it is closed at
    once on ``break`` or an exception, even where the script keeps this object."""

    def __init__(self, generate: Callable[[], Iterator[_T]]) -> None:
        self._generate = generate
        self._stepped: Iterator[_T] | None = None

    def __iter__(self) -> Iterator[_T]:
        stepped, self._stepped = self._stepped, None
        return stepped or self._generate()

    def __next__(self) -> _T:
        self._stepped = self._stepped or self._generate()
        return next(self._stepped)


def _warn_of_resized_loaders(stored: _native.Stored) -> None:
    if not stored.has_other_rank_count or stored.rank > 0 or stored.own is None:
        return
    place = (pairs_of(json.loads(stored.state)) or {}).get(_PASSES)
    passes = pairs_of(json.loads(stored.own)[place["per_rank"]]) if place else None
    if any("loader" in (pairs_of(each) or {}) for each in (passes or {}).values()):
        warn_once(
            "the loader's state was saved on another number of ranks, and Convoy cannot divide it "
            "anew. Each rank gets the state of the rank with its number, and a new rank gets none, "
            "so samples may be repeated or missed. Resume on the same number, or use job.steps "
            "with convoy.Streams"
        )


class EpochRun:
    """One run of ``job.epochs``. ``start`` makes the core's loop from a StateAdapter."""

    def __init__(
        self,
        tracked: Tracked,
        passes: Passes,
        start: Callable[[_native.StateAdapter], _native.EpochLoop],
    ) -> None:
        self._tracked, self._passes = tracked, passes
        _, optimizers, self._distributed = tracked.trainables()
        self._watches = {optimizer: _native.AccumulationWatch() for optimizer in optimizers}
        self._unprepared = set(self._watches)
        state = {**tracked, _PASSES: PerRank(passes)}
        adapter = adapter_of(state, tracked.baseline, is_tracked=True)

        def stage_and_warn(stored: _native.Stored) -> Callable[[], None]:
            _warn_of_resized_loaders(stored)
            return stage(state, stored, tracked.baseline, is_tracked=True)

        adapter.stage = stage_and_warn
        adapter.is_settled = self._is_settled
        adapter.flush = self._flush
        self.core = start(adapter)
        self._hooks = [o.register_step_post_hook(self._after_update) for o in self._watches]

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()
        self.core.close()
        self._tracked.baseline.note_end_of_loop(self._tracked)

    def batches(
        self,
        loader: Iterable[_T],
        interval: float | None,
        every: int | None,
        max_steps: int | None,
        *,
        is_nested: bool,
    ) -> Iterator[_T]:
        skip = self.core.begin_pass(interval, every, batch_size_of(loader), is_nested, max_steps)
        if skip is None:
            return
        iterator = self._passes.begin(self.core.pass_index, loader, skip, self.core.is_resuming)
        self.core.skipped()
        self.core.set_fetching(True)
        for batch in iterator:
            self.core.set_fetching(False)
            self.core.begin_batch()
            yield batch
            if not self.core.finish_batch():
                break
            self.core.set_fetching(True)
        self.core.set_fetching(False)

    def _after_update(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        self._watches[optimizer].note_update()
        if optimizer in self._unprepared:  # Only now does it have its state.
            self._unprepared.remove(optimizer)
            # Each call walks the whole state, and a script may have an optimizer per parameter.
            if (
                not self._unprepared
                or (len(self._watches) - len(self._unprepared)).bit_count() == 1
            ):
                self.core.prepare()

    def _flush(self) -> None:
        for optimizer in self._distributed:
            optimizer.flush()

    def _is_settled(self) -> bool:
        answers = [
            watch.is_settled(parameters_of(optimizer)) for optimizer, watch in self._watches.items()
        ]
        return all(answers)
