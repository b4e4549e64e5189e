"""A copy that runs beside the next step holds the earlier state, whatever that step does."""

import ctypes
import os

import pytest
import torch
from accelerated import join
from launching import wait_until
from ranks import on_ranks

import convoy

ELEMENTS, STEPS = 6 << 20, 4


def by_pointer(tensor):
    """As an extension's kernel writes: unseen by torch. The last elements are copied last."""
    array = (ctypes.c_float * tensor.numel()).from_address(tensor.data_ptr())
    torch.frombuffer(array, dtype=torch.float32).add_(1)


class PointerOptimizer(torch.optim.Optimizer):
    def step(self):
        by_pointer(self.param_groups[0]["params"][0])


def change_one_element(tensor):
    tensor.data[-3] += 1


CHANGES = {
    "in place": lambda tensor: tensor.detach().add_(1),
    "through .data": lambda tensor: tensor.data.add_(1),
    "one element": change_one_element,
    "foreach": lambda tensor: torch._foreach_add_([tensor.data], 1),
    "out": lambda tensor: torch.add(tensor.data, 1, out=tensor.data),
    "replaced": lambda tensor: setattr(tensor, "data", tensor.data + 1),
    "an optimizer's kernel": lambda tensor: PointerOptimizer([tensor], {}).step(),
    "by NumPy": lambda tensor: tensor.detach().numpy().__iadd__(1),
    "by pointer": by_pointer,
}
MAY_DROP = ["by pointer"]


def train(folder, change, device):
    """The step begins with the change, as a moving average or a perturbation of weights may."""
    os.environ["CONVOY_OVERLAP_SNAPSHOTS"] = "1"
    options = {"checkpoint_dir": folder, "keep": 99}
    job = join(**options) if device == "sim" else convoy.init(device="cpu", **options)
    weights = torch.nn.ParameterList(torch.zeros(ELEMENTS, device=job.device) for _ in range(2))
    small = torch.nn.Parameter(torch.zeros(1, device=job.device))
    optimizer = torch.optim.SGD([small])
    counter = torch.zeros(1, device=job.device)
    job.track(weights=weights, optimizer=optimizer, small=small, counter=counter)
    for step in job.batches(range(STEPS), save_every=1):
        CHANGES[change](weights[1])
        counter += 1
        optimizer.step()
        if step > 0 and change not in MAY_DROP:  # So that storage skips no save.
            wait_until(lambda step=step: list(folder.glob(f"step-{step:08}.*/manifest.json")))


def stored_values(folder):
    """For each checkpoint, its step, its counter, and the least and greatest changed weight."""
    found = []
    for path in sorted(folder.glob("step-*/manifest.json")):
        state = {"weights": {}, "counter": torch.zeros(1), "small": torch.zeros(1)}
        step = convoy.Checkpointer(folder).load(state, step=int(path.parent.name[5:13]))
        values = state["weights"]["1"]
        found.append((step, state["counter"].item(), values.min().item(), values.max().item()))
    return found


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "device"),
    [*((change, "cpu") for change in CHANGES), ("through .data", "sim"), ("replaced", "sim")],
)
def test_a_change_outside_the_optimizers_step_never_reaches_a_checkpoint(tmp_path, change, device):
    on_ranks(1, train, tmp_path, change, device)
    (found,) = on_ranks(1, stored_values, tmp_path)
    assert found == [
        (step, step, 0 if change == "one element" else step, step) for step, *_ in found
    ]
    assert found[-1][0] == STEPS
    assert change in MAY_DROP or len(found) > STEPS - 1


def count_waits(folder):
    job = join(checkpoint_dir=folder)
    model = torch.nn.Sequential(torch.nn.Linear(256, 256), torch.nn.BatchNorm1d(256)).to(job.device)
    optimizer = torch.optim.SGD(model.parameters(), momentum=0.9)
    job.track(model=model, optimizer=optimizer)
    with torch.sim.counting() as counted:
        for _ in job.batches(range(3), save_every=1):
            model(torch.ones(2, 256, device=job.device)).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
    return counted.bytes_to_host_on_default_stream, counted.bytes_to_host


def test_a_devices_state_leaves_it_on_a_side_stream(tmp_path):
    ((on_default_stream, in_all),) = on_ranks(1, count_waits, tmp_path)
    assert on_default_stream == 0
    assert in_all > 3 * 2 * 256 * 256 * 4
