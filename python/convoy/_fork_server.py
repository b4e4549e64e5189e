"""The fork server: a Python that has done its imports, and forks the launcher's replacements.

It runs no tensor operation, so it has no threads and no CUDA context for a fork to break.
"""

import contextlib
import gc
import importlib
import os
import random
import runpy
import sys
import time

import torch

from . import _native
from ._state_kinds import numpy

_ALWAYS = ("torch._dynamo", "torch.utils.data", "numpy.random")  # Optimizers import _dynamo.


def serve() -> None:
    del sys.path[0]  # The working directory. The script's directory takes its place.
    for name in _ALWAYS:
        with contextlib.suppress(ImportError):
            importlib.import_module(name)
    for name in sys.argv[1:]:
        importlib.import_module(name)
    gc.collect()
    gc.freeze()  # A child's collections then leave these objects' pages shared.
    if _native.serve_forks(_fork_orphan):
        _become_worker()


def _fork_orphan() -> bool:
    """Returns True in a grandchild, once the launcher's reaper has become its parent."""
    if middle := os.fork():
        os.waitpid(middle, 0)
        return False
    middle = os.getpid()
    if os.fork():
        os._exit(0)
    while os.getppid() == middle:
        time.sleep(0.001)
    _native.die_with_parent()
    os.setsid()
    return True


def _become_worker() -> None:
    if (start := _native.wait_for_start()) is None:
        os._exit(0)
    words, variables, cpus = start
    command = list(map(os.fsdecode, words))

    # All that the imports have read from the fork server's environment is set anew.
    os.environ.clear()
    os.environb.update(variables)
    if cpus:
        os.sched_setaffinity(0, cpus)
    if (threads := os.environ.get("OMP_NUM_THREADS", "")).isdigit() and int(threads) > 0:
        torch.set_num_threads(int(threads))
    random.seed()
    torch.default_generator.seed()
    if np := numpy():
        np.random.seed()

    sys.orig_argv = command
    if command[2] == "-m":
        sys.argv = command[3:]
        sys.path.insert(0, os.getcwd())
        runpy.run_module(command[3], run_name="__main__", alter_sys=True)
    else:
        sys.argv = command[2:]
        sys.path.insert(0, os.path.dirname(os.path.realpath(command[2])))
        runpy.run_path(os.path.abspath(command[2]), run_name="__main__")
