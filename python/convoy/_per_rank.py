"""State that differs between ranks."""

from typing import Generic, TypeVar

_T = TypeVar("_T")


class PerRank(Generic[_T]):
    """Marks a value that differs between ranks. Each saves its own, and gets that back.

    A rank that the checkpoint does not have keeps what it has.
    """

    __slots__ = ("value",)

    def __init__(self, value: _T) -> None:
        self.value = value

    def __repr__(self) -> str:
        return f"PerRank({self.value!r})"
