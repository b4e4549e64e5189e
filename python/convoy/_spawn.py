"""Starting a job's workers from Python."""

import contextlib
import multiprocessing
import os
import pickle
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection, wait
from typing import Any, Generic, TypeVar

import torch

from . import _native
from ._errors import WorkerError

_Result = TypeVar("_Result")
_GRACE_SECONDS = 5.0


def _end_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent_id = os.getppid()
    # Forked siblings keep the sentinel open, so the parent's id is looked at too.
    while os.getppid() == parent_id and not wait([parent.sentinel], timeout=0.2):
        pass
    os.killpg(0, signal.SIGKILL)


def _run_worker(
    fn: Callable[..., object], args: Sequence[object], variables: dict[str, str], pipe: Connection
) -> None:
    os.setsid()  # Its own children can then be ended with it.
    threading.Thread(target=_end_with_parent, daemon=True).start()
    os.environ.update(variables)
    torch.set_num_threads(int(variables["OMP_NUM_THREADS"].split(",")[0]))
    try:
        if torch.distributed.is_initialized():
            raise ValueError(
                "this worker had joined a job before it knew its rank, and would train alone. Call "
                "convoy.init() in the spawned function, not in the parent or at the top level"
            )
        # Plain pickle copies tensors. Multiprocessing's would share memory with a process that is
        # about to end.
        message = pickle.dumps((True, fn(*args)))
    except Exception:
        pipe.send_bytes(pickle.dumps((False, traceback.format_exc())))
        sys.exit(1)
    pipe.send_bytes(message)


class _Worker:
    def __init__(self, rank: int, process: Any, pipe: Connection) -> None:
        self.rank = rank
        self.process = process
        self.pipe = pipe
        self.returned = False
        self.result: Any = None
        self.failure: WorkerError | None = None

    @property
    def ended(self) -> bool:
        return self.failure is not None or self.process.exitcode is not None

    def update(self) -> None:
        code = self.process.exitcode
        if not self.pipe.closed and self.pipe.poll():
            with self.pipe, contextlib.suppress(EOFError, OSError):
                self.returned, self.result = pickle.loads(self.pipe.recv_bytes())
                if not self.returned:
                    message = f"rank {self.rank} failed:\n{self.result}"
                    self.failure = WorkerError(message, self.rank, self.result, None)
        if self.failure is None and code is not None and (code != 0 or not self.returned):
            how = f"exited with code {code}" if code >= 0 else f"was killed by {_name(-code)}"
            when = "after" if self.returned else "before"
            self.failure = WorkerError(
                f"rank {self.rank} {how} {when} it returned", self.rank, "", code
            )

    def send_signal(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, number)
        if self.process.exitcode is None:  # It may not lead a group yet.
            os.kill(self.process.pid, number)


def _name(number: int) -> str:
    return next((s.name for s in signal.Signals if s == number), f"signal {number}")


class SpawnContext(Generic[_Result]):
    """Workers that :func:`spawn` has started."""

    def __init__(self, plan: _native.SpawnPlan) -> None:
        self._plan = plan  # Holds the workers' ports.
        self._workers: list[_Worker] = []

    @property
    def pids(self) -> list[int]:
        return [worker.process.pid for worker in self._workers]

    def join(self, timeout: float | None = None) -> list[_Result]:
        """Returns the results by rank, or ends the workers and raises the first failure.

        After ``timeout`` seconds it ends them and raises TimeoutError.
        """
        try:
            self._wait(time.monotonic() + (float("inf") if timeout is None else timeout))
        except BaseException:
            self._stop()
            raise
        return [worker.result for worker in self._workers]

    def _wait(self, deadline: float) -> None:
        bystander: WorkerError | None = None
        running = self._workers
        while running:
            waitable = [w.process.sentinel for w in running]
            wait(waitable + [w.pipe for w in running if not w.pipe.closed], timeout=0.1)
            ended = [worker for worker in running if worker.ended]
            for worker in running:
                worker.update()
                if worker.failure is None:
                    continue
                if not _native.blames_a_peer(worker.failure.traceback.encode(errors="replace")):
                    raise worker.failure
                if bystander is None:
                    bystander = worker.failure
                    deadline = min(deadline, time.monotonic() + _native.WAIT_FOR_CAUSE)
            running = [worker for worker in running if worker not in ended]
            if running and time.monotonic() > deadline:
                late = ", ".join(str(worker.rank) for worker in running)
                raise bystander or TimeoutError(f"rank {late} did not return in time")
        if bystander is not None:
            raise bystander

    def _stop(self) -> None:
        for worker in self._workers:
            worker.send_signal(signal.SIGTERM)
        deadline = time.monotonic() + _GRACE_SECONDS
        for worker in self._workers:
            worker.process.join(max(0.0, deadline - time.monotonic()))
            worker.send_signal(signal.SIGKILL)
            worker.process.join(_GRACE_SECONDS)
            worker.pipe.close()


def _devices_from(options: dict[str, Any]) -> list[int]:
    named = options.get("gpus", options.get("xpus"))
    if named is None:
        return []
    return [int(item) for item in (named.split(",") if isinstance(named, str) else named)]


def spawn(
    fn: Callable[..., _Result],
    args: Sequence[object] = (),
    nprocs: int = -1,
    join: bool = True,
    daemon: bool = False,
    **options: Any,
) -> Any:
    """Runs ``fn(*args)`` in ``nprocs`` workers of one job, and returns their results by rank.

    On the first failure it ends the others and raises :class:`WorkerError`.

    Args:
        fn: A function at the top level of a module. It calls :func:`init` to learn its rank.
        args: Its arguments.
        nprocs: -1 means one worker for each accelerator, or else for each CPU.
        join: If false, a :class:`SpawnContext` is returned at once.
        daemon: Makes the workers daemons of ``multiprocessing``.
        **options: ``start_method`` (default "spawn"), and ``gpus`` or ``xpus``: each worker's index
            among the visible devices, as a list or as "0,2".
    """
    unknown = sorted(set(options) - {"start_method", "gpus", "xpus"})
    if unknown:
        raise ValueError(
            f"spawn has no option {', '.join(map(repr, unknown))}. It takes start_method, gpus and "
            "xpus; for several machines use `convoy run`"
        )
    devices = _devices_from(options)
    if nprocs == -1:
        nprocs = len(devices) or torch.accelerator.device_count() or _native.usable_cpu_count()
    starter: Any = multiprocessing.get_context(options.get("start_method") or "spawn")
    plan = _native.SpawnPlan(nprocs, devices)
    context: SpawnContext[_Result] = SpawnContext(plan)
    try:
        for rank, variables in enumerate(plan.variables):
            ours, theirs = starter.Pipe(duplex=False)
            with theirs:
                process = starter.Process(
                    target=_run_worker, args=(fn, tuple(args), variables, theirs), daemon=daemon
                )
                process.start()
            context._workers.append(_Worker(rank, process, ours))
    except BaseException:
        context._stop()
        raise
    return context.join() if join else context
