"""How to train."""


class Strategy:
    """The default strategy averages gradients over the ranks, once a step."""

    __slots__ = ()

    def __init__(self, **switches: object) -> None:
        if switches:
            raise ValueError(f"Strategy has no switch named {', '.join(map(repr, switches))}")

    def __repr__(self) -> str:
        return "Strategy()"
