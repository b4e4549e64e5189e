"""How the core reaches a Python state."""

import copy
import json
import random
from collections.abc import Callable, MutableMapping
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from . import _native
from ._baseline import Baseline
from ._capture import capture
from ._restore import stage
from ._state_kinds import numpy
from ._walk import walk


def adapter_of(
    state: MutableMapping[str, Any], baseline: Baseline, *, is_tracked: bool
) -> _native.StateAdapter:
    """A loop makes its adapter once, before it loads. A Checkpointer makes one for each call."""
    baseline.note_start_of_loop(state) if is_tracked else baseline.note_modules(state)
    adapter = _native.StateAdapter()
    adapter.capture = lambda captured: capture(state, captured, baseline, is_tracked=is_tracked)
    adapter.stage = lambda stored: stage(state, stored, baseline, is_tracked=is_tracked)
    adapter.note_rates = lambda: note_rates(state)
    adapter.get_random = get_random
    adapter.set_random = set_random
    return adapter


def note_rates(state: MutableMapping[str, Any]) -> Callable[[], None]:
    """Returns the function that puts the optimizers' rates and the schedulers back."""

    def rates_of(group: dict[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in group.items() if key == "lr" or key.endswith("_lr")}

    values = [value for _, value in walk(state)]
    optimizers = [
        (value, [copy.deepcopy(rates_of(group)) for group in value.param_groups])
        for value in values
        if isinstance(value, torch.optim.Optimizer)
    ]
    schedulers = [
        (value, copy.deepcopy(value.state_dict()))
        for value in values
        if isinstance(value, torch.optim.lr_scheduler.LRScheduler)
    ]

    def restore() -> None:
        for scheduler, before in schedulers:
            scheduler.load_state_dict(before)
        for optimizer, all_rates in optimizers:
            for group, rates in zip(optimizer.param_groups, all_rates, strict=False):
                for key in rates_of(group):
                    del group[key]
                group.update(rates)

    return restore


def announce_updates() -> None:
    """Makes every optimizer's step wait for a snapshot that is still being copied."""

    def before_update(*_: Any) -> None:
        if not torch.compiler.is_compiling():  # The call would break a compiled update's graph.
            _native.before_update()

    _native.expect_announced_updates()
    register_optimizer_step_pre_hook(before_update)


def get_random() -> str:
    state: dict[str, Any] = {"python": random.getstate()}
    if np := numpy():
        state["numpy"] = np.random.get_state(legacy=False)
    return json.dumps(state, default=lambda array: array.tolist())


def set_random(text: str) -> None:
    state = json.loads(text)
    version, words, gauss = state["python"]
    random.setstate((version, tuple(words), gauss))
    if "numpy" in state and (np := numpy()):
        np.random.set_state(state["numpy"])
