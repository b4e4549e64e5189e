"""Python's exceptions for the core's kinds of error.

Each is a built-in one. Those that a collective raises are also RuntimeError, as torch's own are.
"""


class MismatchError(ValueError, RuntimeError):
    """The ranks disagree."""


class RankTimeoutError(TimeoutError, RuntimeError):
    """A rank is later than the deadline."""


class PeerLostError(ConnectionError, RuntimeError):
    """Another rank is gone."""


class SystemCallError(OSError, RuntimeError):
    """The operating system or a service refused."""


class PathNotFoundError(FileNotFoundError, RuntimeError):
    """A file or directory that is needed does not exist."""


class PathExistsError(FileExistsError, RuntimeError):
    """A file or directory is in the way."""


class DamageError(SystemCallError):
    """A checkpoint's bytes are not what was written."""


class TeamChanged(PeerLostError):
    """A worker was lost during ``job.all_reduce``, ``job.barrier`` or a default-group collective.

    ``job.steps`` goes on if this is caught. ``job.all_reduce`` leaves its tensor as it was.
    """


# In the order of convoy::ErrorKind.
BY_KIND = (
    ValueError,
    MismatchError,
    RankTimeoutError,
    PeerLostError,
    SystemCallError,
    PathNotFoundError,
    PathExistsError,
)


class WorkerError(RuntimeError):
    """The first failure among spawned workers.

    ``traceback`` is empty where the worker ended without an exception. ``exit_code`` is then its
    code, or minus the signal that killed it.
    """

    def __init__(self, message: str, rank: int, traceback: str, exit_code: int | None) -> None:
        super().__init__(message, rank, traceback, exit_code)
        self.rank = rank
        self.traceback = traceback
        self.exit_code = exit_code

    def __str__(self) -> str:
        return str(self.args[0])
