"""What the fork server has learnt from the workers' records, and which modules it should import."""

from __future__ import annotations

import ast
import os
import sys
import sysconfig
import time

Changes = dict[bytes, "bytes | None"]
"""Variables that a worker has changed since its start. None means that one was deleted."""

_STANDARD_LIBRARY = (sysconfig.get_path("stdlib") + "/", sysconfig.get_path("platstdlib") + "/")


def is_library(name: str, location: str) -> bool:
    """A library is installed into the interpreter. Any other module is the user's own."""
    is_installed = "/site-packages/" in location or "/dist-packages/" in location
    return is_installed or location.startswith(_STANDARD_LIBRARY) or name == "convoy"


def _with_parents(name: str) -> list[str]:
    parts = name.split(".")
    return [".".join(parts[:count]) for count in range(1, len(parts) + 1)]


class _Record:
    """The file of one worker and of its replacements."""

    def __init__(self, file: str) -> None:
        self._file = file
        self._offset = 0
        self._changes: Changes = {}
        self.imports: dict[str, Changes] = {}
        self.began_at: dict[str, float] = {}
        self.locations: dict[str, str] = {}

    def read_more(self) -> bool:
        with open(self._file, "rb") as record:
            record.seek(self._offset)
            lines = record.read().split(b"\n")[:-1]
        for line in lines:
            self._offset += len(line) + 1
            began_at, name, location, changes = ast.literal_eval(line.decode())
            self._changes = self._changes if changes is None else changes
            self.imports.setdefault(name, self._changes)
            self.began_at.setdefault(name, began_at)
            if location:
                self.locations[name] = location
        return bool(lines)


class Records:
    def __init__(self, files: list[str], preload: list[str], main_package: str) -> None:
        self._records = [_Record(file) for file in files]
        self._main_package = main_package
        self.preload = preload
        self.locations = self._records[0].locations
        self.changed_at = time.monotonic()
        self.tried: set[str] = set()
        self.unfit: set[str] = set()

    def read_more(self) -> None:
        for record in self._records:
            if record.read_more():
                self.changed_at = time.monotonic()

    def is_own(self, name: str, location: str) -> bool:
        return name == self._main_package or not is_library(name, location)

    def own_modules(self) -> list[str]:
        return [name for name, place in self.locations.items() if self.is_own(name, place)]

    def wanted(self) -> list[str]:
        """The modules that are still to be imported, in the first worker's order.

        Both workers must have imported a module, since only then are their variables known.
        """
        first, last = self._records[0], self._records[-1]
        libraries = self.locations.keys() - self.own_modules()
        names = sorted(first.imports.keys() & last.imports.keys(), key=first.began_at.__getitem__)
        names = [
            name for name in names if all(map(first.imports.__contains__, _with_parents(name)))
        ]
        names = [name for name in names if name.partition(".")[0] in libraries]
        return [name for name in names + self.preload if self.is_wanted(name)]

    def is_wanted(self, name: str) -> bool:
        is_new = name not in sys.modules and name not in self.tried
        return is_new and self.unfit.isdisjoint(_with_parents(name))

    def changes_before(self, name: str) -> Changes:
        return self._records[0].imports.get(name, {})

    def variables_that_differ(self) -> set[str]:
        """Those to which the workers gave different values before they imported the same module."""
        first, last = self._records[0].imports, self._records[-1].imports
        pairs = {(id(first[m]), id(last[m])): (first[m], last[m]) for m in first if m in last}
        return {os.fsdecode(key) for a, b in pairs.values() for key, _ in a.items() ^ b.items()}
