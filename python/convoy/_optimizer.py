"""DistributedOptimizer over Python's optimizers."""

import copy
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NoReturn

import torch
from torch import nn

from . import _native
from ._data_parallel import describe_parameters
from ._job import default_group
from ._strategy import Strategy


def _is_sharded(parameter: torch.Tensor) -> bool:
    """FSDP reduces these itself: its first version marks them, its second makes them DTensors."""
    return hasattr(parameter, "placements") or hasattr(parameter, "_fsdp_flattened")


class DistributedOptimizer(torch.optim.Optimizer):
    """Steps any optimizer with gradients that are equal on all ranks.

    Parameters under DataParallel or FSDP have been averaged during backward. All others are
    averaged here, and get rank 0's values at construction, which all ranks therefore do together.
    To schedulers and checkpoints this is the wrapped optimizer.

    Args:
        optimizer: The optimizer to wrap.
        strategy: How to train. It is copied.
        model: Lets errors name parameters, keeps sparse gradients sparse, and shows that a stock
            DistributedDataParallel has done the averaging.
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
        if isinstance(optimizer, DistributedOptimizer):
            raise ValueError("the optimizer is already a DistributedOptimizer")
        if strategy is not None and not isinstance(strategy, Strategy):
            raise ValueError(f"strategy must be a convoy.Strategy, not {type(strategy).__name__}")
        self.optimizer = optimizer
        self.strategy = Strategy() if strategy is None else copy.deepcopy(strategy)
        self._model = model
        self._reduction = _native.OptimizerReduction(default_group())
        self._in_minimize = False
        self._followed: list[int] = []
        self._described: list[tuple[str, torch.Tensor, bool]] = []
        self._follow_parameters()

    def minimize(self, loss: torch.Tensor, *, clip_norm: float | None = None) -> None:
        """A whole step: backward, reduction, clipping, update, and clearing the gradients."""
        self.backward(loss)
        self.reduce_gradients()
        if clip_norm is not None:
            self._clip(clip_norm)
        self._in_minimize = True  # Schedulers count calls of `step`, which need not reduce again.
        try:
            self.step()
        finally:
            self._in_minimize = False
        self.zero_grad()

    def autocast(self) -> AbstractContextManager[None]:
        """The context for the forward pass. The default strategy changes no type."""
        return nullcontext()

    def backward(self, loss: torch.Tensor) -> None:
        if not isinstance(loss, torch.Tensor) or loss.numel() != 1 or not loss.requires_grad:
            raise ValueError("the loss must be a tensor of one element that requires a gradient")
        torch.autograd.backward(loss)

    def reduce_gradients(self) -> None:
        """Makes the gradients equal on all ranks. Doing so twice changes nothing."""
        self._follow_parameters()
        self._reduction.reduce()

    def clip_gradients(self, max_norm: float) -> torch.Tensor:
        """Reduces the gradients and limits their joint 2-norm. Returns what that was."""
        self.reduce_gradients()
        return self._clip(max_norm)

    def _clip(self, max_norm: float) -> torch.Tensor:
        parameters = self._parameters()
        if any(map(_is_sharded, parameters)):
            return nn.utils.clip_grad_norm_(parameters, max_norm)
        return _native.clip_gradients(parameters, max_norm)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        if closure is None:
            if not self._in_minimize:
                self.reduce_gradients()
            return self.optimizer.step()

        def evaluate_everywhere() -> Any:
            """A line search decides by the loss, so that too must be equal on all ranks."""
            loss = closure()
            self.reduce_gradients()
            if not isinstance(loss, torch.Tensor):
                return loss
            mean = loss.detach() / default_group().size()
            torch.distributed.all_reduce(mean)
            return mean

        return self.optimizer.step(evaluate_everywhere)

    def zero_grad(self, set_to_none: bool = True) -> None:
        self.optimizer.zero_grad(set_to_none)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self.optimizer.add_param_group(param_group)
        self._follow_parameters()

    def state_dict(self) -> dict[str, Any]:
        return self.optimizer.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.optimizer.load_state_dict(state_dict)

    def __getattr__(self, name: str) -> Any:
        # GradScaler would set its scale on the wrapper, where a fused optimizer does not look.
        if "optimizer" not in self.__dict__ or name == "_step_supports_amp_scaling":
            raise AttributeError(name)
        return getattr(self.optimizer, name)

    def __repr__(self) -> str:
        return f"DistributedOptimizer({self.optimizer!r})"

    def __getstate__(self) -> NoReturn:
        raise TypeError("a DistributedOptimizer cannot be copied or pickled. Use its state_dict()")

    def _parameters(self) -> list[torch.Tensor]:
        return [p for group in self.optimizer.param_groups for p in group["params"]]

    def _follow_parameters(self) -> None:
        parameters = self._parameters()
        if list(map(id, parameters)) != self._followed:
            described = [] if self._model is None else describe_parameters(self._model)
            known = {id(entry[1]): entry for entry in described}
            stock_ddp = isinstance(self._model, nn.parallel.DistributedDataParallel)
            self._described = [
                known.get(id(p), (f"optimizer[{index}]", p, False))
                for index, p in enumerate(parameters)
                if not _is_sharded(p) and not (stock_ddp and id(p) in known)
            ]
            self._followed = list(map(id, parameters))
        self._reduction.follow(self._described)
