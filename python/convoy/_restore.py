"""From a checkpoint to a Python state, in two steps: check and read, and only then change.

The first walk gives each place an *action*. It runs once all tensors are read, and returns the
value for that place: the present object, filled, or else a new one.
"""

import copy
import functools
import json
from collections import defaultdict
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

import torch
from torch import nn

from . import _native
from ._baseline import Baseline
from ._errors import MismatchError
from ._exact_load import exact_optimizer_loads
from ._in_place import (
    are_alike,
    copy_into,
    holds_objects,
    is_fixed,
    refill,
    replace,
    set_attributes_anyway,
)
from ._nodes import (
    BUFFER_TAGS,
    Action,
    builder_for,
    check_keys,
    fact_of,
    holds_tensors,
    items_of,
    kind_in,
    pairs_of,
    parts_of,
    plain_value,
    refuse_other_kind,
    tag_of,
    with_instance_attributes,
)
from ._optimizer_parts import parameters_in
from ._per_rank import PerRank
from ._restore_imported import fit_imported
from ._restore_module import fill_module
from ._restore_optimizer import fill_optimizer
from ._restore_tensors import ParameterGuide, Place, Role, TensorReader, as_saved
from ._state_kinds import MAPPINGS, RESERVED_PREFIX, is_distributed, is_stateful, join
from ._tensor_kinds import is_dense, tensor_kind_of
from ._value_kinds import Kind, class_name, kind_of
from ._walk import members_of, walk
from ._wrappers import rename_keys, unwrap


def stage(
    state: MutableMapping[str, Any], stored: _native.Stored, baseline: Baseline, *, is_tracked: bool
) -> Callable[[], None]:
    """Returns what fills ``state``. Entries that only the checkpoint has are added if they are
    plain values or ``state`` is empty; objects among them are otherwise passed over or refused."""
    root = json.loads(stored.state)
    if is_fitted := stored.is_imported and bool(state):
        root = fit_imported(root, state, stored.rank)
    nodes = pairs_of(root) or {}
    for key in () if is_fitted else state:
        if key not in nodes and not str(key).startswith(RESERVED_PREFIX):
            raise MismatchError(f"the checkpoint has no '{key}'")
    restorer = Restorer(state, stored, root, baseline, is_tracked)
    actions = {}
    # Modules come first, since an optimizer's state depends on what becomes of its parameters.
    for key, node in sorted(nodes.items(), key=lambda pair: _holds_optimizer(state.get(pair[0]))):
        if key not in state:
            if str(key).startswith(RESERVED_PREFIX):
                continue
            if is_tracked or (state and tag_of(node) == "tensor"):
                raise MismatchError(f"the checkpoint has '{key}', but the state does not")
            if state and holds_tensors(node):
                continue
        place = Place(resumes=is_tracked)
        actions[key] = restorer.fill(state.get(key), node, str(key), place, must_stay=is_tracked)
    restorer.tensors.read()

    def apply() -> None:
        with torch.no_grad(), exact_optimizer_loads(restorer.tensors):
            restorer.load_unchecked()
            for key in (key for key in nodes if key in actions):
                value = actions[key]()
                if not is_tracked:
                    state[key] = value
                elif value is not state[key]:
                    set_attributes_anyway(state[key], value, key)
            for action in restorer.last:
                action()
        restorer.release()

    return apply


def _holds_optimizer(value: Any) -> bool:
    return any(isinstance(inner, torch.optim.Optimizer) for _, inner in walk({"": value}))


class Restorer:
    """Restores one state. A loop's state is *tracked*: its containers may gain, lose and replace
    tensors. A Checkpointer's state is fixed: the checkpoint must match its tensors."""

    def __init__(
        self,
        state: Mapping[str, Any],
        stored: _native.Stored,
        root: Any,
        baseline: Baseline,
        is_tracked: bool,
    ) -> None:
        self.baseline = baseline
        self.is_tracked = is_tracked
        self.tensors = TensorReader(stored)
        self.last: list[Action] = []
        self.parameters = parameters_in(state)
        self.reshaped_parameters: set[int] = set()
        self.holders: dict[str, tuple[nn.Module, str]] = {}
        """By stored tensor, the first module that holds it, and its name there."""
        self.resumes_training = is_tracked
        """Otherwise only weights are loaded, and the script decides what is frozen."""
        self._own = None if stored.own is None else json.loads(stored.own)
        self._filled: set[int] = set()
        self._claims: dict[tuple[int, Any], str] = {}
        self._not_dense: dict[str, Action] = {}
        """By stored tensor, so that the places that shared it do so again."""
        self._optimized: set[int] = set()
        self._replaced = set(fact_of(root, "replaced", ()) if is_tracked else ())
        self._removed = set(fact_of(root, "removed", ()) if is_tracked else ())
        self._containers: dict[int, Any] = {}
        self._present: dict[int, tuple[Any, Any]] = {}
        self._unchecked: list[tuple[Any, Any, Action]] = []
        for _, value in walk(state):
            self._survey(value)

    def _survey(self, value: Any) -> None:
        inner = [value]
        if isinstance(value, torch.optim.Optimizer):
            self.resumes_training = True
            inner = [p for group in getattr(value, "param_groups", ()) for p in group["params"]]
            self._optimized.update(map(id, inner))
        elif is_stateful(value):
            inner = [member for _, member in walk({"": self.present_state(value)})]
        meshes = (tensor.device_mesh for tensor in inner if is_distributed(tensor))
        self.tensors.meshes.update((id(mesh), mesh) for mesh in meshes)

    def release(self) -> None:
        """Frees the checkpoint's memory, and the tensors that the load has replaced."""
        self.tensors.release()
        self._present.clear()
        self._not_dense.clear()

    def claim(self, target: torch.Tensor, node: Any, group: Any) -> bool:
        """False if another place of the group fills this tensor from another stored one.

        Places are compared only within a group, since a save ties no tensors across groups.
        """
        identity = self.tensors.identity_of(node)
        return self._claims.setdefault((id(target), group), identity) == identity

    @property
    def knows_ties(self) -> bool:
        return self.tensors.version > 1 and not self.tensors.stored.is_imported

    def present_state(self, owner: Any) -> Any:
        """An object's state dict, which may be costly or a collective, and so is taken once."""
        if id(owner) not in self._present:
            bare = unwrap(owner) if isinstance(owner, nn.Module) else owner
            self._present[id(owner)] = owner, bare.state_dict()
        return self._present[id(owner)][1]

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

    def fill(
        self, target: Any, node: Any, path: str, place: Place, *, must_stay: bool = False
    ) -> Action:
        """``must_stay`` means that the script can reach the value only through ``target``."""
        if isinstance(target, PerRank) or tag_of(node) == "per_rank":
            return self._fill_own(target, node, path, place)
        if path in self._removed:
            return self.create(node, None, path, place)
        if path in self._replaced and not must_stay and not holds_objects(target):
            return self.create(node, target, path, place)  # The script may still use the old one.
        if isinstance(target, dict | list) and path not in self._replaced:
            # One container in two places stays one, since training has replaced it in neither.
            if id(target) in self._containers and self.is_tracked and self.tensors.version > 1:
                return lambda: target
            self._containers[id(target)] = target
        if isinstance(target, torch.Tensor):
            return self._fill_tensor(target, node, path, place, must_stay)
        if isinstance(target, torch.Generator):
            own = place.with_role(Role.BUFFER)
            state = self.tensors.source_for(target.get_state(), node, path, own, is_live=False)
            return lambda: target.set_state(state().clone())
        if isinstance(target, nn.Module):
            return fill_module(self, target, node, path, place)
        if isinstance(target, torch.optim.Optimizer):
            return fill_optimizer(self, target, node, path, place)
        if is_stateful(target):
            present = self.present_state(target)
            action = self.create(node, present, path, place._replace(resumes=True))
            self._unchecked.append((target, present, action))
            return lambda: target
        if (kind := kind_in(node)) is not None and not kind.name.endswith("_tensor"):
            return self._fill_kind(kind, target, node, path, place)
        is_container = pairs_of(node) is not None or items_of(node) is not None
        if is_container and kind is None and isinstance(target, dict | list | tuple):
            return self._fill_container(target, node, path, place)
        if self._must_match(target):
            refuse_other_kind(path, f"a {type(target).__name__}")
        created = self.create(node, None, path, place)
        return lambda: replace(target, created(), self._filled)

    def _must_match(self, value: Any) -> bool:
        """Whether it is an error if the checkpoint has nothing for the value."""
        return holds_objects(value) if self.is_tracked else is_fixed(value)

    def _fill_tensor(self, target: Any, node: Any, path: str, place: Place, stays: bool) -> Action:
        change = fact_of(node, "change") if self.is_tracked else None
        is_tensor = tag_of(node) == "tensor" or fact_of(node, "kind", "").endswith("_tensor")
        is_simple = (is_dense(target) or is_distributed(target)) and tag_of(node) == "tensor"
        can_go = not stays and not target.requires_grad
        if change and id(target) in self._optimized and fact_of(node, "requires_grad"):
            self._optimized.remove(id(target))  # Its optimizer needs it to stay the same object.
            self.reshaped_parameters.add(id(target))
        elif change == "replaced" and not stays:
            return self.create(node, target, path, place)
        if not is_tensor and not (can_go and self.is_tracked):
            refuse_other_kind(path, "a tensor")
        if not is_tensor:
            return self.create(node, None, path, place)
        # Before a roll-back, training may have put a tensor here that is also used elsewhere.
        is_later = self.baseline.change_in_container(path, target) == "replaced"
        if can_go and (is_later or (self.knows_ties and not self.claim(target, node, place.role))):
            return self.create(node, target, path, place)
        if can_go and not is_simple:
            return self.fill_if_alike(target, node, path, place)
        if is_simple and (change is None or is_distributed(target)):
            source = self.tensors.source_for(target, node, path, place, is_live=True)
            take = copy_into
        else:
            source, take = self.create(node, target, path, place), _take_over

        def action() -> Any:
            take(target, source())
            if self.is_tracked and self.tensors.version > 1 and target.is_leaf:
                target.requires_grad = fact_of(node, "requires_grad", False)
            return target

        return action

    def fill_if_alike(self, target: torch.Tensor, node: Any, path: str, place: Place) -> Action:
        """Where the present tensor or the stored one is not dense. It may return a new tensor."""
        if (kind := kind_in(node)) is None or not kind.name.endswith("_tensor"):
            return self.create(node, None, path, place)
        make = self._create_kind(kind, node, target, path, place)

        @functools.cache
        def action() -> Any:
            source = make()
            if not are_alike(target, source):
                return source
            if self.is_tracked and target.is_leaf and target.requires_grad != source.requires_grad:
                target.requires_grad = source.requires_grad
            return refill(target, source)

        self._not_dense[self.tensors.identity_of(node)] = action
        return action

    def _fill_own(self, target: Any, node: Any, path: str, place: Place) -> Action:
        if isinstance(target, PerRank):
            place = place._replace(role=Role.PER_RANK)
        if tag_of(node) == "per_rank":
            trains = any(
                isinstance(v, nn.Module | torch.optim.Optimizer) for _, v in walk({"": target})
            )
            if trains and self.tensors.stored.has_other_rank_count:
                self.tensors.stored.note_unsharable(path, False)
            if self._own is None:
                return lambda: target
            node = self._own[node["per_rank"]]
        if target is not None and not isinstance(target, PerRank):
            return self.fill(target, node, path, place)
        box = PerRank(None) if target is None else target
        inner = self.fill(box.value, node, path, place)

        def action() -> Any:
            box.value = inner()
            return box

        return action

    def _fill_kind(self, kind: Kind, target: Any, node: Any, path: str, place: Place) -> Action:
        is_same_class = node.get("class") in (None, class_name(type(target)))
        if not (is_same_class and kind_of(target) is kind):
            # A plain container may stand in for one of a subclass, and its members are filled.
            is_stand_in = isinstance(target, dict if pairs_of(node) is not None else list | tuple)
            if not is_stand_in and self._must_match(target):
                refuse_other_kind(path, f"a {type(target).__name__}")
            parts = self.fill(target if is_stand_in else None, parts_of(node), path, place)
            build = builder_for(node, None, path)
            return lambda: build(parts())
        present = kind.split(target)
        # An inner defaultdict's factory is not stored, but the outer one's can make it again.
        if isinstance(target, defaultdict) and target.default_factory is not None:
            for key, member in (pairs_of(node) or {}).items():
                if key not in present and fact_of(member, "class") == class_name(defaultdict):
                    present[key] = target.default_factory()
        parts = self.fill(present, parts_of(node), path, place)

        def action() -> Any:
            new = parts()
            if id(target) in self._filled or not kind.assign or kind.assign(target, new) is False:
                return with_instance_attributes(kind.build(type(target), new), node)
            self._filled.add(id(target))
            return with_instance_attributes(target, node)

        return action

    def _fill_container(self, target: Any, node: Any, path: str, place: Place) -> Action:
        pairs, items = pairs_of(node), items_of(node) or []
        if isinstance(target, dict) != (pairs is not None):
            if self._must_match(target):
                refuse_other_kind(path, "a dict" if pairs is None else "a sequence")
            return self.create(node, None, path, place)
        own = dict(members_of(target))
        stored = dict(enumerate(items)) if pairs is None else pairs
        if is_fixed(target):
            stored = rename_keys(stored, own)
            # A module's state dict shares its memory with the module.
            is_strict = "_metadata" in getattr(target, "__dict__", ())
            kept = [k for k in own if k in stored or join(path, k) not in self._removed]
            needed = [k for k in kept if k in stored or is_strict or self._must_match(own[k])]
            given = [
                k
                for k, v in stored.items()
                if k in own or ((pairs is None or holds_tensors(v)) and not self.is_tracked)
            ]
            check_keys(needed, given, path)
        actions = {k: self.fill(own.get(k), v, join(path, k), place) for k, v in stored.items()}
        make = _container_maker(node)
        return lambda: replace(target, make(actions), self._filled)

    def create(self, node: Any, guide: Any, path: str, place: Place) -> Action:
        """A new value for an object's ``load_state_dict``, or for a place that has none.

        ``guide`` stands in the same place now. It shows tensors' devices and sharding.
        """
        tag = tag_of(node)
        present = guide.present if isinstance(guide, ParameterGuide) else guide
        if is_stateful(present) and tag is not None:
            return self.fill(present, node, path, place)
        if tag == "per_rank":
            if self._own is None:
                return lambda: guide
            is_boxed = guide is None or isinstance(guide, PerRank)
            inner = getattr(guide, "value", None) if is_boxed else guide
            own = self.create(self._own[node["per_rank"]], inner, path, place)
            return lambda: PerRank(own()) if is_boxed else own()
        if isinstance(present, PerRank):
            boxed = self.create(node, present.value, path, place._replace(role=Role.PER_RANK))
            return lambda: PerRank(boxed())
        if isinstance(present, torch.Generator) and tag == "tensor":
            return self.fill(present, node, path, place)
        if tag in BUFFER_TAGS:
            return self.tensors.create(node, guide, path, place)
        if (kind := kind_in(node)) is not None:
            make = self._create_kind(kind, node, present, path, place)
            if not kind.name.endswith("_tensor"):
                return make
            identity = self.tensors.identity_of(node)
            self._not_dense.setdefault(identity, functools.cache(make))
            return lambda: self._not_dense[identity]()
        pairs, items = pairs_of(node), items_of(node)
        if pairs is None and items is None:
            return lambda: plain_value(node)
        guides = dict(members_of(present))
        stored = dict(enumerate(items or ())) if pairs is None else rename_keys(pairs, guides)
        actions = {}
        for key, value in stored.items():
            inner = guides.get(key)
            if isinstance(guide, ParameterGuide):
                inner = guide._replace(present=inner)
            actions[key] = self.create(value, inner, join(path, key), place)
        make_container = _container_maker(node)
        return lambda: _with_metadata(make_container(actions), present)

    def _create_kind(self, kind: Kind, node: Any, present: Any, path: str, place: Place) -> Action:
        is_tensor = isinstance(present, torch.Tensor)
        is_alike = kind is (
            tensor_kind_of(present) if is_tensor and not is_dense(present) else kind_of(present)
        )
        build = builder_for(node, present, path)
        parts = self.create(parts_of(node), kind.split(present) if is_alike else None, path, place)
        if kind.name.endswith("_tensor"):
            return lambda: as_saved(build(parts()), node)

        def action() -> Any:
            value = build(parts())
            if is_alike and isinstance(present, defaultdict):  # A function is not stored.
                value.default_factory = present.default_factory
            return value

        return action


def _container_maker(node: Any) -> Callable[[dict[Any, Action]], Any]:
    if (tag := tag_of(node)) in MAPPINGS:
        return lambda actions: MAPPINGS[str(tag)]({key: make() for key, make in actions.items()})
    return lambda actions: (tuple if tag else list)(make() for make in actions.values())


def _with_metadata(state: Any, present: Any) -> Any:
    """A module's ``load_state_dict`` reads its submodules' versions there."""
    if isinstance(present, MAPPINGS["ordered_dict"]) and type(state) is type(present):
        vars(state).update(vars(present))
    return state


def _take_over(target: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
    """Gives a tensor another shape, type or layout, and leaves it the same Python object."""
    if is_dense(target) and is_dense(source):
        target.grad = None
        target.data = source.detach()
    elif are_alike(target, source):
        refill(target, source)
    elif target.layout in (torch.strided, torch.jagged, torch.sparse_coo):
        target.copy_(source)
    else:
        target.resize_as_sparse_(source).copy_(source)
    return target
