"""Filling a module from a checkpoint."""

from collections import OrderedDict
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from . import _native
from ._attributes import restore_attributes
from ._capture_tensors import row_major_strides
from ._compat import non_persistent_names, own_buffers, own_parameters, storage_id
from ._errors import MismatchError
from ._in_place import copy_into
from ._nodes import Action, check_keys, fact_of, pairs_of, refuse_other_kind, tag_of
from ._restore_tensors import Place, Role
from ._state_kinds import is_distributed, join
from ._tensor_kinds import is_dense
from ._wrappers import named_parameters, rename_keys, submodules, unwrap

if TYPE_CHECKING:
    from ._restore import Restorer

_Slot = tuple[str, nn.Module, str]
"""A tensor's name in the model, the submodule that holds it, and its name there."""


def fill_module(
    restorer: "Restorer", target: nn.Module, node: Any, path: str, place: Place
) -> Action:
    module, present = unwrap(target), restorer.present_state(target)
    if (pairs := pairs_of(node)) is None:
        refuse_other_kind(path, "a module")
    pairs = rename_keys(pairs, present)
    reshaped, rebound = (set(node.get(fact, ())) for fact in ("reshaped", "replaced"))
    other_objects = rebound.difference(node.get("repointed", ()))
    slots = rename_keys(_slots_of(module, reshaped), {*present, *pairs})
    # Training may give a module a buffer, or fill one that began as None.
    gained = [
        key
        for key in pairs
        if key not in present
        and key in slots
        and (slots[key][0] in reshaped or _is_empty_buffer(*slots[key][1:]))
    ]
    check_keys(present, dict.fromkeys(key for key in pairs if key not in gained), path)

    as_buffer, as_parameter = place.with_role(Role.BUFFER), place.with_role(Role.TRAINED)
    actions: dict[Any, Action] = {}
    replaced: list[Any] = []
    unshared: list[Any] = []
    same_objects: set[Any] = set()
    for key, value in present.items():
        inner, at = pairs[key], join(path, key)
        name, owner, leaf = slots.get(key, ("", None, ""))
        is_buffer = owner is not None and leaf in own_buffers(owner)
        here = as_buffer if is_buffer else as_parameter if owner is not None else place
        if not isinstance(value, torch.Tensor) or str(key).endswith("_extra_state"):
            actions[key] = restorer.create(inner, value, at, here)
            continue
        if value.is_meta:
            raise ValueError(f"'{at}' is on the meta device. Use to_empty()")
        if nn.parameter.is_lazy(value):  # It takes its shape from what it loads.
            create = restorer.create(inner, None, at, here)
            actions[key] = create if inner is not None else _constant(value)
            continue
        if inner is None:
            refuse_other_kind(at, "a tensor")
        is_simple = (is_dense(value) or is_distributed(value)) and tag_of(inner) == "tensor"
        if owner is not None and is_simple and is_dense(value) and restorer.resumes_training:
            _note_holder(restorer, inner, owner, leaf)
        if is_buffer and not is_distributed(value):
            buffer, first = own_buffers(owner)[leaf], restorer.baseline.buffers
            group = (here.role, "buffers") if restorer.knows_ties else path
            has_other_memory = name in rebound or first.is_replaced(owner, leaf)
            is_same_memory = not (
                name in reshaped or has_other_memory or not restorer.claim(buffer, inner, group)
            )
            if (
                has_other_memory
                and name not in other_objects
                and first.is_same_object(owner, leaf)
                and restorer.claim(buffer, inner, group)
            ):
                same_objects.add(key)
            is_converted = is_simple and is_dense(buffer) and value.data_ptr() != buffer.data_ptr()
            if is_converted and not is_same_memory and name not in reshaped:
                unshared.append(key)  # Only the module's own load can convert the value back.
                is_same_memory = True
            own = _buffer_action(restorer, buffer, value, inner, at, here, is_same_memory)
            if own is not None:
                replaced.append(key)
                actions[key] = own if name in reshaped else _in_type_of(value, own)
                continue
        is_replaced = name in reshaped and restorer.resumes_training and is_dense(value)
        if is_replaced:
            replaced.append(key)
            restorer.reshaped_parameters.add(id(own_parameters(owner)[leaf]))
        if is_replaced or not is_simple or (owner is None and value.numel() == 0):
            actions[key] = restorer.create(inner, value, at, here)
        else:
            actions[key] = restorer.tensors.source_for(
                value, inner, at, here, is_live=owner is not None
            )
    resumed = as_buffer._replace(resumes=True)
    additions = {key: restorer.create(pairs[key], None, join(path, key), resumed) for key in gained}

    def action() -> nn.Module:
        if restorer.is_tracked:  # First, since a module's train() may change its weights.
            _restore_modes(target, node.get("training", {}))
        loaded: Any = OrderedDict((key, make()) for key, make in actions.items())
        loaded._metadata = getattr(present, "_metadata", None)
        for key in unshared:
            _, owner, leaf = slots[key]
            _set_buffer(owner, leaf, own_buffers(owner)[leaf].clone(), key in same_objects)
        for key in replaced:
            _, owner, leaf = slots[key]
            if leaf in own_buffers(owner):
                _set_buffer(owner, leaf, loaded[key], key in same_objects)
            else:
                own_parameters(owner)[leaf].grad = None
                own_parameters(owner)[leaf].data = loaded[key]
        _load(module, loaded, path, has_all=_saves_all_parameters(slots, present))
        for key, make in additions.items():
            own_buffers(slots[key][1])[slots[key][2]] = make()
        if restorer.is_tracked:
            restore_attributes(dict(submodules(module)), node)
        if restorer.resumes_training and (frozen := fact_of(node, "frozen")) is not None:
            _restore_frozen(module, set(frozen), path, restorer.tensors.rank)
        return target

    return action


def _set_buffer(owner: nn.Module, leaf: str, new: torch.Tensor, keeps_object: bool) -> None:
    if keeps_object and is_dense(new):
        own_buffers(owner)[leaf].data = new
    else:
        own_buffers(owner)[leaf] = new


def _buffer_action(
    restorer: "Restorer",
    buffer: torch.Tensor,
    value: torch.Tensor,
    node: Any,
    path: str,
    place: Place,
    is_same_memory: bool,
) -> Action | None:
    """Gives the tensor that is to be the buffer. None if torch can load into the present one.

    ``value`` is the buffer's entry in the state dict.
    """
    is_simple = is_dense(value) and tag_of(node) == "tensor"
    if is_same_memory and not is_simple:
        return restorer.fill_if_alike(buffer, node, path, place)
    if not is_same_memory or restorer.tensors.stored.shape_of(node["tensor"]) != list(value.shape):
        return restorer.create(node, value, path, place)
    if all(
        stride != 0 or size < 2 for stride, size in zip(value.stride(), value.shape, strict=True)
    ):
        return None
    # Torch cannot load into an expanded tensor.
    if node.get("strides") != list(value.stride()):
        return restorer.create(node, value, path, place)
    source = restorer.tensors.source_for(value, node, path, place, is_live=True)
    return lambda: copy_into(buffer, source())


def _in_type_of(present: torch.Tensor, make: Action) -> Action:
    """Training has kept the buffer's type, so another one comes from an edit of the script."""

    def action() -> Any:
        new = make()
        is_float = is_dense(new) and new.is_floating_point() and present.is_floating_point()
        return new.to(present.dtype) if is_float and new.shape == present.shape else new

    return action


def _note_holder(restorer: "Restorer", node: Any, owner: nn.Module, leaf: str) -> None:
    """Training may have made a buffer share the memory of another buffer or of a parameter."""
    resolve, view = restorer.tensors.stored.resolve, node.get("view", {})
    name = resolve(node["tensor"])
    is_first = name not in restorer.holders
    restorer.holders.setdefault(name, (owner, leaf))
    if leaf not in own_buffers(owner) or (is_first and "base" not in view):
        return
    base_name = resolve(view["base"]) if "base" in view else name

    def share() -> None:
        if base_name not in restorer.holders:
            return
        holder, key = restorer.holders[base_name]
        own = own_buffers(owner)[leaf]
        base = (own_buffers if key in own_buffers(holder) else own_parameters)(holder)[key]
        if (own.dtype, own.device) != (base.dtype, base.device) or own.is_set_to(base):
            return
        if "base" not in view:
            own_buffers(owner)[leaf] = base
        elif base.is_contiguous() and storage_id(own.untyped_storage()) != storage_id(
            base.untyped_storage()
        ):
            strides = node.get("strides", row_major_strides(own.shape))
            offset = base.storage_offset() + view["offset"]
            own_buffers(owner)[leaf] = base.detach().as_strided(own.shape, strides, offset)

    restorer.last.append(share)


def _is_empty_buffer(owner: nn.Module, name: str) -> bool:
    return name in own_buffers(owner) and own_buffers(owner)[name] is None


def _constant(value: Any) -> Action:
    return lambda: value


def _slots_of(module: nn.Module, reshaped: set[str]) -> dict[str, Any]:
    parts = dict(submodules(module))
    names = {
        join(name, key)
        for name, part in parts.items()
        for key, _ in (*own_parameters(part).items(), *own_buffers(part).items())
        if key not in non_persistent_names(part)
    }
    places = ((name, *name.rpartition(".")[::2]) for name in names | reshaped)
    return {name: (name, parts[owner], leaf) for name, owner, leaf in places if owner in parts}


def _saves_all_parameters(slots: dict[str, _Slot], present: Any) -> bool:
    """A model may leave some out of its state dict, as one with adapters does its frozen base."""
    return all(
        key in present or dict(own_parameters(owner).items()).get(leaf) is None
        for key, (_, owner, leaf) in slots.items()
    )


def _load(module: nn.Module, loaded: Any, path: str, *, has_all: bool) -> None:
    try:
        module.load_state_dict(loaded)
    except RuntimeError:
        if has_all:
            raise
        if unexpected := module.load_state_dict(loaded, strict=False).unexpected_keys:
            raise MismatchError(
                f"'{path}' does not load '{unexpected[0]}', though its own state_dict has that"
            ) from None


def _restore_modes(module: nn.Module, changes: dict[str, bool]) -> None:
    """``changes`` has the modules whose mode differs from their parent's."""
    modes: dict[str, bool] = {}
    for name, part in submodules(module) if changes else ():
        modes[name] = changes[name] if name in changes else modes[name.rpartition(".")[0]]
        if part.training != modes[name]:
            part.train(modes[name])


def _restore_frozen(module: nn.Module, frozen: set[str], path: str, rank: int) -> None:
    changed = []
    for name, parameter in named_parameters(module).items():
        can_train = parameter.is_floating_point() or parameter.is_complex()
        if can_train and parameter.requires_grad == (name in frozen):
            parameter.requires_grad = name not in frozen
            changed.append(name)
    if changed and rank == 0:
        more = f", and {len(changed) - 1} more parameters are changed too" if changed[1:] else ""
        state = "frozen" if changed[0] in frozen else "trained"
        _native.notify(f"'{join(path, changed[0])}' is now {state}, as it was at the save{more}")
