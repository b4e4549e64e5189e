"""Reads ratings in any of MovieLens's layouts. Needs pandas: `pip install pandas`.

    u.data         196<TAB>242<TAB>3<TAB>881250949     100K
    ratings.dat    1::1193::5::978300760               1M and 10M
    ratings.csv    userId,movieId,rating,timestamp     20M and later, with that header

A header may name the columns in any order. Titles above the table, empty rows and code fences are
skipped. Every other line must hold one rating, or the file is refused. The limits are 4 GiB (the
32M set is about 0.9 GB), 500 columns, and a table that starts within the first 100 lines.

The data is GroupLens's, from https://grouplens.org/datasets/movielens/, and has its own terms of
use. F. Maxwell Harper and Joseph A. Konstan, "The MovieLens Datasets: History and Context", ACM
Transactions on Interactive Intelligent Systems 5(4), 2015.
"""

import csv
import io
import re
from collections.abc import Iterator
from decimal import Decimal
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

NAMES = ("ratings.csv", "ratings.dat", "u.data")
COLUMNS = {"user": "user(id)?", "movie": "(movie|item)(id)?", "rating": "ratings?"}
SEPARATORS = ("\t", ";", "|", ",", "::")
NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d{1,3})?")
MAX_BYTES = 4 * 2**30
MAX_COLUMNS = 500
MAX_START_LINE = 100
CHUNK_LINES = 50_000


class RatingsError(ValueError):
    """The file cannot be read as ratings."""


class Layout(NamedTuple):
    separator: str
    lines_above: int  # Titles and the header.
    columns: tuple[int, ...] = (0, 1, 2)  # Where the user, the movie and the rating are.
    width: int = 4


def read_ratings(path: Path) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns the users (int64), items (int64) and ratings (float32) in a file or its folder."""
    try:
        if path.is_dir():
            path = next((path / name for name in NAMES if (path / name).is_file()), path)
        if (size := path.stat().st_size) > MAX_BYTES:
            raise RatingsError(f"its {size:,} bytes are over the limit of {MAX_BYTES >> 30} GiB")
        if not path.is_file():
            raise RatingsError(f"this is neither a file nor a folder with {' or '.join(NAMES)}")
        # Only digits and column names matter, so other columns may be in any 8-bit encoding.
        with path.open(encoding="utf-8-sig", errors="replace") as file:
            start = list(islice(file, MAX_START_LINE))
            layout = find_layout(start)
            chunks = [convert(table, layout) for table in split(chain(start, file), layout)]
        if not any(len(ratings) for _, _, ratings in chunks):
            raise RatingsError("there are no ratings in it")
    except OSError as error:
        raise RatingsError(f"cannot read {path}: {error.strerror}") from None
    except (RatingsError, csv.Error) as error:
        raise RatingsError(f"{path}: {error}") from None
    users, items, ratings = map(np.concatenate, zip(*chunks, strict=True))
    return users, items, ratings


def find_layout(lines: list[str]) -> Layout:
    """Finds the header or the first rating, and checks that only titles are above that line."""
    for index, line in enumerate(lines):
        for separator in SEPARATORS:
            cells = cells_in(line, separator)
            if columns := columns_in(cells):
                check_titles(lines[:index], separator, has_header=True)
                return Layout(separator, index + 1, columns, len(cells))
            if len(cells) >= 3 and all(map(NUMBER.fullmatch, cells[:2])):
                check_titles(lines[:index], separator, has_header=False)
                if cells == ["0", "1", "2", "3"]:  # As pandas saves a table without names.
                    raise RatingsError(f"line {index + 1} numbers the columns. Delete that line")
                return Layout(separator, index)
    if not any(map(str.strip, lines)):
        raise RatingsError("there are no ratings in it")
    raise RatingsError(
        f"none of the first {MAX_START_LINE} lines is a rating or a header that names userId, "
        f"movieId and rating, split by one of {SEPARATORS}. Line 1 is {lines[0].strip()!r:.100}"
    )


def cells_in(line: str, separator: str) -> list[str]:
    """Returns the cells of one line, up to the last that is not empty."""
    text, separator = as_csv(line, separator)
    reader = csv.reader([text], delimiter=separator, skipinitialspace=True)
    cells = [cell.strip() for cell in next(reader)]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def as_csv(text: str, separator: str) -> tuple[str, str]:
    """Returns the text and its separator in the form that the fast CSV parsers take."""
    if "\0" in text:
        raise RatingsError("this is not UTF-8 text. Unpack it, or save it as UTF-8")
    if separator == "::":  # A spreadsheet takes such a line for one cell, and may quote it.
        return text.replace('"', "").replace("::", "\t"), "\t"
    return text, separator


def columns_in(header: list[str]) -> tuple[int, ...] | None:
    names = [re.sub(r":.*|[^a-z]", "", name.lower()) for name in header]
    found = [[i for i, n in enumerate(names) if re.fullmatch(p, n)] for p in COLUMNS.values()]
    return tuple(places[0] for places in found) if all(len(p) == 1 for p in found) else None


def check_titles(lines: list[str], separator: str, has_header: bool) -> None:
    """Refuses a line above the table that could be a damaged rating or an unknown header."""
    for number, line in enumerate(lines, 1):
        cells = cells_in(line, separator)
        words = re.findall(r'[^\s,;:|"]+', line)
        is_number = [bool(NUMBER.fullmatch(word)) for word in words]
        if has_header:
            doubtful = is_number[:2] == [True, True]
        else:
            doubtful = len(cells) > 1 or any(is_number[:1]) or sum(is_number) > 1
        if doubtful or (not has_header and columns_in(words)):
            raise RatingsError(
                f"line {number} is neither a rating nor a header that names userId, movieId and "
                f"rating: {line.rstrip()!r:.100}. Correct or delete that line"
            )


def split(lines: Iterator[str], layout: Layout) -> Iterator[pd.DataFrame]:
    """Yields the cells as text, a chunk at a time, indexed by line number."""
    lines, first = islice(lines, layout.lines_above, None), layout.lines_above + 1
    while chunk := list(islice(lines, CHUNK_LINES)):
        numbers = range(first, first + len(chunk))
        # pandas drops cells from a row that is wider than `names`, so make room for the widest.
        counts = [line.count(layout.separator) + 1 for line in chunk]
        if (width := max(layout.width, max(counts))) > MAX_COLUMNS:
            widest = numbers[np.argmax(counts)]
            raise RatingsError(f"line {widest} is over the limit of {MAX_COLUMNS} columns")
        text, separator = as_csv("".join(chunk), layout.separator)
        try:
            table = pd.read_csv(
                io.StringIO(text),
                sep=separator,
                names=range(width),
                dtype=object,
                na_filter=False,
                skip_blank_lines=False,
                skipinitialspace=True,
                low_memory=False,
            )
        except pd.errors.ParserError:
            table = None
        # A stray quote would swallow the ratings on the lines after it.
        if table is None or len(table) != len(chunk):
            odd = (n for n, line in zip(numbers, chunk, strict=True) if line.count('"') % 2)
            where = f"line {n}" if (n := next(odd, None)) else f"one of lines {first}-{numbers[-1]}"
            raise RatingsError(f"{where} leaves a quote open. Keep each rating on one line")
        yield table.set_axis(numbers)
        first = numbers.stop


def convert(table: pd.DataFrame, layout: Layout) -> list[np.ndarray]:
    """Returns the users, items and ratings in a chunk's cells."""
    unrated = table[table[layout.columns[2]].map(str.strip) == ""]
    skipped = unrated.map(lambda cell: cell.strip() in ("", "```")).all(axis="columns")
    table = table.drop(unrated.index[skipped])
    extra = table.iloc[:, layout.width :].map(lambda cell: bool(cell.strip())).any(axis="columns")
    if extra.any():
        raise RatingsError(
            f"line {extra.idxmax()} has more than {layout.width} cells. Name every column in a "
            "header, and quote any cell that holds the separator"
        )
    arrays = []
    for name, column in zip(COLUMNS, layout.columns, strict=True):
        parse, dtype = (parse_rating, np.float32) if name == "rating" else (parse_id, np.int64)
        # pandas would read `196.0` as a float, which rounds large ids. Parsing the text here is
        # exact, and cheap because each distinct text is parsed once.
        codes, texts = pd.factorize(table[column])
        values = np.empty(len(texts), dtype)
        for code, text in enumerate(texts.tolist()):
            try:
                values[code] = parse(text.strip())
            except RatingsError as error:
                raise RatingsError(
                    f"line {table.index[np.argmax(codes == code)]}: the {name} {text!r:.100} "
                    f"{error}. Correct or delete that line"
                ) from None
        arrays.append(values[codes])
    return arrays


def parse_number(text: str) -> Decimal:
    text = text.replace("\N{FULLWIDTH FULL STOP}", ".")
    if not NUMBER.fullmatch(text):
        raise RatingsError("is not a number" if text else "is missing")
    return Decimal(text.replace(",", "."))


def parse_rating(text: str) -> float:
    if not 0 <= (value := parse_number(text)) <= 10:
        raise RatingsError("is not from 0 to 10")
    return float(value)


def parse_id(text: str) -> int:
    if text.isdecimal() and len(text) <= 18:
        return int(text)
    if re.fullmatch(r"[+-]?\d{1,3}[.,]\d{3}", text):
        raise RatingsError("has a mark that may separate thousands or decimals")
    if re.fullmatch(r"\d{1,3}([\s.,])\d{3}(\1\d{3})*", text):
        text = re.sub(r"\D", "", text)
    value = parse_number(text)
    if not -(2**63) <= value < 2**63 or value != int(value):
        raise RatingsError("is not a whole number that fits 64 bits")
    if int(value.as_tuple().exponent) > 0:
        raise RatingsError("does not show its last digits, which a spreadsheet may have rounded")
    return int(value)
