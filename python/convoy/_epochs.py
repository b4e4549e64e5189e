"""``job.epochs`` and ``job.batches``: Python's side of the loop that resumes by itself."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import torch
from torch.utils.data import DataLoader, IterableDataset

from . import _native
from ._front import front_of
from ._per_rank import PerRank
from ._state_kinds import is_stateful
from ._tracked import Tracked

_T = TypeVar("_T")


@dataclass(frozen=True)
class ActiveRange:
    """The loop that is running."""

    epochs: int
    """How many it has in all. Below 0: no end."""
    first_epoch: int
    """Of this process: above 0 after a resume."""
    epoch: int
    batches: int
    """That are over, of the running ``job.batches``."""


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


class EpochRun:
    """One run of ``job.epochs``. ``start`` makes the core's loop over a front."""

    def __init__(
        self, tracked: Tracked, start: Callable[[_native.Front], _native.EpochLoop]
    ) -> None:
        self._passes = _Passes()
        self._optimizers = tracked.optimizers()
        self._updated = False
        self._unprepared = {id(optimizer) for optimizer in self._optimizers}
        state = {**tracked, "convoy.passes": PerRank(self._passes)}
        front = front_of(state, refuse_extras=True)
        front.is_settled = self._is_settled
        self.core = start(front)
        self._hooks = [o.register_step_post_hook(self._after_update) for o in self._optimizers]

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()
        self.core.close()

    def describe(self) -> ActiveRange:
        core = self.core
        return ActiveRange(core.epochs, core.first_epoch, core.epoch, core.batches)

    def batches(
        self, loader: Iterable[_T], interval: float | None, every: int | None
    ) -> Iterator[_T]:
        skip = self.core.begin_pass(interval, every)
        if skip is None:
            return
        iterator = self._passes.begin(self.core.pass_index, loader, skip, self.core.is_resuming)
        self.core.skipped()
        for batch in iterator:
            yield batch
            self.core.finish_batch()

    def _after_update(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        self._updated = True
        if id(optimizer) in self._unprepared:  # Only now does it have its state.
            self._unprepared.remove(id(optimizer))
            self.core.prepare()

    def _is_settled(self) -> bool:
        updated, self._updated = self._updated, False
        groups = (group for optimizer in self._optimizers for group in optimizer.param_groups)
        return updated or all(p.grad is None for group in groups for p in group["params"])


class _Passes:
    """What the loaders themselves remember, by their place in an epoch."""

    def __init__(self) -> None:
        self._live: dict[int, tuple[Any, dict[str, Any]]] = {}
        self._loaded: dict[int, dict[str, Any]] = {}
        self._running = -1

    def state_dict(self) -> dict[int, dict[str, Any]]:
        state = dict(self._loaded)
        for index, (loader, at_start) in self._live.items():
            state[index] = {**at_start, "now": [g.get_state() for g in _generators(loader)]}
            if is_stateful(loader) and index == self._running:
                state[index]["loader"] = loader.state_dict()
        return state

    def load_state_dict(self, state: dict[int, dict[str, Any]]) -> None:
        self._loaded = state

    def begin(self, index: int, loader: Any, skip: int, is_resuming: bool) -> Iterator[Any]:
        saved = self._loaded.pop(index, None)
        generators = _generators(loader)
        if saved is not None:
            if saved["reused"] or not is_resuming:
                _start_persistent_workers(loader)
            _set_states(generators, saved["start" if is_resuming else "now"])
        reused = getattr(loader, "_iterator", None) is not None
        self._live[index] = loader, {"start": [g.get_state() for g in generators], "reused": reused}
        self._running = index
        if saved is not None and is_resuming and "loader" in saved:
            loader.load_state_dict(saved["loader"])
            skip = 0
        iterator: Iterator[Any] = iter(loader)
        _skip(loader, iterator, skip)
        if saved is not None and is_resuming:
            _set_states(generators, saved["now"])
        return iterator


def _generators(loader: Any) -> list[torch.Generator]:
    samplers = [getattr(loader, name, None) for name in ("sampler", "batch_sampler")]
    owners = [loader, *samplers, getattr(samplers[1], "sampler", None)]
    found = (getattr(owner, "generator", None) for owner in owners)
    return list({id(g): g for g in found if isinstance(g, torch.Generator)}.values())


def _set_states(generators: list[torch.Generator], states: list[torch.Tensor]) -> None:
    for generator, state in zip(generators, states, strict=False):
        generator.set_state(state)


def _start_persistent_workers(loader: Any) -> None:
    """Only a loader's first iterator draws a seed for its workers, ahead of the shuffle's."""
    if getattr(loader, "persistent_workers", False) and loader._iterator is None:
        with torch.random.fork_rng(devices=[]):
            iter(loader)


def _skip(loader: Any, iterator: Iterator[Any], count: int) -> None:
    """Workers and iterable datasets have state of their own, which only a replay brings back."""
    is_plain = type(loader) is DataLoader and loader.num_workers == 0
    if is_plain and not isinstance(loader.dataset, IterableDataset):
        iterator = iterator._sampler_iter  # type: ignore[attr-defined]
    next(itertools.islice(iterator, count, count), None)
