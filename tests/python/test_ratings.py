"""The reader of examples/recommender, on ratings files as people save and type them."""

import os
import sys
from pathlib import Path

import numpy as np
import pytest

sys.path.append(str(Path(__file__).parents[2] / "examples" / "recommender"))

import ratings
from ratings import RatingsError, read_ratings

HEADER = "userId,movieId,rating,timestamp\n"
ROWS = "1,20,3.5,9\n2,10,5,9\n"
TABS = ROWS.replace(",", "\t")
EXPECTED = [[1, 2], [20, 10], [3.5, 5]]


@pytest.fixture(params=[1, ratings.CHUNK_LINES], ids=["many_chunks", "one_chunk"])
def read(request, monkeypatch, tmp_path):
    monkeypatch.setattr(ratings, "CHUNK_LINES", request.param)

    def write_and_read(content):
        (tmp_path / "file").write_bytes(content.encode() if isinstance(content, str) else content)
        return [column.tolist() for column in read_ratings(tmp_path / "file")]

    return write_and_read


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("u.data", "1\t20\t3.5\t881250949\n2\t10\t5\t891717742\n"),
        ("u.data", "user_id:token\titem_id:token\trating:float\ttimestamp:float\n" + TABS),
        ("ratings.dat", "1::20::3.5::978300760\n2::10::5::978302109"),
        ("ratings.csv", "userId,movieId,rating,timestamp\r\n1,20,3.5,9\r\n\r\n2,10,5.0,9\r\n"),
        ("ratings.csv", '\ufeff"movieId";"title";"userId";"rating"\n20;"A; B";1;3,5\n10;C;2;5\n'),
    ],
)
def test_each_layout_gives_the_same_ratings(tmp_path, name, text):
    (tmp_path / name).write_bytes(text.encode())
    for path in (tmp_path, tmp_path / name):
        columns = read_ratings(path)
        assert [column.tolist() for column in columns] == EXPECTED
        assert [column.dtype for column in columns] == [np.int64, np.int64, np.float32]
        assert all(column.flags.writeable and column.flags.c_contiguous for column in columns)


@pytest.mark.parametrize(
    "content",
    [
        HEADER + "1.0,20.0,3.5,9.0\n2.0,10.00,5.0,9.0\n",
        "1E+00\t2.0E+01\t3.5E+00\n2.000000e+00\t1.000000e+01\t5\n",
        "sep=,\n" + HEADER + ROWS,
        "sep=;\n" + (HEADER + ROWS).replace(",", ";"),
        "2019 ratings,,,\n,,,\n" + HEADER + ROWS,
        "Exported,14 July 2019 12:30\nDetails,,Values,\n" + HEADER + ROWS,
        "My ratings\n\n" + TABS,
        "# Exported: 2019-07-14\n" + ROWS.replace(",", "::"),
        "```csv\n" + HEADER + ROWS + "```\n",
        '"1::20::3.5::9"\n"2::10::5::9"\n',
        'User ID, Movie ID, Rating \r1, "20", 3.5 \r  \n2, 10, 5\r\n,,\n',
        HEADER + "1,20,3.5,9,,\n2,10,5,9,\n",
        HEADER + "1,20,\uff13\uff0e\uff15,9\n2,10,5,9\n",
        ",userId,movieId,rating\n0,1,20,3.5\n1,2,10,5\n",
        "title,user,item,rating\nAmélie,1,20,3.5\nA::B,2,10,5\n".encode("cp1252"),
    ],
)
def test_saved_and_typed_forms_give_the_same_ratings(read, content):
    assert read(content) == EXPECTED


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("9007199254740993", 2**53 + 1),
        ("9007199254740993.0", 2**53 + 1),
        ("9223372036854775807", 2**63 - 1),
        ("1\xa0014", 1014),
        ("1,014,000", 1014000),
    ],
)
def test_ids_keep_every_digit(read, text, value):
    assert read(f"1.0\t2\t3\n{text}\t{text}\t4\n") == [[1, value], [2, value], [3, 4]]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("movieId,title,genres\n1,Toy Story,Comedy\n", "none of the first 100 .* Line 1 is 'movie"),
        ("1\t2\t3\n\n1\t2\n", "line 3: the rating '' is missing"),
        ("1,2,881250949\n", "line 1: the rating '881250949' is not from 0 to 10"),
        ("1,2,nan\n", "line 1: the rating 'nan' is not a number"),
        ("", "no ratings"),
        (HEADER, "no ratings"),
        (HEADER + "\n,,,\n", "no ratings"),
        ("Title\n" + HEADER + ROWS + "Total,,8.5,18\n", "line 5: the user 'Total' is not a number"),
        (HEADER + "1,20,3,5,9\n", "line 2 has more than 4 cells"),
        (HEADER + "1.5,20,3,9\n", "line 2: the user '1.5' is not a whole number"),
        (HEADER + f"{2**63},20,3,9\n", "line 2: .* fits 64 bits"),
        (HEADER + "1.23457E+11,20,3,9\n", "line 2: .* may have rounded"),
        (TABS + "1\t1.000\t3\n", "line 3: the movie '1.000' .* thousands or decimals"),
        (HEADER + '1,2,3,"a\n4,5,1,b\n6,7,2,c"\n', "line 2 leaves a quote open"),
        (HEADER + ROWS + '1,2,3,"a\n', "line 4 leaves a quote open"),
        ("0,1,2,3\n" + ROWS, "line 1 numbers the columns"),
        (ROWS + HEADER + ROWS, "line 3: the user 'userId'"),
        (ROWS.encode("utf-16"), "not UTF-8"),
        (ROWS + "1,2,3" + "," * 500, "line 3 is over the limit of 500 columns"),
    ],
)
def test_other_files_are_refused_with_their_line(read, tmp_path, content, cause):
    with pytest.raises(RatingsError, match=cause) as refusal:
        read(content)
    assert str(tmp_path / "file") in str(refusal.value)


@pytest.mark.parametrize(
    "line",
    [
        "196",
        "196\t242",
        "196 242 3 9",
        "196,242,3,9",
        "u196\t242\t3\t9",
        "\t242\t3\t9",
        "196\t242\tn/a\t9",
        "film\tviewer\tscore",
        "movieId userId rating",
    ],
)
def test_a_damaged_first_row_or_unknown_header_is_not_taken_for_a_title(read, line):
    with pytest.raises(RatingsError, match=r"line [12]\b"):
        read(f"{line}\n{TABS}")


def test_a_file_over_the_limit_is_refused_unread(tmp_path):
    (tmp_path / "u.data").touch()
    os.truncate(tmp_path / "u.data", ratings.MAX_BYTES + 1)
    with pytest.raises(RatingsError, match="over the limit of 4 GiB"):
        read_ratings(tmp_path)


def test_a_path_without_ratings_is_refused(tmp_path):
    with pytest.raises(RatingsError, match=r"nor a folder with ratings\.csv"):
        read_ratings(tmp_path)
    with pytest.raises(RatingsError, match=r"cannot read .*absent: No such file"):
        read_ratings(tmp_path / "absent")
