"""DistributedOptimizer over Python's optimizers."""

import copy
import json
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NoReturn

import torch
from torch import nn

from . import _inner, _model_switches, _native, ps
from ._compat import step_hooks
from ._data_parallel import is_under_fsdp
from ._errors import MismatchError
from ._job import default_group
from ._per_rank import PerRank
from ._state_kinds import OWN_KEY, SHARD_KEY, class_name_of, parameters_of, put_under_a_strategy
from ._strategy import Strategy, json_of
from ._warn_once import warn_once


def _warn_of_bypass(*_: object) -> None:
    """A step hook of the wrapped optimizer. The strategy's own steps do not run it."""
    warn_once(
        "the optimizer inside a DistributedOptimizer was stepped directly, which skips its "
        "strategy. Call step or minimize on the DistributedOptimizer"
    )


class DistributedOptimizer(torch.optim.Optimizer):
    """Steps any optimizer with gradients that are equal on all ranks, by a strategy.

    Parameters under DataParallel or FSDP have been averaged during backward. All others are
    averaged here, and get rank 0's values at construction, which all ranks therefore do together.
    To schedulers and checkpoints this is the wrapped optimizer.

    Args:
        optimizer: The optimizer to wrap.
        strategy: How to train. It is copied.
        model: Needed by ``recompute``, ``sync_batch_norm``, and settings that name parameters. It
            also lets errors name parameters, keeps sparse gradients sparse, and shows that a stock
            DistributedDataParallel has done the averaging. Its parameter-server tables follow this
            optimizer, as do all tables that a loss reaches in ``backward`` or ``minimize``.
    """

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        strategy: Strategy | None = None,
        model: nn.Module | None = None,
    ) -> None:
        # The base class's state is the wrapped optimizer's, through __getattr__.
        if not isinstance(optimizer, torch.optim.Optimizer):
            raise ValueError(f"optimizer must be a torch optimizer, not {type(optimizer).__name__}")
        if strategy is not None and not isinstance(strategy, Strategy):
            raise ValueError(f"strategy must be a convoy.Strategy, not {type(strategy).__name__}")
        if model is not None and not isinstance(model, nn.Module):
            raise ValueError(f"model must be a torch.nn.Module, not {type(model).__name__}")
        settings = _native.checked_strategy("{}" if strategy is None else json_of(strategy))
        if isinstance(optimizer, DistributedOptimizer):
            _native.refuse_second_strategy(json_of(optimizer._strategy), settings)
        self._pipeline = _native.UpdatePipeline(
            settings,
            _inner.inner_of(optimizer),
            _inner.describe(optimizer, model),
            class_name_of(optimizer),
            _inner.wrapper_of(optimizer, model),
            None if model is None else _model_switches.submodules_of(model),
            default_group(),
        )
        self.optimizer = optimizer
        self._strategy: Strategy = Strategy(**json.loads(settings))
        self._model = model
        self._followed = list(map(id, parameters_of(optimizer)))
        if self._pipeline.has_stages:
            put_under_a_strategy(optimizer, self)
            weakref.finalize(self, optimizer.register_step_pre_hook(_warn_of_bypass).remove)
        elif self._pipeline.may_have_tables():
            # Without stages, a script may also step the wrapped optimizer itself.
            push = self._pipeline.push_tables
            weakref.finalize(self, optimizer.register_step_post_hook(lambda *_: push()).remove)
        if model is not None:
            self._switch_on_in(model)

    def _switch_on_in(self, model: nn.Module) -> None:
        tables = [
            module for module in model.modules() if isinstance(module, ps.Embedding | ps.Dense)
        ]
        self._pipeline.follow_tables({table.name for table in tables})
        own = set(self._followed).union(*(map(id, table.parameters()) for table in tables))
        for name, parameter in model.named_parameters():
            if parameter.requires_grad and id(parameter) not in own:
                self._pipeline.note_left_out(name)
                break
        overrides = []
        if self._strategy.sync_batch_norm:
            overrides += _model_switches.sync_batch_norm(model, self._pipeline.group)
        if self._strategy.recompute:
            overrides += _model_switches.recompute(model, self._pipeline.checkpoints)
        weakref.finalize(self, _model_switches.remove_all, overrides)

    @property
    def strategy(self) -> Strategy:
        """A copy of the one in use."""
        return copy.deepcopy(self._strategy)

    @property
    def loss_scale(self) -> float:
        return self._pipeline.loss_scale

    def minimize(self, loss: torch.Tensor, *, clip_norm: float | None = None) -> bool:
        """A whole step: backward, reduction, clipping, update, and clearing the gradients.

        Returns whether there was an update.
        """
        if clip_norm is not None and not clip_norm > 0:
            raise ValueError("clip_norm must be above 0")
        self.backward(loss)
        if clip_norm is not None:
            self.clip_gradients(clip_norm)
        is_due = self._pipeline.prepare()
        self.step()
        self.zero_grad()
        return is_due

    def autocast(self) -> AbstractContextManager[Any]:
        """The context for the forward pass. Without ``amp`` it changes no type."""
        if (wanted := self._pipeline.autocast) is None:
            return nullcontext()
        return torch.autocast(wanted[0].type, wanted[1])

    def backward(self, loss: torch.Tensor) -> None:
        if not isinstance(loss, torch.Tensor):
            raise ValueError("the loss must be a tensor of one element that requires a gradient")
        torch.autograd.backward(self._following().before_backward(loss))
        self._pipeline.after_backward()

    def reduce_gradients(self) -> bool:
        """Makes the gradients equal on all ranks. Doing so twice changes nothing.

        Returns whether ``step`` will update: not while ``gradient_merge`` waits for more batches,
        nor after an overflow under ``amp``.
        """
        return self._following().prepare()

    def clip_gradients(self, max_norm: float) -> torch.Tensor:
        """Reduces the gradients and limits their joint 2-norm.

        Returns what that was: not a number if this batch brings no update.
        """
        parameters = parameters_of(self.optimizer)
        if not any(map(is_under_fsdp, parameters)):
            return self._following().clip(max_norm)
        self._following().prepare(may_guess=True)
        self._pipeline.note_foreign_clipping()
        return nn.utils.clip_grad_norm_(parameters, max_norm)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        if self._pipeline.has_stages:
            return self._step_through_units(closure)
        if closure is None:
            self._following().update_tables()
            return self.optimizer.step()

        def evaluate_everywhere() -> Any:
            """A line search decides by the loss, so that too must be equal on all ranks."""
            loss = closure()
            self._following().update_tables()
            if not isinstance(loss, torch.Tensor):
                return loss
            mean = loss.detach() / self._pipeline.group.size()
            torch.distributed.all_reduce(mean, group=self._pipeline.group)
            return mean

        return self.optimizer.step(evaluate_everywhere)

    def _step_through_units(self, closure: Callable[[], Any] | None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        inner = self.optimizer
        if self._following().prepare(may_guess=True):
            for before in list(step_hooks(inner)[0].values()):
                if before is not _warn_of_bypass:
                    before(inner, (inner,), {})
        if self._pipeline.update():
            for after in list(step_hooks(inner)[1].values()):
                after(inner, (inner,), {})
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        self._pipeline.forget_batch()
        self.optimizer.zero_grad(set_to_none)

    def flush(self) -> None:
        """For the end of training, on all ranks. ``job.epochs`` does it for tracked optimizers.

        It applies the remainder of ``gradient_merge``, and averages the weights of ``localsgd``.
        """

        def update() -> None:
            self.step()
            self.zero_grad()

        self._following().flush(update)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self.optimizer.add_param_group(param_group)
        try:
            self._following()
        except ValueError:
            self.optimizer.param_groups.pop()
            raise

    def state_dict(self) -> dict[str, Any]:
        """The wrapped optimizer's, and the strategy's. Parts of it may be this rank's alone."""
        numbers, own = self._following().state()
        state = self.optimizer.state_dict()
        if numbers:
            state["strategy"] = numbers
        if own is not None:
            state[OWN_KEY] = own
        if self._is_cut:
            state[SHARD_KEY] = f"{self._place} under sharding"
        elif own is not None:
            state[SHARD_KEY] = self._place
        return state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        inner = dict(state_dict)
        numbers, own = inner.pop("strategy", {}), inner.pop(OWN_KEY, None)
        own = (own.value if isinstance(own, PerRank) else own) or {}
        self._following().check_loadable(numbers)
        fitting = [self._place, *([f"{self._place} under sharding"] if self._is_cut else [])]
        if (place := inner.pop(SHARD_KEY, self._place)) not in fitting:
            raise MismatchError(
                f"the state is only that of {place}. Load it there, or give the optimizer itself "
                "to convoy.Checkpointer, whose checkpoints load at any size"
            )
        if self._is_cut:  # Whole tensors are cut in place, and these are the caller's.
            inner["state"] = {
                index: {k: v.detach() if torch.is_tensor(v) else v for k, v in values.items()}
                for index, values in inner["state"].items()
            }
        self.optimizer.load_state_dict(inner)
        self._pipeline.load(numbers, own)

    @property
    def _is_cut(self) -> bool:
        return bool(self._strategy.sharding) and self._pipeline.group.size() > 1

    @property
    def _place(self) -> str:
        return f"rank {self._pipeline.group.rank()} of {self._pipeline.group.size()}"

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("state", "param_groups", "defaults"):
            setattr(self.optimizer, name, value)
        else:
            super().__setattr__(name, value)

    def __getattr__(self, name: str) -> Any:
        if "optimizer" not in self.__dict__:
            raise AttributeError(name)
        if name == "_step_supports_amp_scaling":
            # GradScaler.step asks for this. If it got an answer, it would set its scale on the
            # wrapper, where a fused optimizer does not look.
            self._pipeline.note_grad_scaler()
            raise AttributeError(name)
        return getattr(self.optimizer, name)

    def __repr__(self) -> str:
        return f"DistributedOptimizer({self.optimizer!r}, {self._strategy!r})"

    def __getstate__(self) -> NoReturn:
        raise TypeError("a DistributedOptimizer cannot be copied or pickled. Use its state_dict()")

    def _following(self) -> _native.UpdatePipeline:
        """Returns the core, after passing it any parameters that were added to the optimizer."""
        identities = list(map(id, parameters_of(self.optimizer)))
        if identities != self._followed:
            self._pipeline.set_parameters(_inner.describe(self.optimizer, self._model))
            self._followed = identities
        return self._pipeline
