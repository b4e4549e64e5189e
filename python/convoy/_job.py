"""Joining a job."""

import atexit
import os
import sys
import traceback
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, contextmanager, nullcontext
from datetime import timedelta
from types import TracebackType
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from . import _backend, _native
from ._accelerate import warn_if_unaware_of_workers
from ._device_backends import register_for_steps
from ._epochs import ActiveRange, EpochRun, Loop
from ._loader_signals import protect_loaders
from ._loop_rules import LeftoverWatch, OptimizerWatch, warn_of_untracked_parameters
from ._observed import count_updates, log_values
from ._passes import Passes
from ._shards import Collate, ShardLoader, seed_python
from ._state_adapter import adapter_of, announce_updates
from ._steps import Step, StepRun
from ._stream_loader import StreamLoader
from ._streams import Streams
from ._tracked import Tracked

_T = TypeVar("_T")

_REDUCTIONS = {
    "sum": dist.ReduceOp.SUM,
    "mean": dist.ReduceOp.AVG,
    "product": dist.ReduceOp.PRODUCT,
    "min": dist.ReduceOp.MIN,
    "max": dist.ReduceOp.MAX,
}


class Job:
    """A worker's place in its job. :func:`init` returns it."""

    def __init__(self, core: _native.JobCore) -> None:
        self._core = core
        self._tracked = Tracked()
        self._passes = Passes()
        self._epochs: EpochRun | None = None
        self._has_set_determinism = False

    @property
    def rank(self) -> int:
        """From ``steps`` on, this and ``world_size`` follow the team."""
        return self._core.rank

    @property
    def world_size(self) -> int:
        return self._core.world_size

    @property
    def local_rank(self) -> int:
        return self._core.local_rank

    @property
    def device(self) -> torch.device:
        return self._core.device

    @property
    def process_group(self) -> dist.ProcessGroup:
        return default_group()

    def all_reduce(self, tensor: torch.Tensor, op: str = "sum") -> torch.Tensor:
        """Reduces ``tensor`` over all ranks, in place, and returns it.

        ``op`` is "sum", "mean", "product", "min" or "max". From ``steps`` on, this and ``barrier``
        work on the team, and raise :class:`TeamChanged` if that loses a worker.
        """
        if op not in _REDUCTIONS:
            raise ValueError(f"op must be one of {', '.join(_REDUCTIONS)}, not {op!r}")
        self._core.all_reduce(tensor.detach(), dist.ReduceOp(_REDUCTIONS[op]))
        return tensor

    def barrier(self) -> None:
        """With parameter servers, it does not wait for trainers that have finished or died."""
        self._core.barrier()

    def log(self, /, **values: float | torch.Tensor) -> None:
        """Adds numbers, or tensors of one element, to the job's curves and metrics.

        Each point is a mean over a moment's calls on all ranks that make them.
        """
        log_values(self._core, values)

    @property
    def is_server(self) -> bool:
        """Whether this process is a parameter server. Each is rank 0 of 1, and no trainer."""
        return self._core.is_server

    def run_server(self, *, memory_limit: int | None = None) -> None:
        """Serves the trainers' tables, and returns once the last trainer has finished.

        The tables may take ``memory_limit`` bytes, and in any case stop short of the machine's.
        """
        if memory_limit is not None and memory_limit < 0:
            raise ValueError(f"memory_limit must be 0 or more bytes, not {memory_limit}")
        _native.run_server(memory_limit)

    @property
    def checkpoint_dir(self) -> str | None:
        return self._core.policy.directory or None

    @property
    def active_range(self) -> ActiveRange | None:
        """The loop that is running, or None."""
        return None if (numbers := self._core.active_range) is None else ActiveRange(*numbers)

    def track(self, **objects: Any) -> None:
        """Adds to what the loops save and restore, and fill in place on a resume.

        Takes modules, optimizers, anything with ``state_dict`` and ``load_state_dict``, tensors,
        generators, dicts and lists, and what Accelerate has prepared. The loops add the random
        generators themselves.
        """
        self._core.check_can_track()
        warn_if_unaware_of_workers(self.world_size)
        self._tracked.add(objects)

    def save(self, name: str = "") -> None:
        """Saves once the running step, batch or epoch is over, and waits for that.

        All workers call it, inside a loop. With a name, the checkpoint stays until another takes
        that name, and ``step.roll_back`` can go back to it.
        """
        self._core.request_save(name)

    def stop(self) -> None:
        """Like ``save``, and then ends the loop for good, as for early stopping."""
        self._core.request_stop()

    def epochs(self, n: int, *, save_interval: float | None = None) -> Iterable[int]:
        """The epochs below ``n`` that are still to do. A negative ``n`` means no end.

        It loads the newest checkpoint, and saves after an epoch once ``save_interval`` seconds have
        passed, and after the last. On SIGTERM all ranks save after the same epoch or batch, and
        raise SystemExit. Without a checkpoint directory it only counts.
        """
        if isinstance(n, bool) or not hasattr(n, "__index__"):
            raise ValueError(f"the number of epochs must be a whole number, not {n!r}")

        def generate() -> Iterator[int]:
            saved = self._tracked.trainables().optimizers if self.checkpoint_dir else []
            with self._epoch_run(n, save_interval) as run, closing(LeftoverWatch(saved)) as watch:
                for epoch in iter(run.core.next_epoch, None):
                    yield epoch
                    if run.core.pass_index < 0:  # Under job.batches the core puts the save off.
                        watch.warn_of_leftovers()

        return Loop(generate)

    def batches(
        self,
        loader: Iterable[_T],
        *,
        save_interval: float | None = None,
        save_every: int | None = None,
        max_steps: int | None = None,
    ) -> Iterable[_T]:
        """Returns a loader's remaining batches. All ranks must have the same number of batches.

        It saves between them, every ``save_interval`` seconds and every ``save_every`` batches.
        Outside ``epochs`` it is a loop of one epoch. After ``max_steps`` batches, over all epochs,
        it saves and ends the loop.
        """
        limits = save_interval, save_every, _whole("max_steps", max_steps)

        def generate() -> Iterator[_T]:
            if self._epochs is not None:
                yield from self._epochs.batches(loader, *limits, is_nested=True)
                return
            with self._epoch_run(1, None) as run:
                for _ in iter(run.core.next_epoch, None):
                    yield from run.batches(loader, *limits, is_nested=False)

        return Loop(generate)

    def steps(
        self,
        dataset: Any,
        *,
        batch: int | Mapping[int, int],
        shards: int,
        epochs: int = 1,
        seed: int = 0,
        shuffle: bool = True,
        collate_fn: Collate | None = None,
        loader_workers: int = 0,
        threads: int = 1,
        save_interval: float | None = None,
        deterministic: bool = True,
        max_steps: int | None = None,
        drop_last: bool = False,
        even_shards: bool = False,
        skip_non_finite: bool = True,
        max_skipped_in_a_row: int = 10,
    ) -> Iterable[Step]:
        """A loop that survives failures, with bit-identical results on any number of workers.

        Args:
            dataset: Anything with a length and items by index, or :class:`Streams`.
            batch: Samples a step, over all workers. An epoch's last batch may be short. A dict
                gives the size from each of its steps on, as in ``{0: 64, 1000: 256}``.
            shards: Into how many parts each batch is cut. That many workers can share it.
            epochs: Below 0: no end.
            seed: The order of the samples and all random numbers in the loop follow from it.
            shuffle: Whether each epoch has an order of its own. Streams keep their own order.
            collate_fn: Makes a shard of a list of samples. By default torch's.
            loader_workers: Processes that load ahead.
            threads: Of each worker, inside the loop.
            save_interval: The seconds between saves; by default the job's.
            deterministic: False lets an accelerator use its fastest kernels, whose bits differ
                from run to run.
            max_steps: The loop ends, and saves, once it has made this many steps. A later run may
                raise it.
            drop_last: Leaves out an epoch's short last batch, or each stream's short last shard.
            even_shards: Cuts a short batch evenly, and not into full shards and a rest.
            skip_non_finite: A step whose loss or gradients are not finite makes no update.
            max_skipped_in_a_row: One more such step in a row is an error.
        """
        is_stream = isinstance(dataset, torch.utils.data.IterableDataset)
        if not isinstance(dataset, Streams) and (is_stream or not hasattr(dataset, "__len__")):
            raise ValueError(
                "job.steps needs a dataset with a length. For a stream, give it "
                "convoy.Streams(lambda index, count: ...)"
            )
        if callable(batch) or (isinstance(batch, Mapping) and 0 not in batch):
            raise ValueError("job.steps: batch is a number, or a dict such as {0: 64, 1000: 256}")
        schedule = dict(batch) if isinstance(batch, Mapping) else {0: batch}
        samples = None if isinstance(dataset, Streams) else len(dataset)
        plan = _native.DataPlan(
            samples, schedule.pop(0), shards, seed, shuffle, schedule, drop_last, even_shards
        )
        limits = _whole("max_steps", max_steps), skip_non_finite, max_skipped_in_a_row
        options = _native.StepOptions(plan, epochs, threads, deterministic, save_interval, *limits)
        if loader_workers < 0:
            raise ValueError("job.steps: loader_workers must be 0 or more")

        def start(
            parameters: list[torch.Tensor],
            buffers: Any,
            set_buffer: Any,
            sharding: _native.Sharding | None,
        ) -> _native.StepLoop:
            adapter = adapter_of(self._tracked, self._tracked.baseline, is_tracked=True)
            register_for_steps(self.device)
            self._has_set_determinism = deterministic and self.device.type != "cpu"
            return self._core.begin_steps(
                options, adapter, parameters, buffers, set_buffer, seed_python, sharding
            )

        def generate() -> Iterator[Step]:
            kind = ShardLoader if samples is not None else StreamLoader
            loader = kind(dataset, plan, collate_fn, loader_workers)
            with closing(StepRun(self._tracked, loader, start)) as run:
                yield from run.steps()

        return Loop(generate)

    @contextmanager
    def _epoch_run(
        self,
        epochs: int,
        interval: float | None,
        passes: Passes | None = None,
        *,
        restores_when_finished: bool = False,
    ) -> Iterator[EpochRun]:
        if self.checkpoint_dir:
            warn_of_untracked_parameters(self._tracked)
        default_group()
        self._epochs = run = EpochRun(
            self._tracked,
            passes or self._passes,
            lambda adapter: self._core.begin_epochs(
                epochs, interval, adapter, restores_when_finished
            ),
        )
        try:
            with closing(OptimizerWatch(self._tracked)) if self.checkpoint_dir else nullcontext():
                yield run
        finally:
            self._epochs = None
            run.close()

    def __repr__(self) -> str:
        return f"Job(rank={self.rank}, world_size={self.world_size}, device='{self.device}')"


_job: Job | None = None


def init(
    *,
    timeout: float | timedelta = 1800.0,
    device: str | torch.device | None = None,
    checkpoint_dir: str | os.PathLike[str] | None = None,
    save_interval: float | None = None,
    keep: int | None = None,
    preempt_signal: int | str | None = None,
    snapshot_budget: float | None = None,
    keep_every: int | None = None,
    keep_best: str | None = None,
    keep_best_mode: str = "min",
) -> Job:
    """Joins the job that the launcher's variables describe, or else runs as rank 0 of 1.

    It sets up torch.distributed's default group on the backend "convoy", unless there is one.
    Later calls return the same job, and heed only a ``checkpoint_dir`` and the arguments after it.

    Args:
        timeout: How long, in seconds, the ranks wait for each other, at the start and in every
            collective.
        device: By default this worker's accelerator, or the CPU where there is none.
        checkpoint_dir: Where the job's loops save: a local path or a URL. By default the
            launcher's, if it has one.
        save_interval: The seconds between saves. By default the launcher's, or 300.
        keep: How many checkpoints stay. By default 3.
        preempt_signal: A signal on which the job saves and stops, as it does on SIGTERM.
        snapshot_budget: The share of the time that snapshots in memory may take. By default the
            launcher's, or 0.02. 0 turns them off.
        keep_every: Every step that is a multiple of this is saved, and stays for good.
        keep_best: The name of a number in ``job.log``. Each time it improves, a checkpoint is
            saved, and stays as "best".
        keep_best_mode: "min" or "max".
    """
    global _job
    if _job is not None and dist.is_initialized() and checkpoint_dir is None:
        return _job
    policy = _native.SavePolicy(
        os.fspath(checkpoint_dir or ""),
        save_interval,
        keep,
        _signal_number(preempt_signal),
        snapshot_budget,
        _whole("keep_every", keep_every),
        keep_best or "",
        keep_best_mode,
    )
    protect_loaders(policy.signals)
    if _job is not None and dist.is_initialized():
        _job._core.policy = policy
        return _job
    placement = _native.Placement()
    chosen = _native.take_device(placement, None if device is None else torch.device(device))
    limit = timeout if isinstance(timeout, timedelta) else timedelta(seconds=timeout)
    if not dist.is_initialized():
        dist.init_process_group(
            _backend.NAME,
            store=_native.open_store(placement, limit, _backend.had_default_group()),
            rank=placement.rank,
            world_size=placement.world_size,
            timeout=limit,
        )
        atexit.register(_leave)
    if _job is None:
        _report_uncaught_exceptions()
        atexit.register(_warn_of_unsaved_steps)
        count_updates()
        announce_updates()
    # After a destroyed group the core stays, so that the script's loops keep their order.
    _job = Job(_native.JobCore(lambda: dist.group.WORLD) if _job is None else _job._core)
    _job._core.policy = policy
    _job._core.join(chosen, limit)
    return _job


def default_group() -> dist.ProcessGroup:
    """Joins first if need be: a worker must never train alone because it forgot to."""
    if not dist.is_initialized():
        init()
    group = dist.group.WORLD
    assert group is not None
    return group


def _whole(name: str, number: Any) -> int | None:
    """Takes 1e5 too."""
    if number is not None and (isinstance(number, str) or not float(number).is_integer()):
        raise ValueError(f"{name} must be a whole number, not {number!r}")
    return None if number is None else int(number)


def _signal_number(signal: int | str | None) -> int | None:
    if not isinstance(signal, str):
        return signal
    if (number := _native.catchable_signal(signal)) is None:
        raise ValueError(f"preempt_signal must be a signal that can be caught, not {signal!r}")
    return number


def _has_raised() -> bool:
    """Whether the script is exiting with an uncaught exception."""
    return hasattr(sys, "last_value") and not hasattr(sys, "ps1")


def _warn_of_unsaved_steps() -> None:
    if _job is not None and not _has_raised():
        _job._core.warn_of_unsaved_steps()


def _leave() -> None:
    _native.leave_servers(_has_raised())
    if _job is not None:
        _job._core.leave()
    if dist.is_initialized():
        dist.destroy_process_group()


def _advice_on(error: BaseException) -> str:
    """Torch's own message blames the script for turning determinism on."""
    operator, found, _ = str(error).partition(" does not have a deterministic implementation")
    if not found or _job is None or not _job._has_set_determinism:
        return ""
    return (
        f"job.steps cannot keep the same bits, because of {operator}. Replace that operator, or "
        "give job.steps deterministic=False"
    )


def _report_uncaught_exceptions() -> None:
    """Tells the launcher of a failure before the peers can notice it."""
    previous = sys.excepthook

    def report(
        kind: type[BaseException], error: BaseException, stack: TracebackType | None
    ) -> None:
        text = "".join(traceback.format_exception(kind, error, stack))
        advice = _advice_on(error)
        _native.report_failing((text + advice).encode(errors="replace"))
        previous(kind, error, stack)
        if advice:
            _native.notify(advice)

    sys.excepthook = report
