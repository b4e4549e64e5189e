"""From a Python state to the JSON and the tensors of a checkpoint."""

import json
import math
from collections.abc import Mapping
from typing import Any, NoReturn

import torch
from torch import nn

from . import _native
from ._native import Sharing
from ._per_rank import PerRank
from ._state_kinds import (
    MAPPINGS,
    OWN_KEY,
    is_distributed,
    is_stateful,
    is_under_a_strategy,
    join,
    local_box,
    numpy,
    unwrap,
)

_MAX_DEPTH = 64


def capture(state: Mapping[str, Any], captured: _native.Captured) -> None:
    encoder = _Encoder(captured)
    tree = encoder.encode(dict(state), "", Sharing.REPLICATED, 0)
    captured.set_values(json.dumps(tree), json.dumps(encoder.own))


def _refuse(path: str, why: str) -> NoReturn:
    raise ValueError(f"cannot save '{path}': {why}")


class _Encoder:
    def __init__(self, captured: _native.Captured) -> None:
        self.own: dict[str, Any] = {}
        self._captured = captured

    def encode(self, value: Any, path: str, sharing: Sharing, depth: int) -> Any:
        if isinstance(value, torch.Tensor):
            return {"tensor": self._add(value, path, sharing)}
        if value is None or type(value) in (bool, int, float, str):
            return _encode_plain(value, path)
        if depth > _MAX_DEPTH:
            _refuse(path, f"it is nested more than {_MAX_DEPTH} deep, or holds itself")
        if isinstance(value, PerRank):
            return self._encode_own(value.value, path, sharing, depth + 1)
        if isinstance(value, nn.Module):
            return self._encode_module(unwrap(value), path, sharing, depth + 1)
        if isinstance(value, torch.optim.Optimizer) and is_under_a_strategy(value):
            _refuse(path, "it lacks its strategy's state. Give the DistributedOptimizer instead")
        if is_stateful(value):
            return self.encode(value.state_dict(), path, sharing, depth + 1)
        if isinstance(value, dict):
            tag = next(tag for tag, kind in MAPPINGS.items() if isinstance(value, kind))
            return {tag: [self._pair(k, v, path, sharing, depth + 1) for k, v in value.items()]}
        if isinstance(value, list | tuple):
            items = [self.encode(v, join(path, i), sharing, depth + 1) for i, v in enumerate(value)]
            return items if isinstance(value, list) else {"tuple": items}
        return self._encode_buffer(value, path, sharing)

    def _pair(self, key: Any, value: Any, path: str, sharing: Sharing, depth: int) -> list[Any]:
        encode = self._encode_own if key == OWN_KEY else self.encode
        return [_encode_key(key, path), encode(value, join(path, key), sharing, depth)]

    def _encode_own(self, value: Any, path: str, sharing: Sharing, depth: int) -> Any:
        node = self.encode(value, path, Sharing.OWN, depth)
        if sharing == Sharing.OWN:
            return node
        while path in self.own:
            path += "#"
        self.own[path] = node
        return {"per_rank": path}

    def _encode_module(self, module: nn.Module, path: str, sharing: Sharing, depth: int) -> Any:
        buffers = {name for name, _ in module.named_buffers(remove_duplicate=False)}
        of_buffer = Sharing.OWN if sharing == Sharing.OWN else Sharing.BUFFER
        pairs = [
            self._pair(key, value, path, of_buffer if key in buffers else sharing, depth)
            for key, value in module.state_dict().items()
        ]
        return {"ordered_dict": pairs}

    def _encode_buffer(self, value: Any, path: str, sharing: Sharing) -> Any:
        if isinstance(value, torch.Generator):
            own = Sharing.OWN if sharing == Sharing.OWN else Sharing.BUFFER
            return {"tensor": self._add(value.get_state(), path, own)}
        if isinstance(value, bytes):
            data = torch.frombuffer(bytearray(value) + b"\0", dtype=torch.uint8)[:-1]
            return {"bytes": self._add(data, path, sharing)}
        np = numpy()
        if np is None or not (type(value) is np.ndarray or isinstance(value, np.generic)):
            _refuse(path, f"a checkpoint holds no {type(value).__name__}, and nothing is pickled")
        if value.dtype.kind not in "biufc" or value.dtype.char in "gG":
            _refuse(path, f"a checkpoint holds no NumPy values of type {value.dtype}")
        array = np.require(value, value.dtype.newbyteorder("="), ["C", "W", "A"])
        if min(array.strides, default=0) < 0:
            array = array.copy()
        tag = "numpy" if isinstance(value, np.ndarray) else "numpy_scalar"
        return {tag: self._add(torch.from_numpy(array), path, sharing)}

    def _add(self, tensor: Any, path: str, sharing: Sharing) -> str:
        if type(tensor) in (torch.Tensor, nn.Parameter):
            return self._captured.add(path, tensor, sharing, (), ())
        if not is_distributed(tensor):
            _refuse(path, f"a checkpoint holds no tensor of the class {type(tensor).__name__}")
        if sharing == Sharing.OWN:
            _refuse(path, "a DTensor cannot be in a PerRank")
        offsets, _ = local_box(tensor, path)
        places = zip(tensor.placements, tensor.device_mesh.get_coordinate(), strict=True)
        is_copy = any(placement.is_replicate() and index > 0 for placement, index in places)
        sharing = Sharing.SHARD_COPY if is_copy else Sharing.SHARD
        return self._captured.add(path, tensor._local_tensor, sharing, tensor.shape, offsets)


def _encode_plain(value: Any, path: str) -> Any:
    if type(value) is float and not math.isfinite(value):
        return {"float": str(value)}
    if type(value) is int and value.bit_length() > 63:
        return {"int": hex(value)}
    if type(value) is str and not value.isascii():
        try:
            value.encode()
        except UnicodeEncodeError:
            _refuse(path, "the string is not valid Unicode. Keep it as bytes")
    return value


def _encode_key(key: Any, path: str) -> Any:
    if type(key) is tuple:
        return {"tuple": [_encode_key(part, path) for part in key]}
    if key is not None and type(key) not in (bool, int, float, str):
        _refuse(join(path, key), f"a key cannot be a {type(key).__name__}")
    return _encode_plain(key, path)
