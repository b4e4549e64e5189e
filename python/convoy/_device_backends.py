"""Gets an accelerator's collective backend from torch's own registry.

That registry names NCCL for CUDA and ROCm, XCCL for XPU, and whatever a vendor's plug-in has added.
"""

import os
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from . import _native
from ._compat import (
    Store,
    backend_inside,
    backend_plugin,
    backend_request,
    set_backend_timeout,
)
from ._warn_once import warn_once

_VARIABLE = "CONVOY_DEVICE_BACKEND"


def backend_name(device: str) -> str | None:
    """Returns None if the device's tensors travel through the host, by Gloo."""
    name = os.environ.get(_VARIABLE) or dist.Backend.default_device_backend_map.get(device)
    return None if name is None or name.lower() == "gloo" else name.lower()


def make_backend(
    device: str,
    name: str,
    store: Store,
    rank: int,
    size: int,
    timeout: timedelta,
    *,
    group_name: str = "convoy_team",
    global_ranks: Sequence[int] = (),
    options: Any = None,
    is_abortable: bool = False,
) -> Any:
    if name in ("nccl", "xccl"):  # Before 2.14 these two are not in torch's table of creators.
        backend_class = getattr(dist, f"ProcessGroup{name.upper()}", None)
        if backend_class is None:
            raise ValueError(f"this torch is built without {name}. Set {_VARIABLE}=gloo")
        options = options or backend_class.Options()
        set_backend_timeout(options, timeout)
        options.global_ranks_in_group = list(global_ranks)
        options.group_name = group_name
        if is_abortable and name == "nccl":
            options.config.blocking = 0  # Only such a communicator is safe to abort at any time.
        return backend_class(store, rank, size, options)
    if (plugin := backend_plugin(name)) is None:
        raise ValueError(
            f"torch.distributed has no backend '{name}' for {device} tensors. Import the package "
            f"that registers it before convoy.init, or set {_VARIABLE}=gloo"
        )
    create, takes_request = plugin
    if takes_request:
        made = create(
            backend_request(store, rank, size, timeout, group_name, global_ranks), options
        )
    else:
        made = create(store, rank, size, timeout)
    return backend_inside(made, device) if isinstance(made, dist.ProcessGroup) else made


def register_for_steps(device: torch.device) -> None:
    """Lets the core make a backend for each generation of ``job.steps``."""
    if device.type == "cpu" or (name := backend_name(device.type)) is None:
        return

    if name == "nccl" and _native.is_nccl_monitor_on():
        warn_once(
            "NCCL's monitor ends the surviving workers some minutes after a peer's loss. Let "
            "convoy.init make the first process group, or start the job with "
            "TORCH_NCCL_ENABLE_MONITORING=0 and TORCH_NCCL_DUMP_ON_TIMEOUT=0"
        )

    def make(store: Store, rank: int, size: int, timeout: timedelta) -> Any:
        return make_backend(device.type, name, store, rank, size, timeout, is_abortable=True)

    _native.register_device_backend(device, make)
