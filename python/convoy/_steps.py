"""``job.steps``: Python's side of the loop that outlives failures."""

import faulthandler
import math
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from . import _native
from ._evaluation import evaluate
from ._fsdp import ShardedModel, warn_of_inexact
from ._initial_weights import check_initial_pieces
from ._loop_rules import ShardWatch, warn_of_untracked_parameters
from ._shards import Collate, ShardLoader
from ._state_kinds import parameters_of, pipeline_of
from ._step_buffers import StepBuffers
from ._stream_loader import StreamLoader
from ._tracked import Tracked
from ._warn_once import warn_once


class Step:
    """One global batch. Iterating over it gives this worker's shards, each collated."""

    def __init__(self, run: "StepRun") -> None:
        self._run = run
        self._index = run.core.index
        self._epoch = run.core.epoch
        self._outcome: _native.StepOutcome | None = None
        self._has_loss = False

    @property
    def index(self) -> int:
        """Counts from 0, over all epochs and skipped steps. A roll-back does not lower it."""
        return self._index

    @property
    def epoch(self) -> int:
        return self._epoch

    @property
    def loss(self) -> float | None:
        """The mean over the global batch, after a commit in which no worker was lost."""
        return None if self._outcome is None else self._outcome.loss

    @property
    def grad_norm(self) -> float | None:
        """Likewise, the joint 2-norm of the optimizers' gradients before clipping."""
        return None if self._outcome is None else self._outcome.grad_norm

    @property
    def skipped(self) -> bool:
        """Whether the commit has counted this step without making an update."""
        return self._outcome is not None and self._outcome.is_skipped

    @property
    def skipped_steps(self) -> int:
        """Over the whole run."""
        return self._run.core.skipped

    @property
    def rollbacks(self) -> int:
        """Over the whole run."""
        return self._run.core.rollbacks

    def __iter__(self) -> Iterator[Any]:
        core = self._core()
        watch = self._run.begin_shards()
        while (shard := core.next_shard()) is not None:
            loaded = self._run.loader.take(core, shard)
            if loaded is None and not self._run.is_sharded:
                continue
            batch = self._run.loader.any_shard(core) if loaded is None else loaded[0]
            core.begin_shard()
            yield batch
        self._run.buffers.end_shards()
        if watch is not None:
            watch.warn_of_changes()

    def backward(self, loss: torch.Tensor, weight: float | torch.Tensor | None = None) -> None:
        """Runs backward on the mean loss of the running shard. It never raises for a lost peer.

        ``weight`` is by default the shard's number of samples; for a language model give its number
        of tokens. It is divided by the sum over the global batch.
        """
        if not isinstance(loss, torch.Tensor):
            raise ValueError("the loss must be a tensor of one element that requires a gradient")
        factor = self._core().weigh(loss, None if weight is None else float(weight))
        self._has_loss = True
        if factor is not None:
            if self._run.scaler is not None:
                loss = self._run.scaler.scaled(loss)
            torch.autograd.backward(loss, torch.full_like(loss, factor))

    def commit(
        self,
        *optimizers: Any,
        clip_norm: float | None = None,
        skip_if: "Callable[[Step], bool] | None" = None,
    ) -> bool:
        """Sums the shards' gradients, clips their joint 2-norm if asked, and updates.

        Takes one optimizer, several, or a list. Returns False if a worker was lost first: nothing
        has changed, and the loop does this step again. It is also False if the step is
        ``skipped``, and then the loop goes on: for an overflow under ``amp``, for a loss or
        gradient that is not finite, or because ``skip_if(step)`` says so. That function may read
        ``loss``, ``grad_norm`` and tracked state, and must answer alike on all workers.
        """
        if len(optimizers) == 1 and isinstance(optimizers[0], list | tuple):
            optimizers = tuple(optimizers[0])
        for optimizer in optimizers:
            pipeline = pipeline_of(optimizer)
            has_own_state = pipeline is not None and pipeline.has_stages
            stateful = optimizer if has_own_state else getattr(optimizer, "optimizer", optimizer)
            if id(stateful) not in self._run.optimizers:
                raise ValueError(
                    "step.commit got an optimizer that is not tracked, so a worker that joins "
                    "would lack its state. Give it to job.track"
                )
        core = self._core()
        self._run.reshard()
        self._run.follow_optimizers()
        self._run.awaits_commit = False
        updated = [p for optimizer in optimizers for p in parameters_of(optimizer)]
        if not core.reduce(self._run.scaler, updated):
            return False
        self._outcome = core.outcome
        if not self._has_loss and math.isnan(self.loss or 0):  # No worker has given a weight.
            _warn_of_plain_backward(self._run.parameters)
        rule = None if skip_if is None else lambda: bool(skip_if(self))
        if has_update := core.prepare_update(self._run.scaler, clip_norm, rule):
            self._run.update(optimizers)
        self._outcome = core.outcome
        core.finish_commit()
        return has_update

    def evaluate(
        self,
        dataset: Any,
        function: Callable[[Any], Any],
        *,
        batch: int,
        collate_fn: Collate | None = None,
    ) -> Any:
        """Shares a dataset's batches among the workers, and returns the same means on each.

        All workers call it, after the commit. It counts each sample once, also if a worker is
        lost. It runs without gradients, with the tracked modules in evaluation mode.

        Args:
            dataset: Anything with a length and items by index.
            function: Takes a batch, and returns its mean as a number or as a dict of numbers. For
                a mean over tokens, it returns a pair of that and the number of tokens.
            batch: Samples in each call.
            collate_fn: Makes a batch of a list of samples. By default torch's.
        """
        return evaluate(self._core(), self._run.modules, dataset, function, batch, collate_fn)

    def roll_back(self, to: int | str) -> None:
        """Before the next step, the tracked state goes back to a checkpoint. The data moves on.

        All workers call it, after the commit. ``to`` is a name that was given to ``job.save``,
        "best", or a step that ``keep_every`` has kept.
        """
        if not isinstance(to, int | str):
            raise ValueError(f"step.roll_back needs a step or a name, not {to!r}")
        self._core().roll_back(to)

    def _core(self) -> _native.StepLoop:
        if self._run.core.index != self._index:
            raise ValueError(f"step {self._index} is over")
        return self._run.core

    def __repr__(self) -> str:
        return f"Step(index={self.index}, epoch={self.epoch})"


def _warn_of_plain_backward(parameters: list[torch.Tensor]) -> None:
    if any(parameter.grad is not None for parameter in parameters):
        warn_once(
            "a step has gradients but no call of step.backward, so they are the sum over the "
            "shards and not the mean. Call step.backward(loss) in place of loss.backward()"
        )


def _check_own_collectives(module: torch.nn.Module) -> None:
    for part in module.modules():
        if isinstance(part, torch.nn.parallel.DistributedDataParallel):
            raise ValueError(
                "job.steps sums the gradients itself. Do not wrap the model in torch's DDP"
            )
        if isinstance(part, torch.nn.SyncBatchNorm) and part.training:
            warn_once(
                "torch's SyncBatchNorm communicates inside a shard, so the bits depend on the "
                "number of workers. "
                "Use plain batch norm with fewer, larger shards, or group norm"
            )


Start = Callable[
    [
        list[torch.Tensor],
        Callable[[], list[torch.Tensor]],
        Callable[[int, torch.Tensor], None],
        _native.Sharding | None,
    ],
    _native.StepLoop,
]


class StepRun:
    """One run of ``job.steps``. ``start`` makes the core's loop over parameters and buffers."""

    def __init__(self, tracked: Tracked, loader: ShardLoader | StreamLoader, start: Start) -> None:
        self.loader = loader
        modules, optimizers, wrappers = tracked.trainables()
        self.optimizers = {id(optimizer) for optimizer in optimizers + wrappers}
        place = _native.scaler_for_steps([wrapper._pipeline for wrapper in wrappers])
        self.scaler = None if place is None else pipeline_of(wrappers[place])
        for module in modules:
            _check_own_collectives(module)
        if not faulthandler.is_enabled() and sys.__stderr__ is not None:
            # The launcher asks a worker that hangs for its stacks.
            faulthandler.enable(sys.__stderr__)
        self._tracked, self.modules, self._inner_optimizers = tracked, modules, optimizers
        self._sharded = ShardedModel.find(modules, self._optimized())
        self._list_parameters()
        self.buffers, self._has_new_parameters = StepBuffers(modules), False
        self.core = start(
            self.parameters,
            self.buffers.get,
            self.buffers.set,
            None if self._sharded is None else self._sharded.sharding,
        )
        if self._sharded is not None:
            self._sharded.attach(self.core)
        self.awaits_commit = False
        self._is_updating = False
        self._hook = register_optimizer_step_pre_hook(self._check_optimizer_step)

    def _optimized(self) -> list[torch.Tensor]:
        return [p for optimizer in self._inner_optimizers for p in parameters_of(optimizer)]

    def _list_parameters(self) -> None:
        optimized = self._optimized()
        self._followed = list(map(id, optimized))
        parameters = [p for module in self.modules for p in module.parameters()]
        self.parameters = list({id(p): p for p in (*parameters, *optimized)}.values())
        warn_of_untracked_parameters(self._tracked)
        for optimizer in self._inner_optimizers:
            warn_of_inexact(optimizer)

    @property
    def is_sharded(self) -> bool:
        return self._sharded is not None

    def reshard(self) -> None:
        if self._sharded is not None:
            self._sharded.reshard()

    def follow_optimizers(self) -> None:
        """An optimizer may have gained a group, from the script or from a loaded state."""
        if list(map(id, self._optimized())) != self._followed:
            self._list_parameters()
            self._has_new_parameters = True
            self.core.set_parameters(self.parameters)

    def begin_shards(self) -> ShardWatch | None:
        """Returns a watch only at this worker's steps 0, 1, 2, 4, 8 and so on, since it is slow."""
        self.follow_optimizers()
        if self._has_new_parameters:  # Their modules may have buffers too.
            self.buffers.list_again()
            self._has_new_parameters = False
        self.buffers.begin_shards()
        self.awaits_commit = True
        is_watched = (self.core.index - self.core.first_index).bit_count() <= 1
        return ShardWatch(self._tracked) if is_watched else None

    def update(self, optimizers: tuple[Any, ...]) -> None:
        self._is_updating = True
        try:
            for optimizer in optimizers:
                if pipeline := pipeline_of(optimizer):
                    pipeline.accept_gradients()
                optimizer.step()
        finally:
            self._is_updating = False

    def _check_optimizer_step(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        """Runs before the step of every optimizer of the process."""
        if torch.compiler.is_compiling() or self._is_updating:
            return
        if id(optimizer) in self.optimizers:
            if self.awaits_commit:
                raise ValueError(
                    "a tracked optimizer was stepped before step.commit, when the workers' "
                    "gradients are not summed yet. Give the optimizer to step.commit instead"
                )
            return
        # A shard may optimise tensors of its own, such as an adversarial input.
        own = set(map(id, parameters_of(optimizer)))
        if not self.awaits_commit or not own.isdisjoint(map(id, self.parameters)):
            warn_once(
                f"a {type(optimizer).__name__} optimizer that is not tracked is stepped inside "
                "job.steps. A worker that joins lacks its state, and only tracked parameters get "
                "summed gradients. Give it to job.track and to step.commit"
            )

    def steps(self) -> Iterator[Step]:
        while self.core.next():
            if self._sharded is not None and self.core.index == 0:
                check_initial_pieces(self.parameters)
            self.awaits_commit = False
            yield Step(self)
            self.reshard()

    def close(self) -> None:
        self._hook.remove()
        if self._sharded is not None:
            self._sharded.detach()
        self.loader.close()
        self.core.close()
        self._tracked.baseline.note_end_of_loop(self._tracked)
