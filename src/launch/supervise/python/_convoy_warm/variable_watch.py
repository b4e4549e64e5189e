"""Notices when Python code or native code reads a per-worker variable.

Many libraries go through all variables in search of their own, which does no harm. A decoy variable
tells such a scan from a lookup, since only a scan reads the decoy.
"""

from __future__ import annotations

import contextlib
import ctypes
import gc
import mmap
import os
import weakref
from collections import Counter
from collections.abc import Callable, Iterable

_DECOY = "0_CONVOY_DECOY"  # It also comes first in a sorted scan.
_PAGE = mmap.PAGESIZE
_PAGEMAP_ENTRY = 8


class _NativeReads:
    """Gives each variable's value a page of its own. The kernel shows which pages were touched.

    `getenv` reads only the names of the variables that it passes over, and those lie just before
    the pages.
    """

    def __init__(self, names: list[str]) -> None:
        self._names = names
        self._memory = mmap.mmap(-1, 2 * _PAGE * len(names))
        self._address = ctypes.addressof(ctypes.c_char.from_buffer(self._memory))
        library = ctypes.CDLL(None)
        for index, name in enumerate(names):
            page, key = (2 * index + 1) * _PAGE, os.fsencode(name)
            entry = key + b"=" + os.environb[key][: _PAGE - 1]
            self._memory.seek(start := page - len(key) - 1)
            self._memory.write(entry)
            # Otherwise the kernel would map the page together with its neighbours.
            self._memory.madvise(mmap.MADV_RANDOM, page, _PAGE)
            library.putenv(ctypes.c_void_p(self._address + start))
        self._memory.madvise(mmap.MADV_DONTNEED)

    def take(self) -> list[str]:
        """Returns the variables that were looked up since the last call."""
        entries = b""
        with contextlib.suppress(OSError), open("/proc/self/pagemap", "rb", buffering=0) as pagemap:
            pagemap.seek(self._address // _PAGE * _PAGEMAP_ENTRY)
            entries = pagemap.read(2 * len(self._names) * _PAGEMAP_ENTRY)
        of_values = memoryview(entries).cast("Q")[1::2]
        read = [self._names[index] for index, entry in enumerate(of_values) if entry >> 63]
        if read:
            self._memory.madvise(mmap.MADV_DONTNEED)
        return [] if _DECOY in read else read

    def close(self) -> None:
        for name in self._names:
            os.putenv(name, os.environ[name])


class _Value(str):
    """A value that a scan has got. A weak reference to it shows whether the library keeps it."""


class VariableWatch:
    """Calls `reject` with a reason for each read."""

    def __init__(self, names: Iterable[str], reject: Callable[[str], None]) -> None:
        self._names = {*names, _DECOY}
        self._reject = reject
        self._reads: Counter[str] = Counter()
        self._handed_out: weakref.WeakValueDictionary[tuple[str, int], _Value]
        self._handed_out = weakref.WeakValueDictionary()
        others = dict(os.environ)
        os.environ.clear()
        os.environ.update({_DECOY: "1"}, **others)
        self._native = _NativeReads([name for name in os.environ if name in self._names])
        self._get_item = type(os.environ).__getitem__
        setattr(type(os.environ), "__getitem__", lambda *arguments: self._get(*arguments))  # noqa: B010

    def _get(self, environment: os._Environ[str], key: str) -> str:
        if not isinstance(key, (str, bytes)) or (name := os.fsdecode(key)) not in self._names:
            return self._get_item(environment, key)
        self._reads[name] += 1
        if self._reads[name] > self._reads[_DECOY]:
            self._reject(f"its import reads {name}")
        value = self._get_item(environment, key)
        if name != _DECOY and isinstance(value, str):
            value = self._handed_out[name, self._reads[name]] = _Value(value)
        return value

    def check(self) -> None:
        """Looks at what has happened since the last call."""
        self._reads.clear()
        for name in self._native.take():
            self._reject(f"its native code reads {name}")

    def check_copies(self, earlier: set[int]) -> None:
        """`earlier` is what `copies` returned before the module's import."""
        if self.copies() - earlier:
            gc.collect()
        for (name, _), value in self._handed_out.items():
            if id(value) not in earlier:
                self._reject(f"its import keeps a copy of the environment, with {name}")

    def copies(self) -> set[int]:
        return set(map(id, self._handed_out.values()))

    def close(self) -> None:
        setattr(type(os.environ), "__getitem__", self._get_item)  # noqa: B010
        self._native.close()
        del os.environ[_DECOY]
