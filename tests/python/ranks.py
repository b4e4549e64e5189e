"""Runs a test's function on several ranks, forked from a server that has imported torch."""

import multiprocessing
import os
import sys
import tempfile

import convoy

multiprocessing.set_forkserver_preload(["torch", "torch._dynamo", "convoy", "pytest"])


def on_ranks(count, function, *arguments):
    context = convoy.spawn(function, arguments, count, join=False, start_method="forkserver")
    return context.join(timeout=400)


def join(**options):
    return convoy.init(device="cpu", **options)


def error_of(action):
    """The exception that `action` raises, for a rank to return."""
    try:
        action()
    except Exception as error:
        return error
    return None


def printed_by(action):
    """What `action` writes to this rank's standard error, from Python or from C++."""
    with tempfile.TemporaryFile("w+") as file:
        sys.stderr.flush()
        original = os.dup(2)
        os.dup2(file.fileno(), 2)
        try:
            action()
        finally:
            sys.stderr.flush()
            os.dup2(original, 2)
            os.close(original)
        file.seek(0)
        return file.read()
