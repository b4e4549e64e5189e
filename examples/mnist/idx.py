"""Reads the IDX files of MNIST and Fashion-MNIST, gzipped or not."""

import gzip
import math
import struct
import zlib
from pathlib import Path

import torch

FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")


def _find(folder: Path, stem: str, rank: int) -> Path:
    # Some unzip tools turn the last dash into a dot.
    names = [f"{stem}{dash}idx{rank}-ubyte{suffix}" for dash in "-." for suffix in ("", ".gz")]
    for name in names:
        if (folder / name).is_file():
            return folder / name
    raise ValueError(
        f"{folder / names[0]} is missing, also as .gz. Give --data a folder of MNIST's files, or "
        "run: sudo apt-get install dataset-fashion-mnist"
    )


def _read(path: Path, item_shape: tuple[int, ...]) -> torch.Tensor:
    try:
        content = path.read_bytes()
        if content.startswith(b"\x1f\x8b"):
            content = gzip.decompress(content)
    except (OSError, EOFError, zlib.error) as error:
        raise ValueError(f"{path} is damaged: {error}") from error
    rank = 1 + len(item_shape)
    header = 4 + 4 * rank
    if len(content) < header or content[:4] != bytes([0, 0, 8, rank]):
        raise ValueError(f"{path} is damaged: it has no IDX header for {rank}-dimensional bytes")
    shape = struct.unpack_from(f">{rank}I", content, 4)
    if shape[1:] != item_shape or shape[0] == 0 or len(content) - header != math.prod(shape):
        raise ValueError(
            f"{path} is damaged: its header says {shape}, and {len(content) - header} bytes follow"
        )
    return torch.frombuffer(bytearray(content), dtype=torch.uint8, offset=header).view(shape)


def load_split(folder: Path, split: str) -> tuple[torch.Tensor, torch.Tensor]:
    """The images, as bytes, and the labels of the split "train" or "t10k"."""
    images = _read(_find(folder, f"{split}-images", 3), (28, 28))
    path = _find(folder, f"{split}-labels", 1)
    labels = _read(path, ()).long()
    if len(labels) != len(images) or labels.max() > 9:
        raise ValueError(f"{path} is damaged: it needs {len(images)} labels from 0 to 9")
    return images, labels
