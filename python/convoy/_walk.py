"""Finding the tensors and objects in a state, at any depth."""

from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch

from ._per_rank import PerRank
from ._state_kinds import PLAIN_TYPES, is_stateful, join
from ._value_kinds import kind_of


def members_of(value: Any) -> Iterable[tuple[Any, Any]]:
    """The keys and values in a container of any class. An object with a state dict has none."""
    if type(value) in PLAIN_TYPES or isinstance(value, torch.Tensor) or is_stateful(value):
        return ()
    try:
        parts = value if (kind := kind_of(value)) is None else kind.split(value)
    except Exception:  # As a configuration with a missing value does. A save reports it.
        return ()
    if isinstance(parts, dict):
        return parts.items()
    return enumerate(parts) if isinstance(parts, list | tuple) else ()


def walk(state: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """Every value but the plain ones, with its path. A container may be long, or hold itself."""
    pending = deque((str(name), value, frozenset[int]()) for name, value in state.items())
    while pending:
        path, value, above = pending.popleft()
        if id(value) in above:
            continue
        yield path, value
        if isinstance(value, PerRank):
            pending.append((path, value.value, above | {id(value)}))
        elif members := members_of(value):
            above |= {id(value)}
            pending += ((join(path, k), v, above) for k, v in members if type(v) not in PLAIN_TYPES)
