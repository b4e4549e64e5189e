"""Importing this makes the simulated accelerator of tests/accelerator torch's device "sim".

It registers itself as a vendor's plug-in would, with the backend "simccl". This module is also
`torch.sim`.
"""

import contextlib
import sys
from types import SimpleNamespace

import torch
import torch.distributed as dist

# isort: split
import _simulated
from _simulated import launch_endless_kernel, lose_next_collective

__all__ = ["counting", "launch_endless_kernel", "lose_next_collective"]

before_connecting = []  # Functions that are called whenever a backend is made.


@contextlib.contextmanager
def counting():
    """Gives what the device has counted inside the block. `peak_bytes` is above the start's."""
    _simulated.reset_peak()
    before, counted = _simulated.counters(), SimpleNamespace()
    yield counted
    vars(counted).update({name: now - before[name] for name, now in _simulated.counters().items()})


def _make_backend(store, rank, size, timeout):
    for function in before_connecting:
        function()
    return _simulated.make_backend(store, rank, size)


# What torch expects of a device's module.
Event = torch.Event
current_stream = torch.accelerator.current_stream
synchronize = torch.accelerator.synchronize


def Stream(priority=0):
    return torch.Stream("sim")


def stream(chosen):
    return chosen


def device(_):
    return contextlib.nullcontext()


def is_available():
    return True


def is_initialized():
    return True


def _is_in_bad_fork():
    return False


def device_count():
    return 1


def current_device():
    return 0


def get_amp_supported_dtype():
    return [torch.float16, torch.bfloat16]


def manual_seed_all(seed):
    _simulated.generator().manual_seed(seed)


def get_rng_state(device=None):
    return _simulated.generator().get_state()


def set_rng_state(state, device=None):
    _simulated.generator().set_state(state)


def _autocast(operator, dtype_of):
    def cast(value):
        is_real = isinstance(value, torch.Tensor) and value.is_floating_point()
        return value.to(dtype_of()) if is_real else value

    def kernel(*arguments):
        arguments = list(map(cast, arguments))
        with torch.autocast("sim", enabled=False):
            return getattr(torch.ops.aten, operator)(*arguments)

    _aten.impl(operator, kernel, "AutocastPrivateUse1")


_aten, _others = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
_others.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
_autocast("linear", lambda: torch.get_autocast_dtype("sim"))
_autocast("cross_entropy_loss", lambda: torch.float32)
torch.utils.rename_privateuse1_backend("sim")
torch._register_device_module("sim", sys.modules[__name__])
dist.Backend.register_backend("simccl", _make_backend, devices=["sim"])
