"""Parameter servers' tables as plain arrays."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch

from . import _native
from ._job import init

_MODES = ("sync", "async", "geo")  # In the order of convoy::ps::Mode.


@dataclass(frozen=True)
class TableInfo:
    """A table, over all servers."""

    dim: int
    state_dim: int
    """The floats of optimizer state in a row."""
    dense_size: int
    """0 for a sparse table."""
    rows: int
    bytes: int
    steps: int
    """The updates so far."""


def table_options(
    optimizer: str,
    lr: float,
    *,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float | None = None,
    init_range: float = 0.01,
    seed: int = 0,
    admit_count: int = 1,
    admit_probability: float = 1.0,
    weight_decay: float = 0.0,
    follow_scheduler: bool = True,
    **unknown: object,
) -> _native.TableOptions:
    if unknown:
        known = ", ".join(table_options.__kwdefaults__ or {})
        raise ValueError(f"a table has no option '{next(iter(unknown))}', only {known}")
    if not isinstance(optimizer, str):
        raise ValueError(
            f"optimizer must be 'sgd', 'adagrad', 'rowwise_adagrad' or 'adam', not {optimizer!r}"
        )
    return _native.TableOptions(
        optimizer,
        lr,
        *betas,
        eps,
        init_range,
        seed,
        admit_count,
        admit_probability,
        weight_decay,
        follow_scheduler,
    )


class Client:
    """A connection to each server. In a job, :func:`client` gives the trainer's own.

    Keys and rows are tensors, NumPy arrays or lists, and results are CPU tensors. Keys may repeat.
    A call that is refused for its arguments changes nothing.

    Args:
        servers: "HOST:PORT" of each, in the same order for all clients.
        token: By default that of CONVOY_TOKEN or CONVOY_TOKEN_FILE.
        timeout: The seconds to wait for a server to start, for its answers, and for trainers.
        trainers: Above 0, this client is the trainer ``rank`` of that many. Otherwise it waits for
            nobody, nobody waits for it, and each of its pushes is an update.
    """

    def __init__(
        self,
        servers: Sequence[str],
        *,
        token: str | None = None,
        timeout: float = 300.0,
        trainers: int = 0,
        rank: int = 0,
    ) -> None:
        listed = servers.split(",") if isinstance(servers, str) else list(servers)
        self._core = _native.Client(listed, token, timedelta(seconds=timeout), trainers, rank)

    def create_table(
        self, table: str, dim: int, optimizer: str = "sgd", lr: float = 0.01, **options: Any
    ) -> None:
        """Makes a sparse table, with the options of :class:`Embedding`.

        One that exists must have this ``dim`` and optimizer, keeps its rows, and takes the rest.
        """
        self._core.create_table(table, dim, table_options(optimizer, lr, **options))

    def create_dense(
        self, table: str, initial: Any, optimizer: str = "sgd", lr: float = 0.01, **options: Any
    ) -> None:
        """Like ``create_table``, for one vector. Trainers call it together, and rank 0's
        ``initial`` is used."""
        values = torch.as_tensor(initial)
        self._core.create_dense(table, values, table_options(optimizer, lr, **options))

    def set_lr(self, table: str, lr: float) -> None:
        """From now on no scheduler changes the table's rate."""
        self._core.set_lr(table, lr)

    def info(self, table: str) -> TableInfo:
        return TableInfo(*self._core.info(table))

    def pull(self, table: str, keys: Any, *, create: bool = True) -> torch.Tensor:
        """Without ``create``, a missing row reads as if just created, but is not stored."""
        return self._core.pull(table, _as_keys(keys), create, False)

    def pull_state(self, table: str, keys: Any) -> torch.Tensor:
        """The optimizer's state: AdaGrad's sums, or Adam's means and then its squares."""
        return self._core.pull(table, _as_keys(keys), False, True)

    def pull_dense(self, table: str) -> torch.Tensor:
        return self._core.pull_dense(table)

    def push(self, table: str, keys: Any, gradients: Any) -> None:
        """One step. The gradients of equal keys are added. For a dense table, ``keys`` is None."""
        given = _as_keys([] if keys is None else keys)
        self._core.send(table, given, torch.as_tensor(gradients), False)

    def assign(self, table: str, keys: Any, rows: Any) -> None:
        """Sets rows, ignoring the admission rule, and leaves their optimizer state unchanged.

        For a dense table, ``keys`` is None.
        """
        self._core.send(table, _as_keys([] if keys is None else keys), torch.as_tensor(rows), True)

    def shrink(
        self, table: str, *, max_idle: int | None = None, min_count: int = 0, decay: float = 1.0
    ) -> int:
        """Drops rows and frees their memory. Returns how many. One client calls it.

        Args:
            max_idle: A row expires once this many whole periods between shrinks have passed with
                no push to it.
            min_count: Each row counts its pushes. The count is multiplied by ``decay`` and rounded
                down, and the row is dropped if that is below this.
        """
        return self._core.shrink(table, max_idle, min_count, decay)

    def save(
        self,
        directory: str | os.PathLike[str],
        step: int,
        *,
        incremental: bool = True,
        keep: int = 3,
    ) -> int:
        """Stores all tables in a path or URL that the servers reach too. Returns the rows written.

        One client calls it. Others may go on pushing: each server saves its tables as they stood
        when the call reached it. ``job.epochs`` does this by itself.
        """
        return self._core.save(os.fspath(directory), step, incremental, keep)

    def load(self, directory: str | os.PathLike[str]) -> int | None:
        """Loads the newest whole save, from any number of servers. Returns its step, or None."""
        return self._core.load(os.fspath(directory))

    def set_mode(self, mode: str, *, staleness: int = 4, geo_steps: int = 8) -> None:
        """Sets how pushes become updates. All trainers must set the same mode.

        Args:
            mode: "sync", the default: the mean of one push from each trainer is one update.
                "async": each push is an update. "geo": trainers update their own copies of rows,
                and exchange the differences every ``geo_steps`` pushes.
            staleness: By how many pushes, or exchanges, a trainer may be ahead of the slowest.
        """
        if mode not in _MODES:
            raise ValueError(f"mode must be one of {', '.join(_MODES)}, not {mode!r}")
        self._core.set_mode(_MODES.index(mode), staleness, geo_steps)

    def barrier(self) -> None:
        """Waits for the trainers that have neither finished nor died."""
        self._core.barrier()

    def close(self) -> None:
        """Finishes: nobody waits for this trainer any more."""
        self._core.close()

    def __enter__(self) -> "Client":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def session() -> _native.EmbeddingSession:
    init()
    return _native.EmbeddingSession.get()


def client() -> Client:
    """This trainer's client, which the modules use.

    A process that runs alone gets a server of its own, on a thread.
    """
    own = Client.__new__(Client)
    own._core = session().client()
    return own


def signed_key(key: int) -> int:
    """A key is 64 bits, whether it is written with a sign or without."""
    return key - (1 << 64) if 1 << 63 <= key < 1 << 64 else key


def _as_keys(keys: Any) -> torch.Tensor:
    if isinstance(keys, list | tuple | range) and all(type(key) is int for key in keys):
        return torch.tensor([signed_key(key) for key in keys], dtype=torch.int64)
    return torch.as_tensor(keys)
