"""Reading the JSON of a stored state, in which each value is a *node*.

docs/checkpoint-format.md lists the nodes.
"""

from collections.abc import Callable
from typing import Any, NoReturn

from . import _native
from ._errors import MismatchError
from ._state_kinds import MAPPINGS, join, numpy
from ._tensor_kinds import TENSOR_KINDS
from ._value_kinds import KINDS, Kind, class_name, find_class

Action = Callable[[], Any]
"""Runs once all tensors are read, and returns the value for one place in the state."""

BUFFER_TAGS = ("tensor", "bytes", "numpy", "numpy_scalar")
_TAGS = (*BUFFER_TAGS, *MAPPINGS, "tuple", "float", "int", "per_rank", "hex", "numpy_key")


def tag_of(node: Any) -> str | None:
    return next((tag for tag in _TAGS if tag in node), None) if isinstance(node, dict) else None


def fact_of(node: Any, name: str, default: Any = None) -> Any:
    """What a node says beside its value, such as a tensor's strides."""
    return node.get(name, default) if isinstance(node, dict) else default


def kind_in(node: Any) -> Kind | None:
    name = fact_of(node, "kind")
    return None if name is None else KINDS.get(name) or TENSOR_KINDS[name]


def parts_of(node: dict[str, Any]) -> dict[str, Any]:
    """The node of a kind's parts."""
    return {key: value for key, value in node.items() if key not in ("kind", "class")}


def builder_for(node: dict[str, Any], present: Any, path: str) -> Callable[[Any], Any]:
    """What makes a value of the node's kind from its parts. ``present`` may show the class."""
    kind, name = kind_in(node), node.get("class")
    assert kind is not None
    cls: type | None = None
    if name is not None:
        cls = type(present) if class_name(type(present)) == name else find_class(name, kind)
    if name is None or cls is not None:
        return lambda parts: with_instance_attributes(kind.build(cls, parts), node)
    fault = f"'{path}' was a {name}, and the program has not defined that class"
    if kind.base is None:
        raise MismatchError(f"{fault}. Import or define it before the load")
    _native.notify(f"warning: {fault}, so it is loaded as a {kind.base.__name__}")
    return kind.base


def with_instance_attributes(value: Any, node: dict[str, Any]) -> Any:
    """A subclass of dict or list may keep numbers beside its items, such as a ring's position."""
    for name, attribute in node.get("instance", {}).items():
        vars(value)[name] = plain_value(attribute)
    return value


def plain_value(node: Any) -> Any:
    """The value of a key, or of another node that needs no tensor."""
    tag = tag_of(node)
    if tag is None:
        return node
    if "kind" in node:
        return builder_for(node, None, "a key")(plain_value(parts_of(node)))
    content = node[tag]
    if tag in MAPPINGS:
        return {plain_value(key): plain_value(value) for key, value in content}
    if tag == "tuple":
        return tuple(map(plain_value, content))
    if tag == "numpy_key":
        return numpy().dtype(content[0]).type(plain_value(content[1]))
    if tag == "hex":
        return bytes.fromhex(content)
    return float(content) if tag == "float" else int(content, 16)


def pairs_of(node: Any) -> dict[Any, Any] | None:
    tag = tag_of(node)
    return {plain_value(key): value for key, value in node[tag]} if tag in MAPPINGS else None


def items_of(node: Any) -> list[Any] | None:
    return node if isinstance(node, list) else node["tuple"] if tag_of(node) == "tuple" else None


def holds_tensors(node: Any) -> bool:
    tag = tag_of(node)
    inner = [value for _, value in node[tag]] if tag in MAPPINGS else items_of(node) or ()
    return tag in ("tensor", "per_rank") or any(map(holds_tensors, inner))


def refuse_other_kind(path: str, kind: str) -> NoReturn:
    raise MismatchError(f"'{path}' is {kind}, but in the checkpoint it is not")


def check_keys(own: Any, stored: Any, path: str) -> None:
    for key in own:
        if key not in stored:
            raise MismatchError(f"the checkpoint has no '{join(path, key)}'")
    for key in stored:
        if key not in own:
            raise MismatchError(f"the checkpoint has '{join(path, key)}', but the state does not")
