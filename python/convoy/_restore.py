"""From a checkpoint to a Python state, in two steps: check and read, and only then change.

The first walk gives each place an *action*. It runs once all tensors are read, and returns the
value for that place: the present object, filled, or else a new one.
"""

import copy
import json
from collections import OrderedDict
from collections.abc import Callable, MutableMapping
from typing import Any, NamedTuple, NoReturn

import torch
from torch import nn

from . import _native
from ._errors import MismatchError
from ._in_place import copy_into, is_fixed, replace
from ._per_rank import PerRank
from ._state_kinds import (
    MAPPINGS,
    RESERVED_PREFIX,
    SHARD_KEY,
    is_distributed,
    is_stateful,
    join,
    local_box,
    parameters_of,
    stepper_of,
    unwrap,
)

Action = Callable[[], Any]
_Box = tuple[list[int], list[int]]


class _Rows(NamedTuple):
    """A guide for some rows of a tensor that is like ``whole``."""

    whole: torch.Tensor
    first: int
    length: int


def stage(
    state: MutableMapping[str, Any], stored: _native.Stored, *, is_tracked: bool
) -> Callable[[], None]:
    """Returns what fills ``state``. Entries that only the checkpoint has are added if they are
    plain values or ``state`` is empty; objects among them are otherwise passed over or refused."""
    restorer = _Restorer(stored, may_grow=is_tracked)
    nodes = _pairs(json.loads(stored.state)) or {}
    actions = {}
    for key in state:
        if key not in nodes and not str(key).startswith(RESERVED_PREFIX):
            raise MismatchError(f"the checkpoint has no '{key}'")
    for key, node in nodes.items():
        if key not in state:
            if str(key).startswith(RESERVED_PREFIX):
                continue
            if is_tracked or (state and _tag(node) == "tensor"):
                raise MismatchError(f"the checkpoint has '{key}', but the state does not")
            if state and _holds_tensors(node):
                continue
        actions[key] = restorer.fill(state.get(key), node, str(key))
    restorer.read()

    def apply() -> None:
        with torch.no_grad():
            restorer.load_unchecked()
            for key, action in actions.items():
                state[key] = action()
            for action in restorer.last:
                action()

    return apply


def _tag(node: Any) -> str | None:
    return next(iter(node)) if isinstance(node, dict) else None


def _plain(node: Any) -> Any:
    tag = _tag(node)
    if tag == "tuple":
        return tuple(map(_plain, node[tag]))
    return float(node[tag]) if tag == "float" else int(node[tag], 16) if tag == "int" else node


def _pairs(node: Any) -> dict[Any, Any] | None:
    tag = _tag(node)
    return {_plain(key): value for key, value in node[tag]} if tag in MAPPINGS else None


def _items(node: Any) -> list[Any] | None:
    return node if isinstance(node, list) else node["tuple"] if _tag(node) == "tuple" else None


def _holds_tensors(node: Any) -> bool:
    inner = (_pairs(node) or {}).values() or _items(node) or ()
    return _tag(node) in ("tensor", "per_rank") or any(map(_holds_tensors, inner))


def _other_kind(path: str, kind: str) -> NoReturn:
    raise MismatchError(f"'{path}' is {kind}, but in the checkpoint it is not")


def _check_keys(own: Any, stored: Any, path: str) -> None:
    for key in own:
        if key not in stored:
            raise MismatchError(f"the checkpoint has no '{join(path, key)}'")
    for key in stored:
        if key not in own:
            raise MismatchError(f"the checkpoint has '{join(path, key)}', but the state does not")


class _Restorer:
    def __init__(self, stored: _native.Stored, *, may_grow: bool) -> None:
        """With ``may_grow``, a plain container gets the tensors that only the checkpoint has."""
        self._stored = stored
        self._may_grow = may_grow
        self._filled: set[int] = set()
        self._own = None if stored.own is None else json.loads(stored.own)
        self._wanted: list[tuple[str, _Box | None]] = []
        self._views: list[torch.Tensor] = []
        self._copies: dict[str, torch.Tensor] = {}
        self._unchecked: list[tuple[Any, Any, Action]] = []
        self.last: list[Action] = []

    def read(self) -> None:
        self._views = self._stored.fetch(self._wanted)

    def load_unchecked(self) -> None:
        """Objects of unknown classes can still refuse their state, so they come first.

        If one does, those before it get their plain values back.
        """
        changed = []
        try:
            for target, present, action in self._unchecked:
                changed.append((target, present if is_fixed(present) else copy.deepcopy(present)))
                target.load_state_dict(action())
        except Exception:
            for target, present in changed:
                target.load_state_dict(present)
            raise

    def fill(self, target: Any, node: Any, path: str) -> Action:
        if isinstance(target, PerRank) or _tag(node) == "per_rank":
            return self._fill_own(target, node, path)
        if isinstance(target, torch.Tensor):
            source = self._view_for(target, node, path)
            return lambda: copy_into(target, source())
        if isinstance(target, torch.Generator):
            state = self._view_for(target.get_state(), node, path)
            return lambda: target.set_state(state().clone())
        if isinstance(target, nn.Module):
            return self._fill_module(target, node, path)
        if isinstance(target, torch.optim.Optimizer):
            return self._fill_optimizer(target, node, path)
        if is_stateful(target):
            present = target.state_dict()
            self._unchecked.append((target, present, self.create(node, present, path)))
            return lambda: target
        if is_fixed(target):
            return self._fill_container(target, node, path)
        created = self.create(node, None, path)
        return lambda: replace(target, created(), self._filled)

    def _fill_own(self, target: Any, node: Any, path: str) -> Action:
        if _tag(node) == "per_rank":
            if self._own is None:
                return lambda: target
            node = self._own[node["per_rank"]]
        if target is not None and not isinstance(target, PerRank):
            return self.fill(target, node, path)
        box = PerRank(None) if target is None else target
        inner = self.fill(box.value, node, path)

        def action() -> Any:
            box.value = inner()
            return box

        return action

    def _fill_container(self, target: Any, node: Any, path: str) -> Action:
        if isinstance(target, dict):
            pairs = _pairs(node)
            if pairs is None:
                _other_kind(path, "a dict")
            fixed = [key for key, value in target.items() if is_fixed(value) or key in pairs]
            required = [
                k
                for k, v in pairs.items()
                if k in target or (_holds_tensors(v) and not self._may_grow)
            ]
            _check_keys(fixed, required, path)
            actions = {k: self.fill(target.get(k), v, join(path, k)) for k, v in pairs.items()}
            return lambda: replace(
                target, {key: action() for key, action in actions.items()}, self._filled
            )
        items = _items(node)
        if items is None:
            _other_kind(path, "a sequence")
        count = min(len(items), len(target)) if self._may_grow else len(items)
        _check_keys(range(len(target)), range(count), path)
        own = dict(enumerate(target))
        parts = [self.fill(own.get(i), item, join(path, i)) for i, item in enumerate(items)]
        return lambda: replace(target, [action() for action in parts], self._filled)

    def _fill_module(self, target: nn.Module, node: Any, path: str) -> Action:
        module = unwrap(target)
        present = module.state_dict()
        pairs = _pairs(node)
        if pairs is None:
            _other_kind(path, "a module")
        _check_keys(present, pairs, path)
        actions = {}
        for key, value in present.items():
            # Lazy modules and observers take their shapes from what they load.
            is_shaped = isinstance(value, torch.Tensor) and not nn.parameter.is_lazy(value)
            if is_shaped and value.numel() > 0 and not key.endswith("_extra_state"):
                if value.is_meta:
                    raise ValueError(f"'{join(path, key)}' is on the meta device. Use to_empty()")
                actions[key] = self._view_for(value, pairs[key], join(path, key))
            else:
                actions[key] = self.create(pairs[key], None, join(path, key))

        def action() -> nn.Module:
            loaded: Any = OrderedDict((key, make()) for key, make in actions.items())
            loaded._metadata = getattr(present, "_metadata", None)
            module.load_state_dict(loaded)
            return target

        return action

    def _fill_optimizer(self, target: torch.optim.Optimizer, node: Any, path: str) -> Action:
        pairs = _pairs(node) or {}
        states, groups = _pairs(pairs.get("state")), _items(pairs.get("param_groups"))
        if states is None or groups is None:
            _other_kind(path, "an optimizer")
        _check_groups(target, [_pairs(group) or {} for group in groups], path)

        # A fresh optimizer has no state to go by, so each parameter stands for its own.
        parameters = parameters_of(target)
        is_torch = type(getattr(target, "optimizer", target)).__module__.startswith("torch.optim")
        stepper = stepper_of(target)
        guides: dict[Any, dict[Any, Any]] = {}
        for index, state in states.items():
            guides[index] = {}
            for key, value in (_pairs(state) or {}).items():
                if _tag(value) != "tensor" or index not in range(len(parameters)):
                    continue
                shape, parameter = self._stored.shape_of(value["tensor"]), parameters[index]
                is_alike = shape == list(parameter.shape) and key != "step"
                if is_alike or (is_torch and key in _SHAPED_LIKE_THE_PARAMETER):
                    rows = stepper and stepper.own_rows(index)
                    guides[index][key] = _Rows(parameter, *rows) if rows else parameter
        created = self.create(node, {"state": guides}, path)
        if stepper is not None:
            stepper.check_loadable(self.create(pairs.get("strategy"), None, path)() or {})

        def load() -> None:
            state = created()
            state.pop(SHARD_KEY, None)  # This rank's rows have been read, whoever saved them.
            target.load_state_dict(state)

        self.last.append(load)  # A strategy may put this rank's own weights over the model's.
        return lambda: target

    def create(self, node: Any, guide: Any, path: str) -> Action:
        """A new value. A tensor at the same place in ``guide`` gives the shape and the sharding."""
        tag = _tag(node)
        if tag == "per_rank":
            return self._fill_own(copy.copy(guide), node, path)
        if tag in ("tensor", "bytes", "numpy", "numpy_scalar"):
            return self._create_buffer(tag, node, guide, path)
        if (pairs := _pairs(node)) is not None:
            guides = guide if isinstance(guide, dict) else {}
            actions = {k: self.create(v, guides.get(k), join(path, k)) for k, v in pairs.items()}
            return lambda: MAPPINGS[str(tag)]({key: action() for key, action in actions.items()})
        if (items := _items(node)) is not None:
            guides = dict(enumerate(guide)) if isinstance(guide, list | tuple) else {}
            parts = [self.create(v, guides.get(i), join(path, i)) for i, v in enumerate(items)]
            return lambda: (tuple if tag else list)(action() for action in parts)
        return lambda: _plain(node)

    def _create_buffer(self, tag: str, node: Any, guide: Any, path: str) -> Action:
        if tag == "tensor" and isinstance(guide, torch.Tensor) and guide.numel() > 0:
            view = self._view_for(guide, node, path, any_type=True)
            return lambda: view().to(guide.device, copy=True)
        if isinstance(guide, _Rows):
            shape = list(guide.whole.shape)
            self._stored.check_fits(node[tag], path, shape, None)
            box = ([guide.first] + [0] * len(shape[1:]), [guide.length, *shape[1:]])
            view = self._want(node[tag], box)
            return lambda: view().to(guide.whole.device, copy=True)
        name = self._stored.resolve(node[tag])
        view = self._want(name, None)
        if tag == "bytes":
            return lambda: _bytes_of(view())
        if tag == "tensor":  # Tensors that were tied are one again.
            return lambda: (
                self._copies[name]
                if name in self._copies
                else self._copies.setdefault(name, view().clone())
            )
        return lambda: view().numpy().copy() if tag == "numpy" else view().numpy().copy()[()]

    def _view_for(self, like: Any, node: Any, path: str, *, any_type: bool = False) -> Action:
        """The stored tensor, over the checkpoint's memory and sharded as ``like`` is."""
        if _tag(node) != "tensor":
            _other_kind(path, "a tensor")
        self._stored.check_fits(node["tensor"], path, like.shape, None if any_type else like.dtype)
        if not is_distributed(like):
            return self._want(node["tensor"], None)
        shard = self._want(node["tensor"], local_box(like, path))
        from torch.distributed.tensor import DTensor

        return lambda: DTensor.from_local(
            shard().to(like.device),
            like.device_mesh,
            like.placements,
            shape=like.shape,
            stride=like.stride(),
        )

    def _want(self, name: str, box: _Box | None) -> Action:
        index = len(self._wanted)
        self._wanted.append((name, box))
        return lambda: self._views[index]


_SHAPED_LIKE_THE_PARAMETER = ("exp_avg", "momentum_buffer", "square_avg", "sum", "prev", "ax")


def _check_groups(target: torch.optim.Optimizer, groups: list[dict[Any, Any]], path: str) -> None:
    own = [len(group["params"]) for group in target.param_groups]
    stored = [len(group.get("params", ())) for group in groups]
    if own != stored:
        raise MismatchError(
            f"the optimizer '{path}' has groups of {own} parameters, but in the checkpoint {stored}"
        )
    for setting in ("betas", "momentum", "alpha", "lr_decay", "rho"):
        if setting in target.defaults and setting not in groups[0]:
            raise MismatchError(
                f"the optimizer '{path}' is of another kind than in the checkpoint, "
                f"which has no '{setting}'"
            )


def _bytes_of(tensor: torch.Tensor) -> bytes:
    data = bytearray(tensor.numel() + 1)
    torch.frombuffer(data, dtype=torch.uint8)[:-1].copy_(tensor)
    return bytes(data[:-1])
