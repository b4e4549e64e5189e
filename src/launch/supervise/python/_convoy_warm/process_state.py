"""What an import must leave as it was, since all workers would share it or would lose it."""

from __future__ import annotations

import os
import random
import sys
import weakref
from collections.abc import Callable
from typing import Any

_HARMLESS_FILES = ("/dev/null", "/dev/zero", "/dev/random", "/dev/urandom")
GENERATORS: dict[str, Callable[[Any], Any]] = {
    "random": lambda _: random.getstate(),
    "numpy.random": lambda module: (module.get_state()[1].tobytes(), module.get_state()[2:]),
    "torch": lambda module: module.default_generator.get_state(),
}


def count_threads() -> int:
    return len(os.listdir("/proc/self/task"))


def _threads_after_a_fork() -> int:
    """Some libraries, such as OpenBLAS, end their threads at a fork and start them again later."""
    if child := os.fork():
        os.waitpid(child, 0)
        return count_threads()
    os._exit(0)


def _open_files() -> set[str]:
    paths = (f"/proc/self/fd/{number}" for number in os.listdir("/proc/self/fd"))
    return {path for path in paths if os.path.lexists(path)}


def _generator_states() -> dict[str, Any]:
    """Of the libraries whose own import is complete."""
    modules = {name: sys.modules[name] for name in GENERATORS if name in sys.modules}
    return {
        name: GENERATORS[name](module)
        for name, module in modules.items()
        if not getattr(module.__spec__, "_initializing", False)
    }


def _temporary_directories() -> set[object]:
    """The first worker to exit would delete each of them."""
    entries = vars(weakref.finalize)["_registry"].items()
    return {key for key, entry in entries if type(entry.weakref()).__name__ == "TemporaryDirectory"}


class ProcessState:
    def __init__(self) -> None:
        self._threads = count_threads()
        self._files = _open_files()
        self._cpus = os.sched_getaffinity(0)
        self._generators = _generator_states()
        self._directories = _temporary_directories()

    def note_generator(self, name: str) -> None:
        """For when the module that is being imported has just imported NumPy or torch."""
        self._generators[name] = GENERATORS[name](sys.modules[name])

    def describe_change(self) -> str | None:
        """Says what has been done to the process since this object was made."""
        for path in _open_files() - self._files:
            if (file := os.readlink(path)) not in _HARMLESS_FILES:
                return f"opens {file}, and keeps it open"
        if count_threads() > self._threads and _threads_after_a_fork() > self._threads:
            return "starts a thread"
        if os.sched_getaffinity(0) != self._cpus:
            return "binds the process to CPUs"
        if _temporary_directories() - self._directories:
            return "keeps a temporary directory"
        now = _generator_states()
        for name, state in self._generators.items():
            if not (state.equal(now[name]) if name == "torch" else state == now[name]):
                return f"seeds or uses the generator of {name}"
        return None
