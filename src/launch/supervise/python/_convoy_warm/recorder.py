"""Writes down what a worker imports, for the fork server.

It runs in the user's process, so it imports no module that Python has not loaded already.
"""

import os
import sys
import time
from _frozen_importlib_external import PathFinder
from _weakref import ref

_MAX_MODULES = 100_000
_MODULE_LOCKS = vars(sys.modules["_frozen_importlib"])["_module_locks"]


def location_of(name: str, path: "list[str] | None" = None) -> str:
    """Returns where the search path has a top-level module, or an empty string."""
    spec = PathFinder.find_spec(name, path)
    return (
        "" if spec is None else spec.origin or next(iter(spec.submodule_search_locations or [""]))
    )


class _Recorder:
    """A finder that finds nothing. It appends a line to a file when an import has succeeded.

    A line is the repr of the time at which the import began, the module's name, its location if it
    is top-level, and the variables that the process had changed by then. Those are None if they are
    the same as in the line before.
    """

    def __init__(self, file: str) -> None:
        self._file = file
        self._pid = os.getpid()
        self._variables: dict[bytes, bytes] = vars(os.environ)["_data"]
        self._at_start = dict(self._variables)
        self._last = self._at_start
        self._changes: dict[bytes, bytes | None] = {}
        self._written: object = None
        self._watches: dict[str, object] = {}

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        # Libraries also call finders to ask whether a module is installed.
        caller = sys._getframe(1).f_back
        if caller is None or caller.f_code.co_name != "_find_and_load_unlocked":
            return
        if name in self._watches or len(self._watches) >= _MAX_MODULES:
            return
        if self._variables != self._last:
            now = self._last = dict(self._variables)
            self._changes = {key: now.get(key) for key, _ in now.items() ^ self._at_start.items()}
        facts = time.monotonic(), str(name), location_of(name) if path is None else ""
        changes = self._changes
        # Python holds a lock for each module that it is importing, and frees that at the end.
        if lock := _MODULE_LOCKS.get(name):
            self._watches[name] = ref(lock(), lambda _: self._write(facts, changes))

    def _write(self, facts: "tuple[float, str, str]", changes: object) -> None:
        if facts[1] not in sys.modules or os.getpid() != self._pid:
            del self._watches[facts[1]]
            return
        line = ascii((*facts, None if changes is self._written else changes))
        self._written = changes
        # The file is not kept open, since a script may close all descriptors and reuse the numbers.
        try:
            with open(self._file, "ab", buffering=0) as record:
                record.write(line.encode() + b"\n")
        except OSError:
            return


def record_imports() -> None:
    """Begins to record, if the launcher has named a file for that."""
    if file := os.environ.pop("CONVOY_IMPORT_RECORD", None):
        sys.meta_path.insert(0, _Recorder(file))
