"""Makes ``torch.distributed.init_process_group("convoy")`` work."""

from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from . import _native
from ._compat import PrefixStore, Store, add_device_backend, last_backend_name, set_backend_timeout

NAME = "convoy"


def _accelerator() -> str | None:
    accelerator = torch.accelerator.current_accelerator()
    return accelerator.type if accelerator and accelerator.type in ("cuda", "xpu") else None


def _add_accelerator(group: dist.ProcessGroup, store: Store, request: Any, tuning: Any) -> None:
    """Gives the group torch's own NCCL or XCCL, if this machine has devices for it."""
    device = _accelerator()
    name = "NCCL" if device == "cuda" else "XCCL"
    backend_class = getattr(dist, f"ProcessGroup{name}", None)
    if device is None or backend_class is None or not torch.accelerator.is_available():
        return
    options = tuning or backend_class.Options()
    set_backend_timeout(options, request.timeout)
    options.global_ranks_in_group = request.global_ranks_in_group
    options.group_name = request.group_id
    backend = backend_class(
        PrefixStore(f"{device}/", store), request.group_rank, request.group_size, options
    )
    kind = getattr(dist.ProcessGroup.BackendType, name)
    add_device_backend(group, device, kind, backend)


def had_default_group() -> bool:
    """Whether this process has had a default group, on any backend.

    Torch notes the backend's name, and keeps that when the group is destroyed.
    """
    return last_backend_name() not in (None, dist.Backend.UNDEFINED)


def _create(request: Any, tuning: Any) -> dist.ProcessGroup:
    timeout: timedelta = request.timeout
    store: Store = request.store
    is_again = not dist.is_initialized() and had_default_group()
    make = _native.remake_default_group if is_again else _native.make_process_group
    group = make(store, request.group_rank, request.group_size, timeout)
    _add_accelerator(group, store, request, tuning)
    return group


def register() -> None:
    devices = ["cpu", *filter(None, [_accelerator()])]
    dist.Backend.register_backend(NAME, _create, extended_api=True, devices=devices)
