"""Reading the dense tensors, DTensors and arrays of a checkpoint."""

import enum
import functools
import json
from typing import Any, NamedTuple

import torch
from torch import nn

from . import _native
from ._capture_tensors import row_major_strides, storage_size
from ._compat import storage_id
from ._errors import MismatchError
from ._in_place import copy_into
from ._nodes import Action, fact_of, refuse_other_kind, tag_of
from ._sharded import (
    Layout,
    find_mesh,
    is_partial,
    layout_of,
    local_boxes,
    local_shape,
    local_tensor,
    placements_in,
)
from ._state_kinds import is_distributed
from ._tensor_kinds import is_dense


class Role(enum.Enum):
    """The kind of a value. It decides what happens if the value differed between the ranks that
    saved it, and another number of ranks loads it."""

    UNKNOWN = enum.auto()
    """A matrix counts as trained, and anything smaller loads with a warning."""
    TRAINED = enum.auto()
    """The load is refused."""
    BUFFER = enum.auto()
    """Any rank's will do."""
    PER_RANK = enum.auto()
    """The script has marked it so, and it loads with a warning."""


class Place(NamedTuple):
    """What a value inherits from those that hold it."""

    role: Role = Role.UNKNOWN
    resumes: bool = False
    """Whether a new tensor goes back to its device, and shares memory with tensors being filled."""

    def with_role(self, role: Role) -> "Place":
        return self if self.role == Role.PER_RANK else self._replace(role=role)


class ParameterGuide(NamedTuple):
    """A new optimizer has no state yet, so each parameter is the model for its own state."""

    parameter: torch.Tensor
    saved_layout: Layout | None
    """The parameter's at the save. None if it was no DTensor, or the checkpoint does not say."""
    rows: tuple[int, int] | None
    """The first and the count of those that this rank updates, under ``sharding``."""
    present: Any


class SavedAs(NamedTuple):
    dtype: torch.dtype
    is_cpu: bool


def _memory_of(tensor: torch.Tensor) -> tuple[int, int]:
    local = local_tensor(tensor) if is_distributed(tensor) else tensor
    return (
        (storage_id(local.untyped_storage()), local.data_ptr())
        if is_dense(local)
        else (id(local), 0)
    )


class TensorReader:
    """Each method plans a read, and its action may run once ``read`` has."""

    def __init__(self, stored: _native.Stored) -> None:
        self.stored = stored
        self.version, self.rank = stored.version, stored.rank
        self.meshes: dict[int, Any] = {}
        self._wanted: list[tuple[str, tuple[Any, Any] | None]] = []
        self._views: list[torch.Tensor] = []
        self._created: dict[Any, torch.Tensor] = {}
        self._filled: dict[str, tuple[torch.Tensor, Action]] = {}
        self._saved_as: dict[tuple[int, int], SavedAs] = {}

    def read(self) -> None:
        self._views = self.stored.fetch(self._wanted)
        del self.stored  # The core frees it before the actions run.

    def release(self) -> None:
        """The actions refer to this object, so it lives until the garbage collector runs."""
        self._views, self._created, self._filled = [], {}, {}

    def saved_as(self, tensor: torch.Tensor) -> SavedAs | None:
        """What the checkpoint has in the place of a tensor that this load fills."""
        return self._saved_as.get(_memory_of(tensor))

    def identity_of(self, node: Any) -> str:
        """Equal for the nodes of places that held the same tensor at the save."""

        def resolved(part: Any) -> Any:
            if isinstance(part, dict):
                return {
                    key: self.stored.resolve(value) if key == "tensor" else resolved(value)
                    for key, value in part.items()
                    if key != "change"
                }
            return list(map(resolved, part)) if isinstance(part, list) else part

        return json.dumps(resolved(node))

    def source_for(self, like: Any, node: Any, path: str, place: Place, *, is_live: bool) -> Action:
        """The stored tensor over the checkpoint's memory, sharded as ``like`` is, and fit to be
        copied into it. With ``is_live`` it will be, and what was tied to it is tied again."""
        if tag_of(node) != "tensor":
            refuse_other_kind(path, "a dense tensor")
        self.stored.check_fits(node["tensor"], path, like.shape, like.dtype)
        self._note_guide(like, node)
        self._check_rank_count(node, path, place)
        if is_distributed(like):
            source = self._shard(node, like.device_mesh, layout_of(like, path), path)
        else:
            source = self._whole(node, path)
        if is_live and like.dtype == self.stored.type_of(node["tensor"]):
            self._filled.setdefault(self.stored.resolve(node["tensor"]), (like, source))
        return source

    def create(self, node: dict[str, Any], guide: Any, path: str, place: Place) -> Action:
        """A new value with memory of its own. ``guide`` stands in the same place now."""
        tag = str(tag_of(node))
        self._check_rank_count(node, path, place)
        if tag == "tensor":
            make = self._create_tensor(node, guide, path, place)
            if "twin" in node:
                make = functools.partial(
                    self._live_or, self.stored.resolve(node["twin"]), place, make
                )
            name = self.stored.resolve(node[tag])
            # A state that mixes shards and whole tensors may need one stored tensor in both forms.
            key = name, "parameter" in node, "requires_grad" in node, is_distributed(guide)

            def action() -> torch.Tensor:
                tensor = self._once(key, lambda: as_saved(make(), node))
                # It may become the memory of a parameter whose type training has changed.
                self._saved_as[_memory_of(tensor)] = SavedAs(tensor.dtype, "device" not in node)
                return tensor

            return action
        view = self._want(node[tag], None)
        if tag == "bytes":
            return lambda: _bytes_of(view())
        order = node.get("order", "C")
        return lambda: view().numpy().copy(order) if tag == "numpy" else view().numpy().copy()[()]

    def _once(self, key: Any, make: Action) -> torch.Tensor:
        """Creates each tensor once, so that tied tensors are tied again."""
        if key not in self._created:
            self._created[key] = make()
        return self._created[key]

    def _create_tensor(self, node: dict[str, Any], guide: Any, path: str, place: Place) -> Action:
        name, shape = self.stored.resolve(node["tensor"]), self.stored.shape_of(node["tensor"])
        of = guide if isinstance(guide, ParameterGuide) else None
        present = guide if of is None else of.present
        if not isinstance(present, torch.Tensor) or nn.parameter.is_lazy(present):
            present = None
        elif is_dense(present) or is_distributed(present):
            self._note_guide(present, node)
        is_alike = of is not None and shape == list(of.parameter.shape)
        if of is not None and of.rows is not None and is_alike:
            return self._create_rows(name, of.parameter, *of.rows)

        if sharding := self._sharding_for(node, present, of, path):
            shard = self._shard(node, *sharding, path, copies=True)
            return lambda: self._live_or(name, place, shard)
        view = self._whole(node, path)
        device = _device_for(node, None if of else present, place)

        def copy() -> torch.Tensor:
            strides = node.get("strides", row_major_strides(shape))
            empty = torch.empty_strided(shape, strides, dtype=view().dtype, device=device)
            return copy_into(empty, view())

        if "view" not in node:
            return lambda: self._live_or(name, place, lambda: self._once(name, copy))
        return self._create_view(node, view, present, place, device, copy)

    def _create_view(
        self, node: Any, view: Action, present: Any, place: Place, device: Any, copy: Action
    ) -> Action:
        shape, where = self.stored.shape_of(node["tensor"]), node["view"]
        geometry = shape, tuple(node.get("strides", row_major_strides(shape))), where["offset"]
        name = self.stored.resolve(node["tensor"])
        if "base" not in where:
            # The larger tensor is not in the state, but the object has made the same view of it.
            is_same_view = (
                present is not None
                and is_dense(present)
                and (list(present.shape), present.stride(), present.storage_offset()) == geometry
                and (present.dtype, storage_size(present))
                == (self.stored.type_of(name), where["of"])
            )
            make = (lambda: copy_into(present, view())) if is_same_view else copy
            return lambda: self._live_or(name, place, lambda: self._once(name, make))
        base_name = self.stored.resolve(where["base"])
        base_view = self._want(base_name, None)

        def view_of_base() -> Any:
            base = self._live_or(
                base_name,
                place,
                lambda: self._once(base_name, lambda: base_view().to(device, copy=True)),
            )
            if not (is_dense(base) and base.is_contiguous()):
                return self._once(name, copy)
            return base.detach().as_strided(*geometry[:2], base.storage_offset() + geometry[2])

        return lambda: self._live_or(name, place, view_of_base)

    def _live_or(self, name: str, place: Place, make: Action) -> Any:
        """The tensor that the load fills with the same stored one, or else a new one."""
        live, source = self._filled.get(name, (None, make))
        if not place.resumes or live is None:
            return make()
        return copy_into(live, source())

    def _create_rows(self, name: str, parameter: torch.Tensor, first: int, count: int) -> Action:
        box = [first] + [0] * (parameter.dim() - 1), [count, *parameter.shape[1:]]
        view = self._want(name, box)
        rows = parameter.detach().narrow(0, first, count)
        return lambda: copy_into(torch.empty_like(rows, dtype=view().dtype), view())

    def _sharding_for(
        self, node: Any, present: Any, of: ParameterGuide | None, path: str
    ) -> tuple[Any, Layout] | None:
        """The device mesh and the layout of a new tensor. None if it is to be whole."""
        saved, shape = node.get("layout"), self.stored.shape_of(node["tensor"])
        like = present if present is not None and list(present.shape) == shape else None
        if of is not None and list(of.parameter.shape) == shape and saved == of.saved_layout:
            like = of.parameter
        elif of is not None and of.saved_layout is not None and not is_distributed(of.parameter):
            return None
        if like is not None and not (saved and is_partial(saved)):
            if not is_distributed(like):
                return None
            if not is_partial(layout := layout_of(like, path)):
                return like.device_mesh, layout
        if saved is None:
            return None
        neighbours: list[Any] = [present, of and of.parameter]
        nearest = [tensor.device_mesh for tensor in neighbours if is_distributed(tensor)]
        mesh = find_mesh(saved, [*nearest, *self.meshes.values()])
        return None if mesh is None else (mesh, saved)

    def _shard(
        self, node: Any, mesh: Any, layout: Layout, path: str, *, copies: bool = False
    ) -> Action:
        from torch.distributed.tensor import DTensor

        name, saved = node["tensor"], node.get("layout", [])
        now = [[*d[:1], size, *d[2:]] for d, size in zip(layout, mesh.shape, strict=True)]
        if (is_partial(saved) or is_partial(now)) and saved != now:
            raise MismatchError(_partial_fault(path))
        shape, dtype = self.stored.shape_of(name), self.stored.type_of(name)
        boxes = local_boxes(shape, mesh, layout, path)
        views = [self._want(name, (box.offsets, box.shape)) for box in boxes]

        def assemble() -> Any:
            if len(boxes) == 1:
                local = views[0]().clone() if copies else views[0]()
            else:
                local = torch.empty(local_shape(boxes) if boxes else (0,), dtype=dtype)
                for box, view in zip(boxes, views, strict=True):
                    ranges = zip(box.local_offsets, box.shape, strict=True)
                    copy_into(local[tuple(slice(at, at + n) for at, n in ranges)], view())
            return DTensor.from_local(
                local,
                mesh,
                placements_in(layout),
                shape=torch.Size(shape),
                stride=row_major_strides(shape),
            )

        return assemble

    def _whole(self, node: Any, path: str) -> Action:
        if is_partial(node.get("layout", [])):
            raise MismatchError(_partial_fault(path))
        return self._want(node["tensor"], None)

    def _note_guide(self, tensor: torch.Tensor, node: Any) -> None:
        saved = SavedAs(self.stored.type_of(node["tensor"]), "device" not in node)
        self._saved_as[_memory_of(tensor)] = saved

    def _check_rank_count(self, node: Any, path: str, place: Place) -> None:
        name = node[tag_of(node)]
        if place.role == Role.BUFFER or not self.stored.cannot_reshard(name):
            return
        is_matrix = len(self.stored.shape_of(name)) > 1
        is_trained = place.role == Role.TRAINED or (place.role == Role.UNKNOWN and is_matrix)
        self.stored.note_unsharable(path, is_trained)

    def _want(self, name: str, box: tuple[Any, Any] | None) -> Action:
        index = len(self._wanted)
        self._wanted.append((name, box))
        return lambda: self._views[index]


def _partial_fault(path: str) -> str:
    return (
        f"'{path}' has a Partial placement, now or in the checkpoint, so it loads only with the "
        "device mesh and the placements that it was saved with"
    )


def _device_for(node: Any, present: Any, place: Place) -> torch.device:
    if present is not None and not present.is_meta and (present.numel() > 0 or "device" in node):
        return torch.device(present.device)
    accelerator = torch.accelerator.current_accelerator() if "device" in node else None
    is_there = accelerator is not None and torch.accelerator.is_available()
    return torch.device(accelerator if accelerator and is_there and place.resumes else "cpu")


def as_saved(tensor: torch.Tensor, node: Any) -> torch.Tensor:
    """A parameter or a plain tensor over the same memory, as the node says."""
    wants = fact_of(node, "parameter", False), fact_of(node, "requires_grad", False)
    if wants == (isinstance(tensor, nn.Parameter), tensor.requires_grad):
        return tensor
    if wants[0] and not isinstance(tensor, nn.Parameter):
        return nn.Parameter(tensor.detach(), wants[1])
    return tensor.detach().requires_grad_(wants[1])


def _bytes_of(tensor: torch.Tensor) -> bytes:
    data = bytearray(tensor.numel() + 1)
    torch.frombuffer(data, dtype=torch.uint8)[:-1].copy_(tensor)
    return bytes(data[:-1])
