"""From a Python state to the JSON and the tensors of a checkpoint."""

import gc
import json
import math
from collections import Counter, OrderedDict
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import nn

from . import _native
from ._baseline import Baseline
from ._capture_tensors import TensorEncoder, refuse
from ._compat import non_persistent_names, own_buffers, own_parameters
from ._native import Comparison, Sharing
from ._optimizer_parts import groups_of, inner_optimizers, parameter_paths, saved_form_of
from ._per_rank import PerRank
from ._pretrained import pretrained_facts
from ._sharded import layout_of
from ._state_kinds import (
    OWN_KEY,
    PLAIN_TYPES,
    TensorInOtherPart,
    is_distributed,
    is_stateful,
    is_under_a_strategy,
    join,
    numpy,
    parameters_of,
    pipeline_of,
)
from ._tensor_kinds import is_dense, tensor_kind_of
from ._value_kinds import Kind, class_name, kind_of
from ._wrappers import bare_key, submodules, unwrap

_MAX_DEPTH = 64


def capture(
    state: Mapping[str, Any], captured: _native.Captured, baseline: Baseline, *, is_tracked: bool
) -> None:
    # The many small nodes would start a full garbage collection, which can outlast the copy.
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        captured.set_values(*_Encoder(captured, baseline, is_tracked).encode_all(state))
    finally:
        if was_collecting:
            gc.enable()


class _Place(NamedTuple):
    """What a value inherits from those that hold it."""

    sharing: Sharing = Sharing.REPLICATED
    comparison: Comparison = Comparison.CHECKSUM
    depth: int = 0
    is_in_object: bool = False
    """Whether it is part of some object's state dict."""


class _Encoder:
    def __init__(self, captured: _native.Captured, baseline: Baseline, is_tracked: bool) -> None:
        self._own: dict[str, Any] = {}
        self._tensors = TensorEncoder(captured)
        self._baseline = baseline
        self._is_tracked = is_tracked
        self._optimizers: list[tuple[torch.optim.Optimizer, dict[str, Any], str, _Place]] = []
        self._rebuilt: set[type] = set()

    def encode_all(self, state: Mapping[str, Any]) -> tuple[str, str]:
        """Returns the JSON of the state, and that of this rank's own values."""
        tree = self.encode(dict(state), "", _Place())
        self._name_parameters(parameter_paths(state) if self._optimizers else {})
        self._tensors.link_views()
        if self._is_tracked:
            tree |= self._baseline.changes_in_containers(state)
        return json.dumps(tree, check_circular=False), json.dumps(self._own)

    def encode(self, value: Any, path: str, place: _Place) -> Any:
        if type(value) in PLAIN_TYPES:
            return _encode_plain(value, path)
        if isinstance(value, torch.Tensor):
            return self._encode_tensor(value, path, place)
        if isinstance(value, TensorInOtherPart):
            return {"tensor": value.name}
        if place.depth > _MAX_DEPTH:
            refuse(path, f"it is nested more than {_MAX_DEPTH} deep, or holds itself")
        place = place._replace(depth=place.depth + 1)
        if isinstance(value, PerRank):
            return self._encode_own(value.value, path, place)
        if is_stateful(value):
            return self._encode_object(value, path, place)
        if isinstance(value, torch.Generator):
            return self._tensors.encode_dense(value.get_state(), path, *_as_buffer(place)[:2])
        if type(value) is bytes or _is_numpy_data(value):
            return self._tensors.encode_buffer(value, path, place.sharing, place.comparison)
        if (kind := kind_of(value)) is not None:
            return self._encode_kind(kind, value, path, place)
        if not isinstance(value, dict | list | tuple):
            refuse(
                path,
                f"a checkpoint holds no {type(value).__name__}, and nothing is pickled. Give it "
                "state_dict and load_state_dict, or keep what it is made from",
            )
        return self._encode_container(value, path, place)

    def _name_parameters(self, paths: dict[int, str]) -> None:
        """Names each optimizer's parameters, now that all tensors are known."""
        for optimizer, node, path, place in self._optimizers:
            parameters, groups = parameters_of(optimizer), groups_of(optimizer, paths)
            node["parameters"] = [name for group in groups for name in group]
            if self._is_tracked and self._baseline.is_regrouped(path, groups):
                node["regrouped"] = True
            if any(map(is_distributed, parameters)):
                node["layouts"] = [is_distributed(p) and layout_of(p, path) for p in parameters]
            # Master weights or a learned temperature may be in no tracked module.
            for index, p in enumerate(parameters if self._is_tracked else ()):
                if id(p) not in paths and not self._tensors.has_memory_of(p):
                    weights = self.encode(p, join(path, f"weights.{index}"), place)
                    node.setdefault("weights", []).append([index, weights])

    def _encode_container(self, value: Any, path: str, place: _Place) -> Any:
        if isinstance(value, dict):
            is_ordered = isinstance(value, OrderedDict)
            tag = "counter" if type(value) is Counter else "ordered_dict" if is_ordered else "dict"
            return {tag: [self._pair(key, item, path, place) for key, item in value.items()]}
        items = [self.encode(item, join(path, index), place) for index, item in enumerate(value)]
        return items if isinstance(value, list) else {"tuple": items}

    def _pair(self, key: Any, value: Any, path: str, place: _Place) -> list[Any]:
        encode = self._encode_own if type(key) is str and key == OWN_KEY else self.encode
        return [_encode_key(key, path), encode(value, join(path, key), place)]

    def _encode_own(self, value: Any, path: str, place: _Place) -> Any:
        node = self.encode(value, path, place._replace(sharing=Sharing.OWN))
        if place.sharing == Sharing.OWN:
            return node
        while path in self._own:
            path += "#"
        self._own[path] = node
        return {"per_rank": path}

    def _encode_kind(self, kind: Kind, value: Any, path: str, place: _Place) -> Any:
        try:
            parts = kind.split(value)
            if kind.names_class and type(value) not in self._rebuilt:
                kind.build(type(value), parts)
                self._rebuilt.add(type(value))
        except Exception as error:
            refuse(path, f"a load could not make this {type(value).__name__} again: {error}")
        node = _with_kind(self._encode_container(parts, path, place), kind, value)
        own = getattr(value, "__dict__", {})
        if isinstance(value, dict | list) and own is not value:
            plain = {k: _encode_plain(v, path) for k, v in own.items() if type(v) in PLAIN_TYPES}
            node.update({"instance": plain} if plain else {})
        return node

    def _encode_tensor(self, tensor: torch.Tensor, path: str, place: _Place) -> Any:
        if is_dense(tensor):
            node = self._tensors.encode_dense(tensor, path, place.sharing, place.comparison)
        elif is_distributed(tensor):
            node = self._tensors.encode_sharded(tensor, path, place.sharing)
        elif nn.parameter.is_lazy(tensor):
            return None  # It has no shape before the first forward pass, and a load leaves it so.
        elif (kind := tensor_kind_of(tensor)) is not None:
            inside = place._replace(depth=place.depth + 1, is_in_object=True)
            node = self._encode_kind(kind, tensor, path, inside)
        else:
            refuse(path, f"a checkpoint holds no {type(tensor).__name__} of {tensor.layout}")
        if type(tensor) is not torch.Tensor and isinstance(tensor, nn.Parameter):
            node["parameter"] = True
        if tensor.requires_grad and tensor.is_leaf:
            node["requires_grad"] = True
        if not place.is_in_object and (change := self._baseline.change_in_container(path, tensor)):
            node["change"] = change
        return node

    def _encode_object(self, value: Any, path: str, place: _Place) -> Any:
        inside = place._replace(is_in_object=True)
        if isinstance(value, nn.Module):
            node = self._encode_module(unwrap(value), path, inside)
        elif isinstance(value, torch.optim.Optimizer):
            node = self._encode_optimizer(value, path, inside)
        else:
            node = self.encode(value.state_dict(), path, inside)
        is_checked = self._is_tracked and not place.is_in_object
        if is_checked and (fault := self._baseline.fault_of_object(path, value)):
            refuse(path, fault)
        if is_checked:
            self._baseline.warn_of_changes(path, value)
        return node

    def _encode_module(self, module: nn.Module, path: str, place: _Place) -> Any:
        entries = module.state_dict()  # First, since FSDP then puts its shards into the module.
        parts, names, buffers, frozen = dict(submodules(module)), set(), set[str](), []
        replaced, repointed = [], []
        for prefix, part in parts.items():
            for key, _ in own_buffers(part).items():
                buffers.add(name := join(prefix, key))
                is_saved = key not in non_persistent_names(part)
                if is_saved and self._baseline.buffers.is_replaced(part, key):
                    replaced.append(name)
                    if self._baseline.buffers.is_same_object(part, key):
                        repointed.append(name)
            for key, parameter in own_parameters(part).items():
                if parameter is not None:
                    names.add(name := join(prefix, key))
                    frozen += [] if parameter.requires_grad else [name]
        buffer_keys = {bare_key(name, ("module",)) for name in buffers}
        as_buffer, pairs = _as_buffer(place), []
        for key, value in entries.items():
            is_buffer = key not in names and bare_key(key, ("module",)) in buffer_keys
            pairs.append(self._pair(key, value, path, as_buffer if is_buffer else place))
        node: dict[str, Any] = {"ordered_dict": pairs, "frozen": frozen}
        if pretrained := pretrained_facts(parts, entries):
            node["pretrained"] = pretrained
        if reshaped := self._baseline.reshaped_in(path, module, buffers):
            node["reshaped"] = reshaped
        if replaced:
            node["replaced"] = replaced
        if repointed:
            node["repointed"] = repointed
        if self._is_tracked:
            node["training"] = {
                name: part.training
                for name, part in parts.items()
                if not name or part.training != parts[name.rpartition(".")[0]].training
            }
            self._add_attributes(node, parts, path)
        return node

    def _add_attributes(self, node: dict[str, Any], parts: dict[str, Any], path: str) -> None:
        changed = [
            [name, key, _encode_plain(value, path)]
            for name, part in parts.items()
            for key, value in self._baseline.attributes.changed_numbers(
                part, join(path, name) if name else path
            ).items()
        ]
        if changed:
            node["attributes"] = changed

    def _encode_optimizer(self, optimizer: torch.optim.Optimizer, path: str, place: _Place) -> Any:
        if is_under_a_strategy(optimizer):
            refuse(path, "it lacks its strategy's state. Give the DistributedOptimizer instead")
        form = saved_form_of(optimizer)
        state = form.state_dict()
        # A strategy that has state for each rank stores what differs by itself.
        is_settled = pipeline_of(optimizer) is not None and OWN_KEY in state
        node = self.encode(
            state, path, place._replace(comparison=Comparison.NONE) if is_settled else place
        )
        if not isinstance(node, dict):
            return node
        if inner := inner_optimizers(optimizer):
            node["inner"] = self.encode(inner, join(path, "inner"), place)
        if self._is_tracked:
            self._add_attributes(node, {"": optimizer}, path)
        if form is optimizer and hasattr(optimizer, "param_groups"):
            self._optimizers.append((optimizer, node, path, place))
        return node


def _as_buffer(place: _Place) -> _Place:
    return place if place.sharing == Sharing.OWN else place._replace(sharing=Sharing.BUFFER)


def _is_numpy_data(value: Any) -> bool:
    np = numpy()
    if np is None or isinstance(value, str):
        return False
    return type(value) is np.ndarray or isinstance(value, np.generic)


def _with_kind(node: dict[str, Any], kind: Kind, value: Any) -> dict[str, Any]:
    node["kind"] = kind.name
    if kind.names_class:
        node["class"] = class_name(type(value))
    return node


def _encode_plain(value: Any, path: str) -> Any:
    if type(value) is float and not math.isfinite(value):
        return {"float": str(value)}
    if type(value) is int and value.bit_length() > 63:
        return {"int": hex(value)}
    if type(value) is str and not value.isascii():
        try:
            value.encode()
        except UnicodeEncodeError:
            refuse(path, "the string is not valid Unicode. Keep it as bytes")
    return value


def _encode_key(key: Any, path: str) -> Any:
    """A load needs the keys before it reads any tensor, so they are all in the JSON."""
    if type(key) in PLAIN_TYPES:
        return _encode_plain(key, path)
    if type(key) is bytes:
        return {"hex": key.hex()}
    if _is_numpy_data(key) and key.dtype.kind in "biuf" and key.dtype.itemsize <= 8:
        return {"numpy_key": [key.dtype.str, _encode_plain(key.item(), path)]}
    if type(key) is tuple:
        return {"tuple": [_encode_key(part, path) for part in key]}
    kind = kind_of(key)
    if kind is None or (kind.assign and hash(key) == object.__hash__(key)):  # Known by identity.
        refuse(path, f"a key cannot be a {type(key).__name__}. Use its name or its index")
    parts = kind.split(key)
    if not isinstance(parts, dict):
        return _with_kind(_encode_key(parts, path), kind, key)
    pairs = [[_encode_key(name, path), _encode_key(part, path)] for name, part in parts.items()]
    return _with_kind({"dict": pairs}, kind, key)
