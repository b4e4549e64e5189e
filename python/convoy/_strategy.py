"""How to train. The core knows the fields; this holds their values for an optimizer."""

import json
import math
import os
from collections.abc import Mapping
from typing import Any

import torch

from . import _native

_OLDER = _native.older_strategy_names()
_UNUSED = _native.unused_strategy_defaults()


class Strategy:
    """Switches and their settings, in Paddle's names. The default only averages gradients.

    The switches are ``amp``, ``recompute``, ``gradient_merge``, ``sharding``, ``localsgd``,
    ``adaptive_localsgd``, ``fp16_allreduce``, ``dgc``, ``lars``, ``lamb`` and ``sync_batch_norm``.
    Their settings are dicts, such as ``amp_configs``. All can be keywords or attributes. Assigning
    a dict changes the keys that it has. Keywords and names are checked at once, and assigned values
    by DistributedOptimizer.
    """

    __slots__ = ("_values",)
    _values: dict[str, Any]

    def __init__(self, **switches: Any) -> None:
        self.__setstate__(json.loads(_native.checked_strategy(_as_json(switches))))
        # collective_mode may be assigned later.
        if "mode" in switches and "collective_mode" not in switches:
            self._values["mode"] = switches["mode"]

    @classmethod
    def from_file(cls, path: str | os.PathLike[str]) -> "Strategy":
        """Reads TOML or JSON."""
        return cls(**json.loads(_native.read_strategy(os.fspath(path))))

    def __getattr__(self, name: str) -> Any:
        key, _, inner = _OLDER.get(name, name).partition(".")
        if name != "_values" and key in self._values:
            return self._values[key][inner] if inner else self._values[key]
        if name in _UNUSED:
            return json.loads(_UNUSED[name])
        raise AttributeError(f"a strategy has no '{name}'")

    def __setattr__(self, name: str, value: Any) -> None:
        _native.check_strategy_key(name)
        key, _, inner = _OLDER.get(name, name).partition(".")
        value = {inner: value} if inner else value
        if isinstance(value, Mapping) and isinstance(self._values.get(key), dict):
            self._values[key].update(value)
        else:
            self._values[key] = value

    def __getstate__(self) -> dict[str, Any]:
        return self._values

    def __setstate__(self, values: dict[str, Any]) -> None:
        own = {key: dict(v) if isinstance(v, dict) else v for key, v in values.items()}
        object.__setattr__(self, "_values", own)

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *self._values]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Strategy) and self._values == other._values

    def __repr__(self) -> str:
        changed = _changes(self._values, Strategy()._values)
        return f"Strategy({', '.join(f'{key}={value!r}' for key, value in changed.items())})"


def json_of(strategy: Strategy) -> str:
    return _as_json(strategy._values)


def _changes(values: dict[str, Any], usual: dict[str, Any]) -> dict[str, Any]:
    return {
        key: _changes(value, usual.get(key, {})) if isinstance(value, dict) else value
        for key, value in values.items()
        if key not in usual or value != usual[key]
    }


def _as_json(values: Mapping[str, Any]) -> str:
    return json.dumps(_plain(values))


def _plain(value: Any) -> Any:
    """What JSON cannot hold becomes a description, which the core refuses by the field's name."""
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_plain(item) for item in value]
    if isinstance(value, torch.dtype):
        return str(value).removeprefix("torch.")
    if getattr(value, "ndim", None) == 0:
        value = value.item()
    if value is None or isinstance(value, int | str):
        return value
    if isinstance(value, float):
        return value if math.isfinite(value) else {"python": str(value)}
    return {"python": f"a {type(value).__name__}"}
