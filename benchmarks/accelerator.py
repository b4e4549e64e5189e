"""A transformer's step beside stock DDP, and a save's stall beside async_save, on 2 ranks.

Both ranks share the device of _device.py. On the CPU the model is small.
"""

import ctypes
import json
import pickle
import statistics
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from _common import describe_machine, print_table, run_ranks
from _device import DEVICE, backend, share_the_device, synchronize
from torch import nn

import convoy

WIDTH, LAYERS, LENGTH, BATCH = (128, 2, 64, 4) if DEVICE.type == "cpu" else (768, 6, 1024, 16)
ROUNDS, STEPS = 3, 5
Times = dict[str, list[float]]


def make_model() -> nn.Module:
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(WIDTH, WIDTH // 64, 4 * WIDTH, batch_first=True)
    return nn.TransformerEncoder(layer, LAYERS, enable_nested_tensor=False).to(DEVICE)


def loss_of(model: nn.Module, inputs: torch.Tensor) -> torch.Tensor:
    with torch.autocast(DEVICE.type, torch.bfloat16, enabled=DEVICE.type != "cpu"):
        return model(inputs).float().square().mean()


def milliseconds_a_step(step: Callable[[], object]) -> float:
    for _ in range(2):
        step()
    synchronize()
    start = time.perf_counter()
    for _ in range(STEPS):
        step()
    synchronize()
    return (time.perf_counter() - start) / STEPS * 1e3


def time_steps(job: convoy.Job, inputs: torch.Tensor) -> Times:
    def wrapped(model: nn.Module) -> Callable[[], None]:
        optimizer = torch.optim.AdamW(model.parameters())

        def step() -> None:
            optimizer.zero_grad()
            loss_of(model, inputs).backward()
            optimizer.step()

        return step

    def in_loop(deterministic: bool) -> float:
        steps: Any = iter(
            job.steps(range(2), batch=2, shards=2, epochs=-1, deterministic=deterministic)
        )

        def step() -> None:
            running = next(steps)
            for _ in running:
                running.backward(loss_of(tracked, inputs))
            running.commit(optimizer)

        try:
            return milliseconds_a_step(step)
        finally:
            steps.close()

    stock = nn.parallel.DistributedDataParallel(
        make_model(), process_group=dist.new_group(backend=backend())
    )
    plain = {
        "stock DDP": wrapped(stock),
        "DataParallel": wrapped(convoy.DataParallel(make_model())),
    }
    times: Times = {name: [] for name in plain}
    for _ in range(ROUNDS):
        for name, step in plain.items():
            times[name].append(milliseconds_a_step(step))
    tracked = make_model()
    optimizer = torch.optim.AdamW(tracked.parameters())
    job.track(model=tracked, optimizer=optimizer)
    for _ in range(ROUNDS):
        for name, is_exact in (("job.steps", True), ("job.steps, deterministic=False", False)):
            times.setdefault(name, []).append(in_loop(is_exact))
    return times


def time_saves(job: convoy.Job, folder: Path) -> Times:
    """The state is the weights and Adam's two moments."""
    weights = make_model().state_dict()
    state = {f"{name}.{copy}": weights[name].clone() for name in weights for copy in range(3)}
    times: Times = {"async_save": [], "Convoy": []}
    gloo = dist.new_group(backend="gloo")

    def note(name: str, save: Callable[[], Any]) -> Any:
        synchronize()
        job.barrier()
        start = time.perf_counter()
        result = save()
        synchronize()
        times[name].append((time.perf_counter() - start) * 1e3)
        return result

    with convoy.Checkpointer(folder / "convoy") as checkpointer:
        checkpointer.prepare(state)
        for step in range(STEPS):
            place = {"checkpoint_id": folder / f"dcp{step}", "process_group": gloo}
            note("async_save", lambda place=place: dcp.async_save(state, **place)).result()
            note("Convoy", lambda step=step: checkpointer.save(step, state))
            checkpointer.wait()
    return times


def do_without_numpy() -> None:
    """The kit has no room for NumPy, which async_save needs only to read a tensor's bytes."""

    def to_object(tensor: torch.Tensor, size: torch.Tensor, *_: object) -> object:
        on_host = tensor.cpu()
        return pickle.loads(ctypes.string_at(on_host.data_ptr(), int(size)))

    if find_spec("numpy") is None:
        dist.distributed_c10d._tensor_to_object = to_object


def worker(folder: Path) -> None:
    warnings.simplefilter("ignore")
    do_without_numpy()
    share_the_device()
    job = convoy.init(device=DEVICE)
    saves = time_saves(job, folder)
    print(json.dumps([time_steps(job, torch.randn(BATCH, LENGTH, WIDTH, device=DEVICE)), saves]))


def main() -> None:
    describe_machine()
    with tempfile.TemporaryDirectory() as folder:
        results = json.loads(run_ranks(2, __file__, folder).splitlines()[-1])
    for title, times in zip(("One step", "A save's stall"), results, strict=True):
        medians = {name: statistics.median(values) for name, values in times.items()}
        peer, of_peer = next(iter(medians.items()))
        rows = [[name, f"{ms:.1f}", f"{of_peer / ms:.2f}"] for name, ms in medians.items()]
        print_table(
            f"{title} on {DEVICE.type}, by {backend()}", ["", "ms", f"speed over {peer}"], rows
        )


if __name__ == "__main__":
    worker(Path(sys.argv[1])) if sys.argv[1:] else main()
