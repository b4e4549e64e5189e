"""Keeping a worker's loader processes alive when a scheduler signals every process of the job.

The worker needs them to finish its batch or epoch before it saves. A script makes its loaders
itself, so the hooks are in ``multiprocessing``. They protect its daemonic processes, which include
a ``DataLoader``'s and a ``Pool``'s. Such a process ignores a stop signal unless the worker sends
it, and exits when the worker is gone.

A child inherits its signal mask through both fork and exec. So every child starts with the signals
blocked, and unblocks them once it has its handler.
"""

import contextlib
import functools
import multiprocessing.util
import os
import signal
import threading
from collections.abc import Callable, Iterator
from multiprocessing.process import BaseProcess
from typing import Any

import torch

from . import _native
from ._compat import wrap_loader_signal_set_up

_stop_signals: set[int] = set()


def protect_loaders(signals: list[int]) -> None:
    """Applies to the processes that are started from now on."""
    if not _stop_signals:
        _hook_into_multiprocessing()
    _stop_signals.update(signals)


def _hook_into_multiprocessing() -> None:
    plain_start, plain_spawn = BaseProcess.start, multiprocessing.util.spawnv_passfds

    @functools.wraps(plain_start)
    def start(process: BaseProcess) -> None:
        signals = sorted(_stop_signals)
        vars(process)["run"] = functools.partial(_run_child, process.run, signals, os.getpid())
        try:
            with _blocked(signals):
                plain_start(process)
        finally:
            del vars(process)["run"]

    # This also starts the fork server and the resource tracker, which keep the signals blocked.
    # Both exit by themselves after the processes that they serve.
    @functools.wraps(plain_spawn)
    def spawn(*arguments: Any, **options: Any) -> int:
        with _blocked(sorted(_stop_signals)):
            return plain_spawn(*arguments, **options)

    BaseProcess.start = start  # type: ignore[assignment]
    multiprocessing.util.spawnv_passfds = spawn


@contextlib.contextmanager
def _blocked(signals: list[int]) -> Iterator[None]:
    previous = signal.pthread_sigmask(signal.SIG_BLOCK, signals)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous)


def _run_child(run: Callable[[], None], signals: list[int], worker: int) -> None:
    if multiprocessing.current_process().daemon:
        _native.ignore_signals_from_others(signals, worker)
        _hook_into_data_loader(signals, worker)
        threading.Thread(target=_exit_with_worker, daemon=True).start()
    signal.pthread_sigmask(signal.SIG_UNBLOCK, signals)
    run()


def _hook_into_data_loader(signals: list[int], worker: int) -> None:
    """A ``DataLoader``'s process begins by replacing the handler of SIGTERM with torch's."""

    def set_handlers(set_torch_handlers: Callable[[], None]) -> None:
        with _blocked(signals):
            set_torch_handlers()
            _native.ignore_signals_from_others(signals, worker)
            strategy = torch.multiprocessing.get_sharing_strategy()  # type: ignore[no-untyped-call]
            if strategy == "file_system":
                # The first shared tensor starts torch_shm_manager, which must inherit the mask.
                torch.empty(1).share_memory_()  # type: ignore[no-untyped-call]

    wrap_loader_signal_set_up(set_handlers)


def _exit_with_worker() -> None:
    worker = multiprocessing.parent_process()
    assert worker is not None
    worker.join()
    os._exit(1)
