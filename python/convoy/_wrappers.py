"""Names in a model that stay the same whether torch's wrappers are on or off.

``torch.compile``, activation checkpointing, DDP and the first FSDP each add a level to names.
"""

from collections.abc import Collection, Iterator
from typing import Any

from torch import nn

from ._compat import own_children, own_parameters
from ._state_kinds import join

_LEVELS = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")
_DATA_PARALLEL = (nn.parallel.DistributedDataParallel, nn.DataParallel)


def unwrap(module: nn.Module) -> nn.Module:
    """Returns the module without the wrappers that would prefix every state dict key."""
    while True:
        if isinstance(module, _DATA_PARALLEL):
            module = module.module
        elif "_orig_mod" in own_children(module):
            module = module.get_submodule("_orig_mod")
        else:
            return module


def submodules(module: nn.Module, name: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Parents first, and a shared one under each of its names. A wrapper has its child's name."""
    yield name, module
    for level, child in own_children(module).items():
        is_wrapped = level in _LEVELS or (level == "module" and isinstance(module, _DATA_PARALLEL))
        if child is not None:
            yield from submodules(child, name if is_wrapped else join(name, level))


def named_parameters(module: nn.Module) -> dict[str, nn.Parameter]:
    return {
        join(name, key): parameter
        for name, part in submodules(module)
        for key, parameter in own_parameters(part).items()
        if parameter is not None
    }


def bare_key(key: Any, also: tuple[str, ...] = ()) -> Any:
    """A state dict's key without the wrappers' levels. DDP's cannot be told from the key alone."""
    if not isinstance(key, str):
        return key
    *levels, last = key.split(".")
    return ".".join([*(level for level in levels if level not in _LEVELS + also), last])


def rename_keys(stored: dict[Any, Any], present: Collection[Any]) -> dict[Any, Any]:
    """``stored`` under the keys of ``present``, wherever the two differ only by wrappers."""
    if stored.keys() == set(present):
        return stored
    best = stored
    for also in ((), ("module",)):
        own = {bare_key(key, also): key for key in present}
        renamed = {own.get(bare_key(key, also), key): value for key, value in stored.items()}
        is_one_to_one = len(own) == len(present) and len(renamed) == len(stored)
        if is_one_to_one and len(renamed.keys() & present) > len(best.keys() & present):
            best = renamed
    return best
