"""``job.steps``: Python's side of the loop that outlives failures."""

import faulthandler
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch

from . import _native
from ._epochs import ActiveRange
from ._shards import ShardLoader
from ._state_kinds import parameters_of, stepper_of
from ._tracked import Tracked


class Step:
    """One global batch. Iterating over it gives this worker's shards, each collated."""

    def __init__(self, run: "StepRun") -> None:
        self._run = run
        self._index = run.core.index
        self._loss: float | None = None

    @property
    def index(self) -> int:
        """Counts from 0, over all epochs."""
        return self._index

    @property
    def epoch(self) -> int:
        return self._index // self._run.plan.steps_per_epoch

    @property
    def loss(self) -> float | None:
        """The mean over the global batch, after a commit that has returned True."""
        return self._loss

    def __iter__(self) -> Iterator[Any]:
        core = self._core()
        while (shard := core.next_shard()) is not None:
            batch = self._run.loader.take(self._index, shard, core.own_shards)
            core.begin_shard()
            yield batch

    def backward(self, loss: torch.Tensor, weight: float | torch.Tensor | None = None) -> None:
        """For the mean loss of the running shard. It never raises for a lost peer.

        ``weight`` is by default the shard's number of samples; for a language model give its number
        of tokens. It is divided by the sum over the global batch.
        """
        if not isinstance(loss, torch.Tensor):
            raise ValueError("the loss must be a tensor of one element that requires a gradient")
        factor = self._core().weigh(loss, None if weight is None else float(weight))
        if factor > 0:
            if self._run.scaler is not None:
                loss = _native.scaled_loss(loss, self._run.scaler.loss_scale)
            torch.autograd.backward(loss, torch.full_like(loss, factor))

    def commit(self, *optimizers: Any, clip_norm: float | None = None) -> bool:
        """Sums the shards' gradients, clips their joint 2-norm if asked, and updates.

        Takes one optimizer, several, or a list. Returns False if a worker was lost first: nothing
        has changed, and the loop does this step again. It is also False if ``amp`` has skipped the
        update for an overflow, and then the loop goes on.
        """
        if len(optimizers) == 1 and isinstance(optimizers[0], list | tuple):
            optimizers = tuple(optimizers[0])
        for optimizer in optimizers:
            stepper = stepper_of(optimizer)
            has_own_state = stepper is not None and stepper.has_units
            stateful = optimizer if has_own_state else getattr(optimizer, "optimizer", optimizer)
            if id(stateful) not in self._run.optimizers:
                raise ValueError(
                    "step.commit got an optimizer that is not tracked, so a worker that joins "
                    "would lack its state. Give it to job.track"
                )
        core = self._core()
        if not core.reduce():
            return False
        is_finite = self._run.scaler is None or self._run.scaler.inspect(self._run.parameters)
        if is_finite:
            _update(optimizers, clip_norm)
        self._loss = core.loss
        core.finish_commit()
        return is_finite

    def _core(self) -> _native.StepLoop:
        if self._run.core.index != self._index:
            raise ValueError(f"step {self._index} is over")
        return self._run.core

    def __repr__(self) -> str:
        return f"Step(index={self.index}, epoch={self.epoch})"


def _update(optimizers: tuple[Any, ...], clip_norm: float | None) -> None:
    if clip_norm is not None:
        _native.clip_gradients([p for each in optimizers for p in parameters_of(each)], clip_norm)
    for optimizer in optimizers:
        if stepper := stepper_of(optimizer):
            stepper.accept_gradients()
        optimizer.step()


Start = Callable[[list[torch.Tensor], Callable[[], list[torch.Tensor]]], _native.StepLoop]


class StepRun:
    """One run of ``job.steps``. ``start`` makes the core's loop over parameters and buffers."""

    def __init__(
        self, tracked: Tracked, plan: _native.DataPlan, loader: ShardLoader, start: Start
    ) -> None:
        self.plan = plan
        self.loader = loader
        modules, optimizers, wrappers = tracked.trainables()
        self.optimizers = {id(optimizer) for optimizer in optimizers + wrappers}
        place = _native.scaler_for_steps([wrapper._stepper for wrapper in wrappers])
        self.scaler = None if place is None else stepper_of(wrappers[place])
        if any(isinstance(module, torch.nn.parallel.DistributedDataParallel) for module in modules):
            raise ValueError(
                "job.steps sums the gradients itself. Do not wrap the model in torch's DDP"
            )
        parameters: list[torch.Tensor] = [p for module in modules for p in module.parameters()]
        parameters += [p for optimizer in optimizers for p in parameters_of(optimizer)]
        # A module may replace a buffer, so its place is kept, not the tensor.
        parts = {id(part._buffers): part for module in modules for part in module.modules()}
        places = [
            (part._buffers, name)
            for part in parts.values()
            for name, buffer in part._buffers.items()
            if buffer is not None and name not in part._non_persistent_buffers_set
        ]
        if not faulthandler.is_enabled() and sys.__stderr__ is not None:
            # The launcher asks a worker that hangs for its stacks.
            faulthandler.enable(sys.__stderr__)
        self.parameters = list({id(p): p for p in parameters}.values())
        self.core = start(
            self.parameters,
            lambda: [registry[name] for registry, name in places],  # type: ignore[misc]
        )

    def steps(self) -> Iterator[Step]:
        while self.core.next():
            yield Step(self)

    def describe(self) -> ActiveRange:
        epoch, batches = divmod(self.core.index, self.plan.steps_per_epoch)
        first_epoch = self.core.first_index // self.plan.steps_per_epoch
        return ActiveRange(self.core.epochs, first_epoch, epoch, batches)

    def close(self) -> None:
        self.loader.close()
        self.core.close()
