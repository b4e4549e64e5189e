"""Warnings in the form that the core prints them."""

import functools
import sys


@functools.cache
def warn_once(text: str) -> None:
    print(f"convoy: warning: {text}", file=sys.stderr, flush=True)
