"""From dense tensors, DTensors and arrays to their nodes in a checkpoint."""

import math
from typing import Any, NamedTuple, NoReturn

import torch
import torch.distributed as dist

from . import _native
from ._compat import storage_id
from ._native import Comparison, Sharing
from ._sharded import Box, Layout, is_partial, layout_of, local_boxes, local_shape, local_tensor
from ._state_kinds import is_distributed, numpy
from ._tensor_kinds import is_dense


def refuse(path: str, why: str) -> NoReturn:
    raise ValueError(f"cannot save '{path}': {why}")


def row_major_strides(shape: Any) -> tuple[int, ...]:
    return tuple(math.prod(max(size, 1) for size in shape[d + 1 :]) for d in range(len(shape)))


def storage_size(tensor: torch.Tensor) -> int:
    """In elements."""
    return tensor.untyped_storage().nbytes() // tensor.element_size()


def _address_of(tensor: torch.Tensor) -> int:
    local = local_tensor(tensor) if is_distributed(tensor) else tensor
    return storage_id(local.untyped_storage()) if is_dense(local) else id(local)


class _Member(NamedTuple):
    """One of the saved tensors that lie in a storage."""

    tensor: torch.Tensor
    node: dict[str, Any]
    sharing: Sharing
    fills_storage: bool

    @property
    def is_own(self) -> bool:
        return self.sharing is Sharing.OWN


def _geometry_of(tensor: torch.Tensor) -> tuple[Any, ...]:
    return tensor.storage_offset(), tensor.shape, tensor.stride()


def _link(members: list[_Member]) -> None:
    size = storage_size(members[0].tensor)
    base = next((member for member in members if member.fills_storage), None)
    other = next((m for m in members if m.fills_storage and m.sharing is not Sharing.BUFFER), None)
    for tensor, node, sharing, fills_storage in members:
        if base is None and tensor.numel() != size:
            node["view"] = {"offset": tensor.storage_offset(), "of": size}
        elif base is not None and not (fills_storage and tensor.shape == base.tensor.shape):
            node["view"] = {"offset": tensor.storage_offset(), "base": base.node["tensor"]}
        elif other is not None and sharing is Sharing.BUFFER:
            # The core ties equal tensors, but never a buffer to a parameter.
            node["view"] = {"offset": 0, "base": other.node["tensor"]}
        if base is None and sharing is Sharing.BUFFER:
            others = (m for m in members if m.sharing is not sharing)
            twins = (m for m in others if _geometry_of(m.tensor) == _geometry_of(tensor))
            if (twin := next(twins, None)) is not None:
                node["twin"] = twin.node["tensor"]


class _Shard(NamedTuple):
    """What this rank holds of a DTensor."""

    mesh: Any  # Kept, so that no other mesh gets its id.
    layout: Layout
    whole: list[int]
    boxes: list[Box]
    sharing: Sharing
    comparison: Comparison


def _describe_shard(tensor: Any, local: torch.Tensor, path: str, sharing: Sharing) -> _Shard:
    layout, mesh = layout_of(tensor, path), tensor.device_mesh
    boxes = local_boxes(tensor.shape, mesh, layout, path)
    if boxes and local_shape(boxes) != local.shape:
        refuse(
            path,
            f"its placements give this rank the shape {list(local_shape(boxes))}, but the "
            f"local tensor has {list(local.shape)}. Track convoy.PerRank(tensor.to_local())",
        )
    coordinate = mesh.get_coordinate() or ()
    copies = [i for d, i in zip(layout, coordinate, strict=False) if d[2] == "replicate"]
    if sharing == Sharing.OWN or (not copies and mesh.size() == dist.get_world_size()):
        comparison = Comparison.NONE  # No other rank holds these elements.
    else:
        comparison = Comparison.CHECKSUM
    if sharing != Sharing.OWN:
        # A first guess at who stores it. The comparison between the ranks settles that.
        sharing = Sharing.SHARD_COPY if any(copies) else Sharing.SHARD
        sharing = sharing if boxes else Sharing.SHARD_ELSEWHERE
        comparison = Comparison.ALWAYS_DIFFERS if is_partial(layout) else comparison
    nothing = Box(*[(0,) * tensor.dim()] * 3)
    return _Shard(mesh, layout, list(tensor.shape), boxes or [nothing], sharing, comparison)


class TensorEncoder:
    def __init__(self, captured: _native.Captured) -> None:
        self._captured = captured
        self._by_storage: dict[int, list[_Member]] = {}
        self._shards: dict[tuple[Any, ...], _Shard] = {}

    def has_memory_of(self, tensor: torch.Tensor) -> bool:
        return _address_of(tensor) in self._by_storage

    def encode_dense(
        self, tensor: torch.Tensor, path: str, sharing: Sharing, comparison: Comparison
    ) -> dict[str, Any]:
        name, address, is_usual = self._captured.add_dense(path, tensor, sharing, comparison)
        node: dict[str, Any] = {"tensor": name}
        members = self._by_storage.setdefault(address, [])
        if not tensor.is_cpu:
            node["device"] = tensor.device.type
        if is_usual:
            members.append(_Member(tensor, node, sharing, True))
        elif not self._captured.is_last_a_shard:
            if tensor.stride() != row_major_strides(tensor.shape):
                node["strides"] = tensor.stride()
            if tensor.numel() > 0 and not tensor.is_conj() and not tensor.is_neg():
                fills = tensor.numel() == storage_size(tensor) and tensor.is_contiguous()
                members.append(_Member(tensor, node, sharing, fills))
        return node

    def link_views(self) -> None:
        """Notes which tensors are views, so that they share their memory again after a load."""
        for members in self._by_storage.values():
            if len(members) == 1 and members[0].fills_storage:
                continue
            for dtype, is_own in {(m.tensor.dtype, m.is_own) for m in members}:
                _link([m for m in members if (m.tensor.dtype, m.is_own) == (dtype, is_own)])

    def encode_buffer(
        self, value: Any, path: str, sharing: Sharing, comparison: Comparison
    ) -> dict[str, Any]:
        """For bytes, and NumPy's arrays and scalars."""
        if type(value) is bytes:
            data = torch.frombuffer(bytearray(value) + b"\0", dtype=torch.uint8)[:-1]
            return {"bytes": self._captured.add(path, data, sharing, comparison)}
        np = numpy()
        if value.dtype.kind not in "biufc" or value.dtype.char in "gG":
            refuse(path, f"a checkpoint holds no NumPy values of type {value.dtype}. Use tolist()")
        array = np.require(value, value.dtype.newbyteorder("="), ["C", "W", "A"])
        if min(array.strides, default=0) < 0:
            array = array.copy()
        name = self._captured.add(path, torch.from_numpy(array), sharing, comparison)
        if not isinstance(value, np.ndarray):
            return {"numpy_scalar": name}
        return {"numpy": name, "order": "F"} if np.isfortran(value) else {"numpy": name}

    def encode_sharded(self, tensor: Any, path: str, sharing: Sharing) -> dict[str, Any]:
        local = local_tensor(tensor)
        if not is_dense(local):
            refuse(path, f"a checkpoint holds no DTensor whose shards are {type(local).__name__}")
        # A model has many tensors that are sharded alike.
        key = id(tensor.device_mesh), tensor.placements, tensor.shape, local.shape, sharing
        if (shard := self._shards.get(key)) is None:
            shard = self._shards[key] = _describe_shard(tensor, local, path, sharing)
        name = self._captured.add_shard(
            path, local, shard.sharing, shard.comparison, shard.whole, shard.boxes
        )
        self._by_storage.setdefault(storage_id(local.untyped_storage()), [])
        node = {"tensor": name, "layout": shard.layout}
        return node if tensor.is_cpu else {**node, "device": tensor.device.type}
