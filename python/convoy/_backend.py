"""Makes ``torch.distributed.init_process_group("convoy")`` work."""

from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from . import _native
from ._compat import PrefixStore, Store, last_backend_name
from ._device_backends import backend_name, make_backend

NAME = "convoy"


def _add_accelerator(group: dist.ProcessGroup, store: Store, request: Any, options: Any) -> None:
    """Gives the group torch's own backend for the accelerator, if this machine has one."""
    device = torch.accelerator.current_accelerator(check_available=True)
    if device is None:
        return
    backend = None
    if name := backend_name(device.type):
        _native.disable_nccl_monitor()
        backend = make_backend(
            device.type,
            name,
            PrefixStore(f"{device.type}/", store),
            request.group_rank,
            request.group_size,
            request.timeout,
            group_name=request.group_id,
            global_ranks=request.global_ranks_in_group,
            options=options,
        )
    _native.add_device(group, device, backend)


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
    accelerator = torch.accelerator.current_accelerator()
    devices = ["cpu", *([accelerator.type] if accelerator else [])]
    dist.Backend.register_backend(NAME, _create, extended_api=True, devices=devices)
    # Torch makes the first backend that names a device its default. That is for the vendor's.
    defaults = dist.Backend.default_device_backend_map
    for device in [device for device, name in defaults.items() if name == NAME]:
        del defaults[device]
