"""Modules whose parameters live on the job's parameter servers.

A forward pass pulls what it needs, and each backward pass ends with one push of all their
gradients. Under a DistributedOptimizer the push is a part of its step. The servers run the tables'
optimizers.
"""

import operator
import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from . import _compat, _job, _native
from ._ps_client import Client, TableInfo, client
from ._ps_client import session as _session
from ._ps_client import signed_key as _signed_key
from ._ps_client import table_options as _table_options
from ._warn_once import warn_once as _warn_once

__all__ = ["Client", "Dense", "Embedding", "EmbeddingBag", "TableInfo", "client", "prefetch"]


class Embedding(nn.Module):
    """Like torch's, for any 64-bit key. Rows come as float32, on the device of the keys.

    In evaluation mode, or without gradients, it makes no rows and pushes nothing.

    Args:
        name: Of the table. Modules of the same name share it.
        dim: The floats in a row.
        optimizer: "sgd", "adagrad" or "adam", as torch's SGD, Adagrad and SparseAdam, or
            "rowwise_adagrad", with one sum for a whole row.
        lr: The learning rate. ``client().set_lr`` changes it.
        padding_idx: This key reads as zeros, gets no row, and does not count in a bag.
        **options: ``betas`` and ``eps``, by default torch's. ``init_range`` (0.01) and ``seed``: a
            new row is uniform within that range, and follows from the seed, the name and the key.
            ``admit_count`` or ``admit_probability``: a key gets its row only after that many
            pushes, or with that chance in each, and reads as zeros until then.
            ``weight_decay``: for the rows that a step names. ``follow_scheduler`` (True): whether
            the scheduler of a DistributedOptimizer scales ``lr``.
    """

    def __init__(
        self,
        name: str,
        dim: int,
        optimizer: str = "sgd",
        lr: float = 0.01,
        *,
        padding_idx: int | None = None,
        **options: Any,
    ) -> None:
        super().__init__()
        self.name = name
        self.dim = dim
        self.padding_idx = None if padding_idx is None else _signed_key(operator.index(padding_idx))
        self._is_frozen = torch.tensor(False, device="cpu")  # A resume fills it in place.
        _session().create_table(name, dim, _table_options(optimizer, lr, **options))
        _save_with_tables(self)

    def forward(self, keys: torch.Tensor) -> torch.Tensor:
        return self._lookup(keys)

    def prefetch(self, keys: torch.Tensor) -> None:
        """Starts to pull for a later ``forward`` of equal keys."""
        prefetch([self], [keys])

    def requires_grad_(self, requires_grad: bool = True) -> "Embedding":
        """Freezes the rows, or trains them again. Call it on this module, not on its parent."""
        self._is_frozen = torch.tensor(not requires_grad, device="cpu")
        return self

    @property
    def _use(self) -> _native.TableUse:
        trains = self.training and not self._is_frozen
        return _native.TableUse(self.name, self.dim, self.padding_idx, trains)

    @_compat.never_compiled
    def _lookup(self, keys: torch.Tensor) -> torch.Tensor:
        return _native.EmbeddingSession.get().lookup(self._use, keys)

    def _save_to_state_dict(self, *arguments: Any) -> None:
        super()._save_to_state_dict(*arguments)
        if _native.EmbeddingSession.pushes_so_far() > 0 and not _native.is_saving_loop_running():
            _warn_once(
                f"a state_dict, and so a Checkpointer or torch.save, lacks the rows of the table "
                f"'{self.name}'. Save them with job.epochs, or with convoy.ps.client().save"
            )

    def _tensors_outside_table(self) -> dict[str, torch.Tensor]:
        return {**_tensors_of(self), "is_frozen": self._is_frozen}

    def extra_repr(self) -> str:
        return f"{self.name!r}, {self.dim}"


class EmbeddingBag(Embedding):
    """An :class:`Embedding` that reduces bags of rows by ``mode``: "sum", "mean" or "max".

    With ``include_last_offset``, offsets end with the number of keys.
    """

    def __init__(
        self,
        name: str,
        dim: int,
        optimizer: str = "sgd",
        lr: float = 0.01,
        *,
        mode: str = "mean",
        include_last_offset: bool = False,
        **options: Any,
    ) -> None:
        _native.check_bag_mode(mode)
        super().__init__(name, dim, optimizer, lr, **options)
        self.mode = mode
        self.include_last_offset = include_last_offset

    @_compat.never_compiled
    def forward(
        self,
        keys: torch.Tensor,
        offsets: torch.Tensor | None = None,
        per_sample_weights: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """A bag for each row of a matrix of keys, or from each of ``offsets`` into a vector."""
        options = _native.BagOptions(self.mode, self.padding_idx, self.include_last_offset)
        return _native.reduce_bags(keys, self._lookup(keys), offsets, per_sample_weights, options)


@_compat.never_compiled
def prefetch(modules: Iterable[Embedding], keys: Iterable[torch.Tensor]) -> None:
    """Like each module's ``prefetch`` of its keys, with one round trip for all."""
    batches = [(module._use, own) for module, own in zip(modules, keys, strict=True)]
    _session().prefetch(batches)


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
        self._in_table = {id(p) for p in module.parameters() if p.requires_grad}
        self._first_structure = _structure_of(module)
        _save_with_tables(self)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        self._pull()
        return self.module(*args, **kwargs)

    @_compat.never_compiled
    def _pull(self) -> None:
        self._mirror.before_forward(self.training)

    def _save_to_state_dict(self, *_: Any) -> None:
        self._mirror.refresh()

    def _tensors_outside_table(self) -> dict[str, torch.Tensor]:
        if _structure_of(self.module) != self._first_structure and not _is_tracked(self.module):
            _warn_once(
                f"the module of '{self.name}' has other buffers or frozen parameters than at its "
                "start. A resume restores that only if the module is given to job.track"
            )
        return {k: v for k, v in _tensors_of(self).items() if id(v) not in self._in_table}

    def extra_repr(self) -> str:
        return repr(self.name)


def _assign_dense(dense: Dense, _keys: object) -> None:
    dense._mirror.assign()


def _tensors_of(module: nn.Module) -> dict[str, torch.Tensor]:
    """Its parameters and persistent buffers."""
    tensors: dict[str, torch.Tensor] = dict(module.named_parameters())
    for prefix, part in module.named_modules():
        for name, buffer in part.named_buffers(prefix, recurse=False):
            if name.rpartition(".")[2] not in _compat.non_persistent_names(part):
                tensors[name] = buffer
    return tensors


def _structure_of(module: nn.Module) -> dict[str, bool]:
    return {name: t.requires_grad and t.is_leaf for name, t in _tensors_of(module).items()}


def _is_tracked(module: nn.Module) -> bool:
    tracked = _job.init()._tracked.trainables().modules
    return any(part is module for root in tracked for part in root.modules())


def _save_with_tables(module: Embedding | Dense) -> None:
    """A loop's checkpoint then has the module's other tensors, even if it is not tracked."""
    weak = weakref.ref(module)

    def list_tensors() -> list[tuple[str, torch.Tensor, bool]]:
        tensors = {} if (alive := weak()) is None else alive._tensors_outside_table()
        return [(name, tensor, False) for name, tensor in tensors.items()]

    _session().add_module(module.name, list_tensors)
