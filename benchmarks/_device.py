"""The device that the benchmarks train on: the CPU, unless the GPU kit names another."""

import os

import torch

DEVICE = torch.device("cuda:0" if os.environ.get("CONVOY_TEST_DEVICE") == "cuda" else "cpu")


def backend() -> str:
    return os.environ.get("CONVOY_DEVICE_BACKEND", "nccl" if DEVICE.type == "cuda" else "gloo")


def share_the_device() -> None:
    """NCCL refuses two ranks on one GPU, unless it takes them for two hosts."""
    os.environ.update(NCCL_HOSTID=f"process-{os.getpid()}", NCCL_SOCKET_IFNAME="lo")


def synchronize() -> None:
    if DEVICE.type != "cpu":
        torch.accelerator.synchronize()
