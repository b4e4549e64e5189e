"""Reads ratings in any of MovieLens's layouts.

    u.data         196<TAB>242<TAB>3<TAB>881250949     100K
    ratings.dat    1::1193::5::978300760               1M and 10M
    ratings.csv    userId,movieId,rating,timestamp     20M and later, with that header

The data is GroupLens's, from https://grouplens.org/datasets/movielens/, and has its own terms of
use. F. Maxwell Harper and Joseph A. Konstan, "The MovieLens Datasets: History and Context", ACM
Transactions on Interactive Intelligent Systems 5(4), 2015.
"""

import csv
import itertools
import re
from array import array
from collections.abc import Iterable, Iterator
from pathlib import Path

NAMES = ("ratings.csv", "ratings.dat", "u.data")
COLUMNS = {"user": "user(id)?", "item": "(movie|item)(id)?", "rating": "ratings?"}


class RatingsError(ValueError):
    """The file cannot be read as ratings."""


def read_ratings(path: Path) -> tuple[array, array, array]:
    """The users, items and ratings in a file, or in the folder that a download unpacks to."""
    if path.is_dir():
        found = [path / name for name in NAMES if (path / name).is_file()]
        if not found:
            raise RatingsError(f"{path} holds none of {', '.join(NAMES)}")
        path = found[0]
    try:
        # Only digits and column names matter, so other columns may be in any 8-bit encoding.
        with path.open(encoding="utf-8-sig", errors="replace", newline="") as lines:
            return parse(split(lines))
    except OSError as error:
        raise RatingsError(f"cannot read {path}: {error.strerror}") from None
    except (RatingsError, csv.Error) as error:
        raise RatingsError(f"{path}: {error}") from None


def split(lines: Iterator[str]) -> Iterator[tuple[int, list[str]]]:
    """The fields of each line that has any, with its number."""
    start = list(itertools.islice(lines, 20))
    sample = "".join(start)
    if "\0" in sample:
        raise RatingsError("this is not UTF-8 text. Unpack it, or save it as UTF-8")
    lines = itertools.chain(start, lines)
    if "::" in sample:
        lines, sample = (line.replace("::", "\t") for line in lines), sample.replace("::", "\t")
    reader = csv.reader(lines, delimiter=max("\t;|,", key=sample.count), skipinitialspace=True)
    for fields in reader:
        if "".join(fields).strip():
            yield reader.line_num, fields


def columns_in(header: list[str]) -> list[int] | None:
    names = [re.sub(r":.*|[^a-z]", "", name.lower()) for name in header]
    found = [[i for i, n in enumerate(names) if re.fullmatch(p, n)] for p in COLUMNS.values()]
    return [places[0] for places in found] if all(len(places) == 1 for places in found) else None


def parse(rows: Iterable[tuple[int, list[str]]]) -> tuple[array, array, array]:
    users, items, ratings = array("q"), array("q"), array("f")
    user, item, rating = 0, 1, 2
    for number, fields in rows:
        if not ratings and (named := columns_in(fields)):
            user, item, rating = named
            continue
        try:
            users.append(int(fields[user]))
            items.append(int(fields[item]))
            ratings.append(float(fields[rating].replace(",", ".")))
        except (ValueError, IndexError, OverflowError):
            raise RatingsError(
                f"line {number} is neither a user, a movie and a rating, nor a header that names "
                f"userId, movieId and rating: {fields!r:.200}"
            ) from None
        if not 0 <= ratings[-1] <= 10:
            raise RatingsError(f"line {number}: the rating {fields[rating]} is not from 0 to 10")
    if not ratings:
        raise RatingsError("there are no ratings in it")
    return users, items, ratings
