"""Joining a job."""

import atexit
import sys
import traceback
from datetime import timedelta
from types import TracebackType

import torch
import torch.distributed as dist

from . import _backend, _native

_REDUCTIONS = {
    "sum": dist.ReduceOp.SUM,
    "mean": dist.ReduceOp.AVG,
    "product": dist.ReduceOp.PRODUCT,
    "min": dist.ReduceOp.MIN,
    "max": dist.ReduceOp.MAX,
}


class Job:
    """A worker's place in its job. :func:`init` returns it."""

    def __init__(self, local_rank: int, device: torch.device) -> None:
        self._local_rank = local_rank
        self._device = device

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

    def __repr__(self) -> str:
        return f"Job(rank={self.rank}, world_size={self.world_size}, device='{self.device}')"


_job: Job | None = None


def init(*, timeout: float | timedelta = 1800.0, device: str | torch.device | None = None) -> Job:
    """Joins the job that the launcher's variables describe; without them, is rank 0 of 1.

    It sets up torch.distributed's default group on the backend "convoy", unless there is one.
    Later calls return the same job and ignore their arguments.

    Args:
        timeout: How long, in seconds, the ranks wait for each other, at the start and in every
            collective.
        device: By default this worker's accelerator, or the CPU where there is none.
    """
    global _job
    if _job is not None and dist.is_initialized():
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
    _job = Job(placement.local_rank, chosen)
    _native.report_joined(_job.rank, _job.world_size, chosen)
    return _job


def default_group() -> dist.ProcessGroup:
    """Joins first if need be: a worker must never train alone because it forgot to."""
    if not dist.is_initialized():
        init()
    group = dist.group.WORLD
    assert group is not None
    return group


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
