"""Tensors that are not dense or not torch's own, each taken apart into dense ones."""

from typing import Any

import torch
from torch import nn

from ._compat import (
    empty_quantized,
    empty_quantized_per_channel,
    jagged_dimension,
    raw_indices,
    raw_values,
)
from ._value_kinds import Kind

_COMPRESSED_BY_COLUMN = (torch.sparse_csc, torch.sparse_bsc)


def _split_sparse(tensor: torch.Tensor) -> dict[str, Any]:
    tensor = tensor.detach()
    if tensor.layout == torch.sparse_coo:
        indices, values = [raw_indices(tensor)], raw_values(tensor)
    elif tensor.layout in _COMPRESSED_BY_COLUMN:
        indices, values = [tensor.ccol_indices(), tensor.row_indices()], tensor.values()
    else:
        indices, values = [tensor.crow_indices(), tensor.col_indices()], tensor.values()
    return {
        "layout": tensor.layout,
        "shape": tuple(tensor.shape),
        "indices": indices,
        "values": values,
        "is_coalesced": tensor.layout == torch.sparse_coo and tensor.is_coalesced(),
    }


def _build_sparse(_: None, parts: dict[str, Any]) -> torch.Tensor:
    arguments: Any = (*parts["indices"], parts["values"], parts["shape"])
    if parts["layout"] != torch.sparse_coo:
        return torch.sparse_compressed_tensor(
            *arguments, layout=parts["layout"], check_invariants=True
        )
    return torch.sparse_coo_tensor(
        *arguments, is_coalesced=parts["is_coalesced"], check_invariants=True
    )


def _split_quantized(tensor: torch.Tensor) -> dict[str, Any]:
    """By its memory, since ``int_repr`` drops values of the types with 4 and 2 bits."""
    scaling: dict[str, Any]
    if tensor.qscheme() == torch.per_tensor_affine:
        scaling = {"scale": tensor.q_scale(), "zero_point": tensor.q_zero_point()}
    else:
        scaling = {
            "scales": tensor.q_per_channel_scales(),
            "zero_points": tensor.q_per_channel_zero_points(),
            "axis": tensor.q_per_channel_axis(),
        }
    memory = torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())
    geometry = tensor.storage_offset(), tuple(tensor.shape), tensor.stride()
    return {"dtype": tensor.dtype, "memory": memory, "geometry": geometry, "scaling": scaling}


def _build_quantized(_: None, parts: dict[str, Any]) -> Any:
    make: Any = empty_quantized
    if "axis" in parts["scaling"]:
        make = empty_quantized_per_channel
    memory, geometry = parts["memory"], parts["geometry"]
    tensor = make(geometry[1], **parts["scaling"], dtype=parts["dtype"], device=memory.device)
    return tensor.set_(memory.untyped_storage(), *geometry)


def _split_nested(tensor: Any) -> dict[str, Any]:
    tensor = tensor.detach()
    if tensor.layout != torch.jagged:
        return {"members": [member.clone() for member in tensor.unbind()]}
    return {
        "values": tensor.values(),
        "offsets": tensor.offsets(),
        "lengths": tensor.lengths(),
        "jagged_dim": jagged_dimension(tensor),
    }


def _build_nested(_: None, parts: dict[str, Any]) -> Any:
    if "members" in parts:
        return torch.nested.nested_tensor(parts["members"])
    return torch.nested.nested_tensor_from_jagged(**parts)


def is_wrapper(cls: type) -> bool:
    """Whether it is a subclass that keeps its values in inner tensors."""
    return issubclass(cls, torch.Tensor) and hasattr(cls, "__tensor_unflatten__")


def _split_wrapper(tensor: Any) -> dict[str, Any]:
    names, context = tensor.__tensor_flatten__()
    return {
        "inner": {name: getattr(tensor, name) for name in names},
        "context": context,
        "shape": tuple(tensor.shape),
        "strides": tensor.stride(),
    }


def _build_wrapper(cls: Any, parts: dict[str, Any]) -> Any:
    shape = torch.Size(parts["shape"])
    return cls.__tensor_unflatten__(parts["inner"], parts["context"], shape, parts["strides"])


def _is_simple_subclass(cls: Any) -> bool:
    """It has its own memory, and leaves torch's operators as they are."""
    return (
        issubclass(cls, torch.Tensor) and cls.__torch_dispatch__ is torch.Tensor.__torch_dispatch__
    )


def _split_subclass(tensor: torch.Tensor) -> dict[str, Any]:
    return {"data": torch.Tensor.as_subclass(tensor, torch.Tensor).detach(), **vars(tensor)}


def _build_subclass(cls: Any, parts: dict[str, Any]) -> Any:
    tensor = parts["data"].as_subclass(cls)
    vars(tensor).update({name: value for name, value in parts.items() if name != "data"})
    return tensor


def _never(_: type) -> bool:
    return False


_SPARSE = Kind("sparse_tensor", _never, _split_sparse, _build_sparse)
_QUANTIZED = Kind("quantized_tensor", _never, _split_quantized, _build_quantized)
_NESTED = Kind("nested_tensor", _never, _split_nested, _build_nested)
_WRAPPER = Kind("wrapper_tensor", is_wrapper, _split_wrapper, _build_wrapper, names_class=True)
_SUBCLASS = Kind(
    "subclass_tensor", _is_simple_subclass, _split_subclass, _build_subclass, names_class=True
)
TENSOR_KINDS = {kind.name: kind for kind in (_SPARSE, _QUANTIZED, _NESTED, _WRAPPER, _SUBCLASS)}


def is_dense(tensor: torch.Tensor) -> bool:
    """Whether it is a plain tensor or parameter with strides."""
    return (
        type(tensor) in (torch.Tensor, nn.Parameter)
        and tensor.layout == torch.strided
        and not tensor.is_quantized
        and not tensor.is_nested
    )


def tensor_kind_of(tensor: torch.Tensor) -> Kind | None:
    """For a tensor that is neither dense nor a DTensor. None if a checkpoint cannot hold it."""
    if tensor.is_nested:
        return _NESTED
    if type(tensor) not in (torch.Tensor, nn.Parameter):
        return next((kind for kind in (_WRAPPER, _SUBCLASS) if kind.accepts(type(tensor))), None)
    return _QUANTIZED if tensor.is_quantized else None if tensor.is_mkldnn else _SPARSE
