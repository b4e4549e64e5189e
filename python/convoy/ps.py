"""Modules whose parameters live on the job's parameter servers.

A forward pass pulls what it needs, and each backward pass ends with one push of all their
gradients. The servers run the optimizer.
"""

from typing import Any

import torch
from torch import nn

from . import _native
from ._ps_client import Client, TableInfo, client
from ._ps_client import session as _session
from ._ps_client import table_options as _table_options

__all__ = ["Client", "Dense", "Embedding", "EmbeddingBag", "TableInfo", "client"]


class Embedding(nn.Module):
    """Like torch's, for any 64-bit key. Rows come as float32, on the device of the keys.

    In evaluation mode, or without gradients, it makes no rows and pushes nothing.

    Args:
        name: Of the table. Modules of the same name share it.
        dim: The floats in a row.
        optimizer: "sgd", "adagrad" or "adam", as torch's SGD, Adagrad and SparseAdam.
        lr: The learning rate. ``client().set_lr`` changes it.
        **options: ``betas`` and ``eps``, by default torch's. ``init_range`` (0.01) and ``seed``: a
            new row is uniform within that range, and follows from the seed, the name and the key.
            ``admit_count`` or ``admit_probability``: a key gets its row only after that many
            pushes, or with that chance in each, and reads as zeros until then.
    """

    def __init__(
        self, name: str, dim: int, optimizer: str = "sgd", lr: float = 0.01, **options: Any
    ) -> None:
        super().__init__()
        self.name = name
        self.dim = dim
        self._is_frozen = False
        _session().create_table(name, dim, _table_options(optimizer, lr, **options))

    def forward(self, keys: torch.Tensor) -> torch.Tensor:
        return self._lookup(keys)

    def prefetch(self, keys: torch.Tensor) -> None:
        """Starts to pull for a later ``forward`` of equal keys."""
        _native.Session.get().prefetch(self.name, self.dim, keys, self._trains)

    def requires_grad_(self, requires_grad: bool = True) -> "Embedding":
        """Freezes the rows, or trains them again. Call it on this module, not on its parent."""
        self._is_frozen = not requires_grad
        return self

    @property
    def _trains(self) -> bool:
        return self.training and not self._is_frozen

    @torch._disable_dynamo  # type: ignore[attr-defined]
    def _lookup(self, keys: torch.Tensor) -> torch.Tensor:
        return _native.Session.get().lookup(self.name, self.dim, keys, self._trains)

    def extra_repr(self) -> str:
        return f"{self.name!r}, {self.dim}"


class EmbeddingBag(Embedding):
    """An :class:`Embedding` that reduces bags of rows by ``mode``: "sum", "mean" or "max"."""

    def __init__(
        self,
        name: str,
        dim: int,
        optimizer: str = "sgd",
        lr: float = 0.01,
        *,
        mode: str = "mean",
        **options: Any,
    ) -> None:
        _native.check_bag_mode(mode)
        super().__init__(name, dim, optimizer, lr, **options)
        self.mode = mode

    @torch._disable_dynamo  # type: ignore[attr-defined]
    def forward(
        self,
        keys: torch.Tensor,
        offsets: torch.Tensor | None = None,
        per_sample_weights: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """A bag for each row of a matrix of keys, or from each of ``offsets`` into a vector."""
        return _native.reduce_bags(self._lookup(keys), offsets, per_sample_weights, self.mode)


class Dense(nn.Module):
    """Trains a module's parameters as one dense table. They need no optimizer in this process.

    All trainers construct it together, with the module on its device. Rank 0's parameters count.
    The arguments are those of :class:`Embedding`, and "adam" is torch's Adam. Its ``state_dict``
    has what the servers have, and ``load_state_dict`` sets that.
    """

    def __init__(
        self, name: str, module: nn.Module, optimizer: str = "sgd", lr: float = 0.01, **options: Any
    ) -> None:
        super().__init__()
        _session()
        self.name = name
        self.module = module
        settings = _table_options(optimizer, lr, **options)
        self._mirror = _native.DenseMirror(name, list(module.parameters()), settings)
        self.register_load_state_dict_post_hook(_assign_dense)  # type: ignore[no-untyped-call]

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        self._pull()
        return self.module(*args, **kwargs)

    @torch._disable_dynamo  # type: ignore[attr-defined]
    def _pull(self) -> None:
        self._mirror.before_forward(self.training)

    def _save_to_state_dict(self, *_: Any) -> None:
        self._mirror.refresh()

    def extra_repr(self) -> str:
        return repr(self.name)


def _assign_dense(dense: Dense, _keys: object) -> None:
    dense._mirror.assign()
