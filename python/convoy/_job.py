"""Joining a job."""

import atexit
import os
import sys
import traceback
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager, nullcontext
from datetime import timedelta
from types import TracebackType
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from . import _backend, _native
from ._epochs import ActiveRange, EpochRun, Loop
from ._loader_signals import protect_loaders
from ._loop_rules import LeftoverWatch, OptimizerWatch, warn_of_untracked_parameters
from ._observed import count_updates, log_values
from ._passes import Passes
from ._shards import Collate, ShardLoader, seed_python
from ._state_adapter import adapter_of
from ._steps import Step, StepRun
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

    def __init__(
        self,
        placement: _native.Placement,
        device: torch.device,
        timeout: timedelta,
        policy: _native.SavePolicy,
    ) -> None:
        self._local_rank = placement.local_rank
        self._joins_as = placement.joins_as
        self._is_server = placement.is_server
        self._timeout = timeout
        self._membership: _native.GroupMembership | None = None
        self._device = device
        self._policy = policy
        self._tracked = Tracked()
        self._passes = Passes()
        self._checkpoints: _native.Checkpoints | None = None
        self._loops_begun = 0
        self._run: EpochRun | StepRun | None = None

    @property
    def rank(self) -> int:
        """From ``steps`` on, this and ``world_size`` follow the team."""
        if self._membership is not None:
            return self._membership.rank
        return self._joins_as[0] if self._joins_as else dist.get_rank()

    @property
    def world_size(self) -> int:
        if self._membership is not None:
            return self._membership.size
        return self._joins_as[1] if self._joins_as else dist.get_world_size()

    @property
    def local_rank(self) -> int:
        return self._local_rank

    @property
    def device(self) -> torch.device:
        return self._device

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
        if self._membership is not None:
            self._membership.all_reduce(tensor.detach(), op)
        else:
            _native.meet_at_servers()
            dist.all_reduce(tensor.detach(), _REDUCTIONS[op])
        return tensor

    def barrier(self) -> None:
        """With parameter servers, it does not wait for trainers that have finished or died."""
        if self._membership is not None:
            self.all_reduce(torch.zeros(1))
        elif not _native.meet_at_servers():
            dist.barrier()

    def log(self, /, **values: float | torch.Tensor) -> None:
        """Adds numbers, or tensors of one element, to the job's curves and metrics.

        Each point is a mean over a moment's calls on all ranks that make them.
        """
        log_values(values)

    @property
    def is_server(self) -> bool:
        """Whether this process is a parameter server. Each is rank 0 of 1, and no trainer."""
        return self._is_server

    def run_server(self, *, memory_limit: int | None = None) -> None:
        """Serves the trainers' tables, and returns once the last trainer has finished.

        The tables may take ``memory_limit`` bytes, and in any case stop short of the machine's.
        """
        if memory_limit is not None and memory_limit < 0:
            raise ValueError(f"memory_limit must be 0 or more bytes, not {memory_limit}")
        _native.run_server(memory_limit)

    @property
    def checkpoint_dir(self) -> str | None:
        return self._policy.directory or None

    @property
    def active_range(self) -> ActiveRange | None:
        """The loop that is running, or None."""
        return None if self._run is None else self._run.describe()

    def track(self, **objects: Any) -> None:
        """Adds to what the loops save and restore, and fill in place on a resume.

        Takes modules, optimizers, anything with ``state_dict`` and ``load_state_dict``, tensors,
        generators, and dicts and lists. The loops add the random generators themselves.
        """
        if self.active_range is not None:
            raise ValueError(
                "job.track must come before the loop, which has already loaded the state"
            )
        self._tracked.add(objects)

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
    ) -> Iterable[_T]:
        """A loader's batches that are still to do. All ranks need as many.

        It saves between them, every ``save_interval`` seconds and every ``save_every`` batches.
        Outside ``epochs`` it is a loop of one epoch.
        """

        def generate() -> Iterator[_T]:
            if isinstance(self._run, EpochRun):
                yield from self._run.batches(loader, save_interval, save_every)
                return
            with self._epoch_run(1, None) as run:
                for _ in iter(run.core.next_epoch, None):
                    yield from run.batches(loader, save_interval, save_every)

        return Loop(generate)

    def steps(
        self,
        dataset: Any,
        *,
        batch: int,
        shards: int,
        epochs: int = 1,
        seed: int = 0,
        shuffle: bool = True,
        collate_fn: Collate | None = None,
        loader_workers: int = 0,
        threads: int = 1,
        save_interval: float | None = None,
    ) -> Iterable[Step]:
        """Training that outlives failures, and ends with the same bits on any number of workers.

        Args:
            dataset: Anything with a length and items by index.
            batch: Samples a step, over all workers. An epoch's last batch may be short.
            shards: Into how many parts each batch is cut. That many workers can share it.
            epochs: Below 0: no end.
            seed: The order of the samples and all random numbers in the loop follow from it.
            shuffle: Whether each epoch has an order of its own.
            collate_fn: Makes a shard of a list of samples. By default torch's.
            loader_workers: Processes that load ahead.
            threads: Of each worker, inside the loop.
            save_interval: The seconds between saves; by default the job's.
        """
        if not hasattr(dataset, "__len__") or isinstance(dataset, torch.utils.data.IterableDataset):
            raise ValueError(
                "job.steps needs a dataset with a length. For a stream, use job.batches"
            )
        plan = _native.DataPlan(len(dataset), batch, shards, seed, shuffle)
        if loader_workers < 0:
            raise ValueError("job.steps: loader_workers must be 0 or more")

        def start(parameters: list[torch.Tensor], buffers: Any) -> _native.StepLoop:
            index = self._begin_loop()
            self._membership = self._membership or _native.GroupMembership(
                default_group(), self._device, self._timeout
            )
            adapter = adapter_of(self._tracked, self._tracked.baseline, is_tracked=True)
            settings = (index, plan, epochs, threads, save_interval, self._device)
            return _native.StepLoop(
                *settings, self._membership, self._policy, adapter, parameters, buffers, seed_python
            )

        def generate() -> Iterator[Step]:
            loader = ShardLoader(dataset, plan, collate_fn, loader_workers)
            self._run = run = StepRun(self._tracked, plan, loader, start)
            try:
                yield from run.steps()
            finally:
                self._run = None
                run.close()

        return Loop(generate)

    def _begin_loop(self) -> int:
        if self._run is not None:
            raise ValueError("another loop of this job is still running")
        self._loops_begun += 1
        return self._loops_begun - 1

    @contextmanager
    def _epoch_run(self, epochs: int, interval: float | None) -> Iterator[EpochRun]:
        index, policy = self._begin_loop(), self._policy
        if self.checkpoint_dir:
            warn_of_untracked_parameters(self._tracked)
        self._checkpoints = _native.checkpoints_for(policy, default_group(), self._checkpoints)
        settings = (index, epochs, interval, self._device, policy, self._checkpoints)
        self._run = run = EpochRun(
            self._tracked, self._passes, lambda adapter: _native.EpochLoop(*settings, adapter)
        )
        try:
            with closing(OptimizerWatch(self._tracked)) if self.checkpoint_dir else nullcontext():
                yield run
        finally:
            self._run = None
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
) -> Job:
    """Joins the job that the launcher's variables describe; without them, is rank 0 of 1.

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
    """
    global _job
    if _job is not None and dist.is_initialized() and checkpoint_dir is None:
        return _job
    policy = _native.SavePolicy(
        os.fspath(checkpoint_dir or ""), save_interval, keep, _signal_number(preempt_signal)
    )
    protect_loaders(policy.signals)
    if _job is not None and dist.is_initialized():
        _job._policy = policy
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
        count_updates()
    earlier, _job = _job, Job(placement, chosen, limit, policy)
    if earlier is not None:  # The group was destroyed, but the script's loops go on in one order.
        _job._loops_begun, _job._membership = earlier._loops_begun, earlier._membership
    if not placement.is_server:
        _native.report_joined(_job.rank, _job.world_size, chosen)
    _native.join_servers(limit)
    return _job


def default_group() -> dist.ProcessGroup:
    """Joins first if need be: a worker must never train alone because it forgot to."""
    if not dist.is_initialized():
        init()
    group = dist.group.WORLD
    assert group is not None
    return group


def _signal_number(signal: int | str | None) -> int | None:
    if not isinstance(signal, str):
        return signal
    if (number := _native.catchable_signal(signal)) is None:
        raise ValueError(f"preempt_signal must be a signal that can be caught, not {signal!r}")
    return number


def _leave() -> None:
    _native.leave_servers(hasattr(sys, "last_value") and not hasattr(sys, "ps1"))  # It has raised.
    if _job is not None and _job._membership is not None:
        _job._membership.close()
    if dist.is_initialized():
        dist.destroy_process_group()


def _report_uncaught_exceptions() -> None:
    """Tells the launcher of a failure before the peers can notice it."""
    previous = sys.excepthook

    def report(
        kind: type[BaseException], error: BaseException, stack: TracebackType | None
    ) -> None:
        text = "".join(traceback.format_exception(kind, error, stack))
        _native.report_failing(text.encode(errors="replace"))
        previous(kind, error, stack)

    sys.excepthook = report
