"""Which elements of a DTensor a rank holds, and how a checkpoint describes its sharding."""

import functools
import itertools
import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch

from ._compat import local_shard, norm_partial_class, strided_shard_class

Layout = list[list[Any]]
"""For each dimension of the device mesh: its name, its size, the placement and its arguments."""
_Runs = list[tuple[int, int]]
"""Indices along one dimension, as ranges from a start to an end."""

_MAX_BOXES = 10_000


class Box(NamedTuple):
    offsets: tuple[int, ...]
    shape: tuple[int, ...]
    local_offsets: tuple[int, ...]


def _placement_types() -> Any:
    from torch.distributed.tensor import placement_types

    return placement_types


def _describe(placement: Any, path: str) -> list[Any]:
    known = _placement_types()
    if type(placement) is known.Replicate:
        return ["replicate"]
    if type(placement) is known.Shard:
        return ["shard", placement.dim]
    if type(placement) is strided_shard_class():
        return ["strided_shard", placement.dim, int(placement.split_factor)]
    if type(placement) is known.Partial:
        return ["partial", placement.reduce_op]
    if hasattr(placement, "norm_type"):
        return ["partial_norm", str(placement.norm_type)]
    raise ValueError(
        f"cannot save or load '{path}': it has the placement {placement!r}. Redistribute it to "
        "Shard, Replicate or Partial"
    )


def placements_in(layout: Layout) -> list[Any]:
    known = _placement_types()
    makers = {
        "replicate": known.Replicate,
        "shard": known.Shard,
        "strided_shard": lambda dim, factor: strided_shard_class()(dim, split_factor=factor),
        "partial": known.Partial,
        "partial_norm": lambda order: norm_partial_class()(float(order)),
    }
    return [makers[placement](*arguments) for _, _, placement, *arguments in layout]


def layout_of(tensor: Any, path: str) -> Layout:
    mesh = tensor.device_mesh
    names = mesh.mesh_dim_names or [None] * mesh.ndim
    dimensions = zip(names, mesh.shape, tensor.placements, strict=True)
    return [[name, size, *_describe(placement, path)] for name, size, placement in dimensions]


def is_partial(layout: Layout) -> bool:
    return any(dimension[2].startswith("partial") for dimension in layout)


def find_mesh(layout: Layout, meshes: Iterable[Any]) -> Any:
    """One of ``meshes``, or a slice of one, with the layout's names. Its sizes may be others."""
    names, sizes = tuple(d[0] for d in layout), tuple(d[1] for d in layout)
    found = []
    for mesh in meshes:
        own = mesh.mesh_dim_names or (None,) * mesh.ndim
        if tuple(own) == names:
            found.append(mesh)
        elif None not in names and set(names) < set(own):
            found.append(mesh[names])
    return min(found, key=lambda mesh: tuple(mesh.shape) != sizes, default=None)


def _chunk(length: int, count: int, index: int) -> tuple[int, int]:
    """As torch.chunk cuts: the last chunks may be short or empty."""
    size = -(-length // count)
    return min(size * index, length), min(size * (index + 1), length)


def _select(runs: _Runs, wanted: _Runs) -> _Runs:
    """The indices that stand at the ``wanted`` positions of ``runs``."""
    chosen: _Runs = []
    for first, last in wanted:
        position = 0
        for start, end in runs:
            low = start + max(first - position, 0)
            high = min(end, start + last - position)
            if low < high:
                joins = bool(chosen) and chosen[-1][1] == low
                chosen.append((chosen.pop()[0] if joins else low, high))
            position += end - start
    return chosen


@functools.lru_cache(maxsize=4096)
def _boxes(shape: tuple[int, ...], cuts: tuple[tuple[int, int, int, int], ...]) -> list[Box] | None:
    """Each cut is a tensor's dimension, a split factor, a count of ranks and this rank's index.

    A strided shard first splits the dimension by its factor, and takes a chunk of each split.
    """
    runs = [[(0, size)] for size in shape]
    for dim, factor, count, index in cuts:
        length = sum(end - start for start, end in runs[dim])
        wanted = []
        for start, end in (_chunk(length, factor, split) for split in range(factor)):
            first, last = _chunk(end - start, count, index)
            wanted.append((start + first, start + last))
        runs[dim] = _select(runs[dim], wanted)
    if math.prod(map(len, runs)) > _MAX_BOXES:
        return None
    sides = []
    for own in runs:
        lengths = [end - start for start, end in own]
        positions = itertools.accumulate(lengths, initial=0)
        sides.append(list(zip((start for start, _ in own), lengths, positions, strict=False)))
    return [
        Box(*(tuple(side[field] for side in box) for field in range(3)))
        for box in itertools.product(*(side or [(0, 0, 0)] for side in sides))
    ]


def local_boxes(shape: Iterable[int], mesh: Any, layout: Layout, path: str) -> list[Box]:
    """The boxes that this rank holds, in the order of its local tensor. None outside the mesh."""
    if (coordinate := mesh.get_coordinate()) is None:
        return []
    cuts = tuple(
        (arguments[0], arguments[1] if placement == "strided_shard" else 1, count, index)
        for (_, _, placement, *arguments), count, index in zip(
            layout, mesh.shape, coordinate, strict=True
        )
        if placement.endswith("shard")
    )
    boxes = _boxes(tuple(shape), cuts)
    if boxes is None:
        raise ValueError(
            f"cannot save or load '{path}': this rank holds more than {_MAX_BOXES} separate "
            "blocks of it. Redistribute it to Shard"
        )
    return boxes


def local_shape(boxes: list[Box]) -> tuple[int, ...]:
    return tuple(map(sum, zip(boxes[-1].local_offsets, boxes[-1].shape, strict=True)))


def local_tensor(tensor: Any) -> torch.Tensor:
    local = local_shard(tensor)
    result: torch.Tensor = local.wait() if hasattr(local, "wait") else local  # Of a collective.
    return result
