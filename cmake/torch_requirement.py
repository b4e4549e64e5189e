"""Tells the wheel's metadata which torch it is being built against."""

from collections.abc import Mapping
from importlib.metadata import version


def dynamic_metadata(
    settings: Mapping[str, object], project: Mapping[str, object]
) -> dict[str, list[str]]:
    # Torch's C++ interface changes with every minor version.
    major, minor = version("torch").split(".")[:2]
    return {"dependencies": [f"torch=={major}.{minor}.*", "numpy"]}
