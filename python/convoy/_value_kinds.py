"""The classes that a checkpoint holds without pickle, each taken apart into a dict or a tuple.

A class of the user's is stored by its name. A load looks that name up among the classes that the
program has already defined, imports nothing, and accepts only a class of the stored kind.
"""

import argparse
import dataclasses
import datetime
import enum
import functools
import io
import pathlib
import random
import sys
import types
import uuid
import zoneinfo
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Mapping, MutableSequence
from contextlib import suppress
from decimal import Decimal
from fractions import Fraction
from typing import Any, NamedTuple

import torch

from ._state_kinds import numpy


class Kind(NamedTuple):
    name: str
    accepts: Callable[[type], bool]
    split: Callable[[Any], Any]
    """Returns the parts of a value."""
    build: Callable[[Any, Any], Any]
    """Makes a value from its class, which is None unless ``names_class``, and its parts."""
    assign: Callable[[Any, Any], Any] | None = None
    """Gives a value other parts in place. Returns False if the value is read-only."""
    names_class: bool = False
    base: type | None = None
    """What to load in its place where the class is missing."""


def _exactly(
    cls: type,
    split: Callable[[Any], tuple[Any, ...]],
    build: Callable[..., Any],
    assign: Callable[[Any, Any], Any] | None = None,
) -> Kind:
    return Kind(
        cls.__name__, lambda other: other is cls, split, lambda _, parts: build(*parts), assign
    )


def _as_text(cls: Any, parse: Callable[[str], Any] | None = None) -> Kind:
    return _exactly(cls, lambda value: (str(value),), parse or cls)


def _clock_time(cls: Any) -> Kind:
    def build(text: str, fold: int, zone: str | None) -> Any:
        time = cls.fromisoformat(text).replace(fold=fold)
        return time if zone is None else time.replace(tzinfo=zoneinfo.ZoneInfo(zone))

    return _exactly(cls, lambda t: (str(t), t.fold, getattr(t.tzinfo, "key", None)), build)


def _torch_constant(cls: type) -> Kind:
    constants = {str(value): value for value in vars(torch).values() if type(value) is cls}
    return _as_text(cls, constants.__getitem__)


def _numpy_class(name: str) -> Callable[[type], bool]:
    def accepts(cls: type) -> bool:
        is_numpy = cls.__module__.startswith("numpy")
        return is_numpy and issubclass(cls, functools.reduce(getattr, name.split("."), numpy()))

    return accepts


def _refill(target: Any, items: Any) -> None:
    target.clear()
    (target.update if isinstance(target, set) else target.extend)(items)


def _sorted_items(value: Any) -> tuple[Any, ...]:
    """The order of a set of strings differs from one process to the next."""
    return tuple(sorted(value, key=repr))


def _assign_deque(target: deque[Any], parts: tuple[Any, ...]) -> bool:
    if target.maxlen == parts[0]:
        _refill(target, parts[1:])
    return bool(target.maxlen == parts[0])


def _new_file(content: bytes, position: int) -> io.BytesIO:
    file = io.BytesIO(content)
    file.seek(position)
    return file


def _new_random(*state: Any) -> random.Random:
    generator = random.Random()
    generator.setstate(state)
    return generator


def _new_bit_generator(state: dict[str, Any]) -> Any:
    classes = numpy().random.BitGenerator.__subclasses__()
    generator = {cls.__name__: cls for cls in classes}[state["bit_generator"]]()
    generator.state = state
    return generator


def _new_random_state(_: None, state: dict[str, Any]) -> Any:
    generator = numpy().random.RandomState(_new_bit_generator(state))
    generator.set_state(state)
    return generator


def _is_record(cls: type) -> bool:
    is_namespace = issubclass(cls, argparse.Namespace | types.SimpleNamespace)
    return is_namespace or dataclasses.is_dataclass(cls) or hasattr(cls, "__attrs_attrs__")


def _attributes(value: Any) -> dict[str, Any]:
    fields: Any = getattr(value, "__attrs_attrs__", ())
    fields = dataclasses.fields(value) if dataclasses.is_dataclass(value) else fields
    declared = {f.name: getattr(value, f.name) for f in fields if hasattr(value, f.name)}
    return {**declared, **getattr(value, "__dict__", {})}


def _set_attributes(target: Any, parts: dict[str, Any]) -> Any:
    for name, value in parts.items():
        object.__setattr__(target, name, value)  # Also of a frozen dataclass.
    return target


def _assign_record(target: Any, parts: dict[str, Any]) -> bool:
    """Leaves a frozen record unchanged, since it may be a default or a key elsewhere."""
    present = _attributes(target)
    changed = {k: v for k, v in parts.items() if k not in present or not is_same(present[k], v)}
    try:
        for name, value in changed.items():
            setattr(target, name, value)
    except (AttributeError, ValueError):
        return False
    return True


def is_same(a: Any, b: Any) -> bool:
    """Whether nothing is lost if ``a`` stays in place of ``b``."""
    if a is b or type(a) is not type(b):
        return a is b
    if isinstance(a, tuple):
        return len(a) == len(b) and all(map(is_same, a, b))
    return isinstance(a, int | float | str | bytes | pathlib.PurePath) and repr(a) == repr(b)


def _is_mapping(cls: type) -> bool:
    # The ConfigDict of ml_collections does not declare itself a Mapping.
    is_config = cls.__module__.startswith("ml_collections") and hasattr(cls, "items")
    return is_config or (issubclass(cls, Mapping) and cls not in (dict, OrderedDict, Counter))


def _assign_mapping(target: Any, parts: dict[Any, Any]) -> bool:
    """Leaves equal entries alone, so that a read-only configuration passes if nothing differs."""
    try:
        is_in_order = [key for key in target if key in parts] == list(parts)[: len(target)]
        for key in list(target):
            if key not in parts or (isinstance(target, dict) and not is_in_order):
                del target[key]
        for key, value in parts.items():
            if key not in target or not is_same(target[key], value):
                target[key] = value
    except Exception:  # Each library has its own error for a read-only mapping.
        return False
    return True


def _new_mapping(cls: Any, parts: dict[Any, Any]) -> Any:
    """Mappings have no common constructor."""
    for make in (cls, lambda: cls(parts), lambda: cls.__new__(cls)):
        with suppress(Exception):
            if _assign_mapping(made := make(), parts):
                return made
    if issubclass(cls, dict):  # Its own methods may need attributes that it does not have yet.
        made, base = cls.__new__(cls), OrderedDict if issubclass(cls, OrderedDict) else dict
        for key, value in parts.items():
            base.__setitem__(made, key, value)
        return made
    raise ValueError(f"a {cls.__name__} can be made neither empty nor from a dict")


def _assign_sequence(target: Any, parts: tuple[Any, ...]) -> bool:
    try:
        if not is_same(tuple(target), parts):
            target[:] = list(parts)
    except Exception:
        return False
    return True


def _new_sequence(cls: Any, parts: tuple[Any, ...]) -> Any:
    if not issubclass(cls, list):
        return cls(list(parts))
    made = list.__new__(cls)
    list.extend(made, parts)
    return made


def _new_tuple(cls: Any, parts: tuple[Any, ...]) -> Any:
    is_built_in = cls is torch.Size or hasattr(cls, "n_sequence_fields")
    return cls(parts) if is_built_in else tuple.__new__(cls, parts)


def _scalar_base(cls: type) -> Any:
    return next((base for base in (int, float, str) if issubclass(cls, base)), None)


def _split_scalar(value: Any) -> tuple[Any]:
    return (str.__str__(value) if isinstance(value, str) else _scalar_base(type(value))(value),)


def _default_dict(factory: type) -> Kind:
    return Kind(
        f"defaultdict_of_{factory.__name__}",
        lambda _: False,  # kind_of chooses it by the value.
        dict,
        lambda _, parts: defaultdict(factory, parts),
        _assign_mapping,
    )


_DEFAULT_DICTS: dict[type, Kind] = {
    f: _default_dict(f) for f in (int, float, str, list, dict, set, Counter, deque)
}

_KINDS = [
    _exactly(set, _sorted_items, lambda *items: set(items), _refill),
    _exactly(frozenset, _sorted_items, lambda *items: frozenset(items)),
    _exactly(deque, lambda d: (d.maxlen, *d), lambda n, *items: deque(items, n), _assign_deque),
    _exactly(bytearray, lambda b: (bytes(b),), bytearray, lambda b, parts: _refill(b, parts[0])),
    _exactly(io.BytesIO, lambda file: (file.getvalue(), file.tell()), _new_file),
    _exactly(complex, lambda z: (z.real, z.imag), complex),
    _exactly(range, lambda r: (r.start, r.stop, r.step), range),
    _exactly(slice, lambda s: (s.start, s.stop, s.step), slice),
    _exactly(datetime.timedelta, lambda t: (t.days, t.seconds, t.microseconds), datetime.timedelta),
    _exactly(random.Random, random.Random.getstate, _new_random, random.Random.setstate),
    _as_text(datetime.date, datetime.date.fromisoformat),
    *map(_clock_time, (datetime.datetime, datetime.time)),
    *map(_as_text, (pathlib.PosixPath, pathlib.PurePosixPath, pathlib.PureWindowsPath)),
    *map(_as_text, (Decimal, Fraction, uuid.UUID, torch.device)),
    *map(_torch_constant, (torch.dtype, torch.layout, torch.memory_format, torch.qscheme)),
    *_DEFAULT_DICTS.values(),
    Kind(
        "numpy_dtype",
        _numpy_class("dtype"),
        lambda dtype: (dtype.descr if dtype.names else dtype.str,),
        lambda _, parts: numpy().dtype(parts[0]),
    ),
    Kind(
        "numpy_generator",
        _numpy_class("random.Generator"),
        lambda generator: generator.bit_generator.state,
        lambda _, state: numpy().random.Generator(_new_bit_generator(state)),
        lambda generator, state: setattr(generator.bit_generator, "state", state),
    ),
    Kind(
        "numpy_random_state",
        _numpy_class("random.RandomState"),
        lambda generator: generator.get_state(legacy=False),
        _new_random_state,
        lambda generator, state: generator.set_state(state),
    ),
    Kind(
        "enum",
        lambda cls: issubclass(cls, enum.Enum),
        lambda member: (member.name if member.name in type(member).__members__ else member.value,),
        lambda cls, parts: cls[parts[0]] if isinstance(parts[0], str) else cls(parts[0]),
        names_class=True,
    ),
    Kind("mapping", _is_mapping, dict, _new_mapping, _assign_mapping, True, dict),
    Kind(
        "record",
        _is_record,
        _attributes,
        lambda cls, parts: _set_attributes(cls.__new__(cls), parts),
        _assign_record,
        names_class=True,
    ),
    Kind(
        "pydantic_model",
        lambda cls: hasattr(cls, "__pydantic_fields__"),
        lambda model: dict(iter(model)),
        lambda cls, parts: cls.model_construct(**parts),
        _assign_record,
        names_class=True,
    ),
    Kind(
        "sequence",
        lambda cls: issubclass(cls, MutableSequence) and cls is not list and _is_list_like(cls),
        tuple,
        _new_sequence,
        _assign_sequence,
        True,
        list,
    ),
    Kind(
        "named_tuple",
        lambda cls: issubclass(cls, tuple) and cls is not tuple,
        tuple,
        _new_tuple,
        names_class=True,
        base=tuple,
    ),
    Kind(
        "scalar",
        lambda cls: cls is not bool and _scalar_base(cls) not in (None, cls),
        _split_scalar,
        lambda cls, parts: _scalar_base(cls).__new__(cls, parts[0]),
        names_class=True,
    ),
]
KINDS = {kind.name: kind for kind in _KINDS}


def _is_list_like(cls: type) -> bool:
    """Excludes classes with more state than their items: a length limit, or a type code."""
    return not issubclass(cls, deque | bytearray) and not hasattr(cls, "typecode")


@functools.lru_cache(maxsize=1024)
def _kind_of_class(cls: type) -> Kind | None:
    return next((kind for kind in _KINDS if kind.accepts(cls)), None)


def kind_of(value: Any) -> Kind | None:
    """None for the built-in containers and plain values, and for what a checkpoint cannot hold."""
    if type(value) is defaultdict and isinstance(value.default_factory, type):
        return _DEFAULT_DICTS.get(value.default_factory, KINDS["mapping"])
    cls: type = type(value)
    return _kind_of_class(cls)


def class_name(cls: type) -> str:
    module = "__main__" if cls.__module__ == "__mp_main__" else cls.__module__
    return f"{module}:{cls.__qualname__}"


def find_class(name: str, kind: Kind) -> type | None:
    module, _, qualified = name.partition(":")
    found: Any = sys.modules.get(module)
    for part in qualified.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    if isinstance(found, type) and kind.accepts(found):
        return found
    # It may be defined in a function, or be known under another name. The last one made counts.
    found, pending, seen = None, deque[type]([object]), set[int]()
    while pending:
        cls = pending.popleft()
        if cls.__qualname__ == qualified and class_name(cls) == name and kind.accepts(cls):
            found = cls
        subclasses: list[type] = type.__subclasses__(cls)
        fresh = [other for other in subclasses if id(other) not in seen]
        seen.update(map(id, fresh))
        pending += fresh
    return found if isinstance(found, type) else None
