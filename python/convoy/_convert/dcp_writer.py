"""Writes a checkpoint as torch's Distributed Checkpoint, a tensor at a time."""

import json
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.default_planner import DefaultSavePlanner
from torch.distributed.checkpoint.filesystem import FileSystemWriter
from torch.distributed.checkpoint.state_dict_saver import save

from .. import _native
from .._baseline import Baseline
from .._errors import MismatchError
from .._nodes import fact_of, items_of, kind_in, pairs_of, tag_of
from .._restore import Restorer
from .._restore_tensors import Place
from .._sharded import is_partial
from .._state_kinds import RESERVED_PREFIX, join
from .._wrappers import bare_key

_LEFT_OUT = object()


def export_dcp(directory: str, output: Path, step: int | None) -> int:
    """Returns the step."""
    if (output / ".metadata").exists():
        raise ValueError(f"{output} holds a checkpoint of DCP already. Export to another folder")

    def write(stored: _native.Stored) -> Callable[[], None]:
        planner = _Planner(stored)
        # Torch keeps all of a file's tensors until it has written that file.
        writer = FileSystemWriter(output, single_file_per_rank=False, per_thread_copy_ahead=0)
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "torch.distributed is")
                save(planner.tree(), storage_writer=writer, planner=planner, no_dist=True)
        except CheckpointException as error:
            raise error.failures[0][0] from None
        return planner.tell_what_is_missing

    adapter = _native.StateAdapter()
    adapter.stage = write
    exported = _native.Checkpoints(directory, 1, None, None).load(adapter, step)
    if exported is None:
        raise FileNotFoundError(f"{directory} has no checkpoint")
    return exported


class _Planner(DefaultSavePlanner):
    """DCP plans with placeholders that take no memory, and then asks for each tensor."""

    def __init__(self, stored: _native.Stored) -> None:
        super().__init__()
        self._stored, self._root = stored, json.loads(stored.state)
        self._names: dict[int, str] = {}
        self._left_out: list[str] = []
        self._differing: list[str] = []

    def tree(self) -> dict[str, Any]:
        tree: dict[str, Any] = self._value_of(self._root, "")
        return tree

    def transform_object(self, write_item: Any, object: Any) -> Any:
        if id(object) in self._names:
            return self._stored.fetch([(self._names[id(object)], None)])[0]
        return super().transform_object(write_item, object)

    def tell_what_is_missing(self) -> None:
        for paths, fault in (
            (self._left_out, "lacks what each rank saved for itself, or what needs the script"),
            (self._differing, "has rank 0's values where the ranks differed"),
        ):
            if paths:
                more = f" and {len(paths) - 1} more" if paths[1:] else ""
                _native.notify(f"warning: the export {fault}: '{paths[0]}'{more}")

    def _value_of(self, node: Any, path: str) -> Any:
        if tag_of(node) == "per_rank" or is_partial(fact_of(node, "layout", [])):
            self._left_out.append(path)
            return _LEFT_OUT
        if tag_of(node) == "tensor":
            return self._placeholder(node["tensor"], path)
        if kind_in(node) is None and (pairs := pairs_of(node)) is not None:
            is_module = "frozen" in node
            values = {
                bare_key(key) if is_module else key: self._value_of(inner, join(path, key))
                for key, inner in pairs.items()
                if not str(key).startswith(RESERVED_PREFIX) or path
            }
            values = {key: value for key, value in values.items() if value is not _LEFT_OUT}
            return _with_parameter_names(values, node.get("parameters"))
        if isinstance(node, list):
            items = [self._value_of(item, join(path, i)) for i, item in enumerate(node)]
            return [None if item is _LEFT_OUT else item for item in items]
        return self._read(node, path) if tag_of(node) or items_of(node) else node

    def _placeholder(self, name: str, path: str) -> torch.Tensor:
        stored = self._stored
        if stored.cannot_reshard(name):
            self._differing.append(path)
        tensor = torch.empty((), dtype=stored.type_of(name)).expand(stored.shape_of(name))
        self._names[id(tensor)] = name
        return tensor

    def _read(self, node: Any, path: str) -> Any:
        restorer = Restorer({}, self._stored, self._root, Baseline(), False)
        try:
            make = restorer.create(node, None, path, Place())
        except MismatchError:
            self._left_out.append(path)
            return _LEFT_OUT
        restorer.tensors.read()
        return make()


def _with_parameter_names(optimizer: dict[Any, Any], paths: list[str | None] | None) -> Any:
    """As ``get_state_dict`` has it: by each parameter's name in its model."""
    groups = optimizer.get("param_groups")
    if not paths or None in paths or not isinstance(groups, list):
        return optimizer
    numbers = [number for group in groups for number in group["params"]]
    names = [str(path).partition(".")[2] for path in paths]
    if len(set(names)) != len(numbers):
        return optimizer
    name_of = dict(zip(numbers, names, strict=True))
    return {
        **optimizer,
        "state": {name_of[number]: state for number, state in optimizer["state"].items()},
        "param_groups": [{**g, "params": [name_of[n] for n in g["params"]]} for g in groups],
    }
