"""A description of any state that is equal only if types, layouts, nesting and bits all are."""

import dataclasses
import hashlib
import random
import types
from collections import defaultdict, deque
from collections.abc import Mapping

import numpy as np
import torch
from torch import nn

import convoy


def describe_tensor(tensor):
    facts = [type(tensor).__name__, str(tensor.dtype), str(tensor.layout), tensor.requires_grad]
    tensor = tensor.detach()
    if hasattr(tensor, "placements"):
        mesh = tensor.device_mesh.mesh.tolist()
        return [*facts, str(tensor.placements), mesh, describe_tensor(tensor.to_local())[1:]]
    if tensor.is_nested:
        return [*facts, [describe_tensor(member.contiguous()) for member in tensor.unbind()]]
    facts.append(list(tensor.shape))
    if tensor.is_quantized:
        values = tensor.int_repr(), tensor.dequantize()
        return [*facts, str(tensor.qscheme()), *map(describe_tensor, values)]
    if tensor.layout != torch.strided:
        is_coalesced = tensor.is_sparse and tensor.is_coalesced()
        return [*facts, tensor._nnz(), is_coalesced, describe_tensor(tensor.to_dense())]
    if hasattr(tensor, "__tensor_flatten__"):
        names, context = tensor.__tensor_flatten__()
        return [*facts, describe(context), [describe(getattr(tensor, name)) for name in names]]
    values = tensor.as_subclass(torch.Tensor).resolve_conj().resolve_neg()
    if values.itemsize <= 2:
        values = values.view({1: torch.uint8, 2: torch.int16}[values.itemsize])
    packed = torch.empty(values.shape, dtype=values.dtype).copy_(values).view(-1)
    data = packed.view(torch.uint8).numpy().tobytes() if packed.numel() else b""
    return [*facts, tensor.stride(), hashlib.sha256(data).hexdigest()[:12]]


def describe(value):
    name = type(value).__qualname__
    if isinstance(value, torch.Tensor):
        return describe_tensor(value)
    if isinstance(value, nn.Module):
        flags = [p.requires_grad for p in value.parameters()]
        return [describe(dict(value.state_dict())), flags, [m.training for m in value.modules()]]
    if isinstance(value, torch.optim.Optimizer) and hasattr(value, "state"):
        groups = [
            {**g, "params": [value.state.get(p) for p in g["params"]]} for g in value.param_groups
        ]
        return [name, describe([dict(sorted(group.items())) for group in groups])]
    if hasattr(type(value), "state_dict"):
        return [name, describe(value.state_dict())]
    if isinstance(value, convoy.PerRank):
        return describe(value.value)
    if isinstance(value, np.ndarray):
        return [name, str(value.dtype), value.shape, np.isfortran(value), value.tobytes().hex()]
    if isinstance(value, np.random.Generator):
        return [name, describe(value.bit_generator.state)]
    if isinstance(value, np.random.RandomState):
        return [name, describe(value.get_state())]
    if isinstance(value, random.Random):
        return [name, value.getstate()]
    if isinstance(value, torch.Generator):
        return describe(value.get_state())
    if isinstance(value, Mapping):
        factory = isinstance(value, defaultdict) and repr(value.default_factory)[:18]
        return [name, factory, [[describe(k), describe(v)] for k, v in value.items()]]
    if isinstance(value, set | frozenset):
        return [name, sorted(map(repr, value))]
    if isinstance(value, list | tuple | deque):
        return [name, getattr(value, "maxlen", None), list(map(describe, value))]
    if dataclasses.is_dataclass(value):
        return [name, [describe(getattr(value, f.name)) for f in dataclasses.fields(value)]]
    if isinstance(value, types.SimpleNamespace):
        return [name, describe(vars(value))]
    return [name, repr(value)]


def differences(expected, got):
    """The keys under which two dicts of descriptions differ."""
    return [key for key in expected.keys() | got.keys() if expected.get(key) != got.get(key)]
