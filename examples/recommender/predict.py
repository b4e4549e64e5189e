"""Predicts a rating from the recommender's exported tables. It needs no server, Convoy or torch.

for table in users items mean; do
  convoy checkpoint export saves served/$table.safetensors --table $table
done
python examples/recommender/predict.py served 196 242
"""

import argparse
import sys
from pathlib import Path

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load_file


class Table:
    def __init__(self, path: Path) -> None:
        tensors = load_file(path)
        self.keys, self.weights = tensors["keys"], tensors["weights"]

    def rows(self, keys: np.ndarray) -> np.ndarray:
        """An export's keys are sorted. A key that training has never seen reads as zeros."""
        places = np.searchsorted(self.keys, keys).clip(max=len(self.keys) - 1)
        return self.weights[places] * (self.keys[places] == keys)[:, None]


class Predictor:
    def __init__(self, folder: Path) -> None:
        self.users = Table(folder / "users.safetensors")
        self.items = Table(folder / "items.safetensors")
        self.mean = load_file(folder / "mean.safetensors")["weights"][0]

    def stars(self, users: np.ndarray, items: np.ndarray) -> np.ndarray:
        user, item = self.users.rows(users), self.items.rows(items)
        return self.mean + user[:, 0] + item[:, 0] + (user[:, 1:] * item[:, 1:]).sum(1)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path, help="with the three exported tables")
    parser.add_argument("user", type=int)
    parser.add_argument("movies", type=int, nargs="+")
    arguments = parser.parse_args()
    try:
        predictor = Predictor(arguments.folder)
    except (OSError, SafetensorError, KeyError) as error:
        sys.exit(f"{arguments.folder} does not hold the three exported tables: {error}")
    movies = np.array(arguments.movies)
    stars = predictor.stars(np.full_like(movies, arguments.user), movies)
    for movie, rating in zip(movies, stars, strict=True):
        print(f"user {arguments.user} would give movie {movie} about {rating:.2f} stars")


if __name__ == "__main__":
    main()
