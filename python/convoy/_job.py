"""Joining a job."""

import atexit
import os
import sys
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from types import TracebackType
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from . import _backend, _native
from ._epochs import ActiveRange, EpochRun, Loop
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

    def __init__(self, local_rank: int, device: torch.device, policy: _native.SavePolicy) -> None:
        self._local_rank = local_rank
        self._device = device
        self._policy = policy
        self._tracked = Tracked()
        self._checkpoints: _native.Checkpoints | None = None
        self._loops_begun = 0
        self._run: EpochRun | None = None

    @property
    def rank(self) -> int:
        return dist.get_rank()

    @property
    def world_size(self) -> int:
        return dist.get_world_size()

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

        ``op`` is "sum", "mean", "product", "min" or "max".
        """
        if op not in _REDUCTIONS:
            raise ValueError(f"op must be one of {', '.join(_REDUCTIONS)}, not {op!r}")
        dist.all_reduce(tensor.detach(), _REDUCTIONS[op])
        return tensor

    def barrier(self) -> None:
        dist.barrier()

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
            with self._epoch_run(n, save_interval) as run:
                yield from iter(run.core.next_epoch, None)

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
            if self._run is not None:
                yield from self._run.batches(loader, save_interval, save_every)
                return
            with self._epoch_run(1, None) as run:
                for _ in iter(run.core.next_epoch, None):
                    yield from run.batches(loader, save_interval, save_every)

        return Loop(generate)

    @contextmanager
    def _epoch_run(self, epochs: int, interval: float | None) -> Iterator[EpochRun]:
        if self.active_range is not None:
            raise ValueError("another loop of this job is still running")
        policy = self._policy
        if not policy.directory:
            self._checkpoints = None
        elif self._checkpoints is None or self._checkpoints.url != policy.directory:
            self._checkpoints = _native.Checkpoints(
                policy.directory, policy.keep, None, default_group()
            )
        index, self._loops_begun = self._loops_begun, self._loops_begun + 1
        self._run = run = EpochRun(
            self._tracked,
            lambda front: _native.EpochLoop(
                index, epochs, interval, self._device, policy, self._checkpoints, front
            ),
        )
        try:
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
    if _job is not None and dist.is_initialized():
        _job._policy = policy
        return _job
    placement = _native.Placement()
    chosen = _native.take_device(placement, None if device is None else torch.device(device))
    if not dist.is_initialized():
        limit = timeout if isinstance(timeout, timedelta) else timedelta(seconds=timeout)
        dist.init_process_group(
            _backend.NAME,
            store=_native.open_store(placement, limit),
            rank=placement.rank,
            world_size=placement.world_size,
            timeout=limit,
        )
        atexit.register(_leave)
    if _job is None:
        _report_uncaught_exceptions()
    _job = Job(placement.local_rank, chosen, policy)
    _native.report_joined(_job.rank, _job.world_size, chosen)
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
