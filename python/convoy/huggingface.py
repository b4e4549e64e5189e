"""Convoy's saves and resume for Hugging Face's Trainer."""

import dataclasses
import sys
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

from transformers.trainer_callback import ExportableState, TrainerCallback

from ._epochs import EpochRun
from ._job import init

__all__ = ["CheckpointCallback"]

# A callback cannot tell the Trainer where to resume, so this callback replaces these methods.
_STOOD_IN_FOR = ("_run_epoch", "get_batch_samples", "get_resumed_dataloader", "_load_rng_state")
_NO_DIRECTORY = (
    "convoy: warning: CheckpointCallback saves nothing, since the job has no checkpoint directory. "
    "Give `convoy run` --checkpoint-dir, or convoy.init a checkpoint_dir"
)


class CheckpointCallback(TrainerCallback):  # type: ignore[misc,unused-ignore]
    """Saves as ``job.batches`` does, and makes ``trainer.train()`` go on from the newest save::

        trainer.add_callback(CheckpointCallback(trainer))

    The directory is the job's; without one it only warns. Give the Trainer ``save_strategy="no"``.

    Args:
        trainer: The Trainer that it is added to.
        save_interval: The seconds between saves; by default the job's.
        save_every: Also save after this many updates of an epoch.
    """

    def __init__(
        self, trainer: Any, *, save_interval: float | None = None, save_every: int | None = None
    ) -> None:
        if missing := [name for name in _STOOD_IN_FOR if not hasattr(trainer, name)]:
            raise ValueError(
                f"this Trainer has no {missing[0]}, so Convoy cannot resume it. "
                "The callback is tested with transformers 5.27"
            )
        self._trainer = trainer
        self._when = save_interval, save_every
        self._stack = ExitStack()

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._stack.close()
        trainer = self._trainer
        if trainer.is_deepspeed_enabled:
            raise ValueError("DeepSpeed keeps its state to itself. Use its own checkpoints")
        job = init(device=args.device)
        if job.checkpoint_dir is None:
            if job.rank == 0:
                print(_NO_DIRECTORY, file=sys.stderr)
            return
        job.track(
            model=trainer.model,
            optimizer=trainer.optimizer,
            scheduler=trainer.lr_scheduler,
            trainer=(saved := _TrainerState(state, trainer.callback_handler.callbacks)),
        )
        if trainer.accelerator.scaler is not None:
            job.track(scaler=trainer.accelerator.scaler)
        run = self._stack.enter_context(job._epoch_run(-1, self._when[0]))
        trainer._globalstep_last_logged = trainer._initial_global_step = state.global_step
        stand_in = _StandIn(trainer, saved, run, *self._when, on_error=self._stack)
        for name in _STOOD_IN_FOR:
            setattr(trainer, name, getattr(stand_in, name))
            self._stack.callback(delattr, trainer, name)

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._stack.close()


class _TrainerState:
    _KEPT = (
        "epoch",
        "global_step",
        "log_history",
        "total_flos",
        "num_input_tokens_seen",
        "best_metric",
    )

    def __init__(self, state: Any, callbacks: list[Any]) -> None:
        self._state = state
        self._callbacks = {type(c).__name__: c for c in callbacks if isinstance(c, ExportableState)}
        self.stopped_early = False

    def state_dict(self) -> dict[str, Any]:
        return {
            "state": {name: getattr(self._state, name) for name in self._KEPT},
            "callbacks": {name: c.state()["attributes"] for name, c in self._callbacks.items()},
            "stopped_early": self.stopped_early,
        }

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        vars(self._state).update(saved["state"])
        for name, callback in self._callbacks.items():
            vars(callback).update(saved["callbacks"].get(name, {}))
        self.stopped_early = saved["stopped_early"]


@dataclasses.dataclass
class _StandIn:
    """One update of the Trainer is one batch of the core's loop."""

    trainer: Any
    saved: _TrainerState
    run: EpochRun
    interval: float | None
    every: int | None
    on_error: ExitStack

    def __post_init__(self) -> None:
        self._own_epoch = self.trainer._run_epoch
        self._own_samples = self.trainer.get_batch_samples
        self._epoch = self.run.core.next_epoch()
        self._to_skip: int | None = None

    def _run_epoch(self, *, epoch: int, num_update_steps_per_epoch: int, **rest: Any) -> None:
        core, state = self.run.core, self.trainer.state
        if epoch != self._epoch or state.global_step >= state.max_steps or self.saved.stopped_early:
            return
        with ExitStack() as unless_fine:
            unless_fine.push(self.on_error)
            done = (
                core.begin_pass(
                    self.interval,
                    self.every,
                    self.trainer.args.train_batch_size
                    * self.trainer.args.gradient_accumulation_steps,
                )
                or 0
            )
            self._to_skip = done * self.trainer.args.gradient_accumulation_steps
            rest.update(
                epochs_trained=epoch,
                steps_trained_in_current_epoch=self._to_skip,
                resume_from_checkpoint="",
            )
            steps_before = state.global_step
            self._own_epoch(
                epoch=epoch, num_update_steps_per_epoch=num_update_steps_per_epoch, **rest
            )
            stops = self.trainer.control.should_training_stop
            self.saved.stopped_early = stops and state.global_step < state.max_steps
            if stops and core.batches + 1 < num_update_steps_per_epoch:
                core.finish_batch(True)  # A higher max_steps goes on from here.
            else:
                if state.global_step > steps_before:
                    core.count_batch()
                self._epoch = core.next_epoch(stops)
            unless_fine.pop_all()

    def get_batch_samples(self, batches: Iterator[Any], *arguments: Any) -> Any:
        if self._to_skip is None:
            self.run.core.finish_batch(False)
            self.run.core.begin_batch()
        else:
            for _ in zip(range(self._to_skip), batches, strict=False):
                pass
            self._to_skip = None
            self.run.core.skipped()
        return self._own_samples(batches, *arguments)

    def get_resumed_dataloader(self, loader: Any, *_: Any) -> Any:
        return loader

    def _load_rng_state(self, _: Any) -> None:
        """Does nothing, since the core's loop has restored the random state."""
