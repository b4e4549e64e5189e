"""examples/mnist, in both languages."""

import gzip
import re
import subprocess

import pytest
from idx import FASHION_MNIST as FASHION
from idx import load_split
from launching import ROOT

EXAMPLES = {"python": ROOT / "examples/mnist/mnist.py", "c++": ROOT / "build/dev/bin/mnist"}
each_example = pytest.mark.parametrize("example", EXAMPLES.values(), ids=EXAMPLES)


def accuracy_in(output):
    return float(re.search(r"test accuracy ([\d.]+)%", output)[1])


@pytest.fixture
def data(tmp_path):
    """The test split under both names: labels unpacked, images gzipped."""
    folder = tmp_path / "my data"
    folder.mkdir()
    for split in ("train", "t10k"):
        (folder / f"{split}-images-idx3-ubyte.gz").write_bytes(
            (FASHION / "t10k-images-idx3-ubyte.gz").read_bytes()
        )
        labels = gzip.decompress((FASHION / "t10k-labels-idx1-ubyte.gz").read_bytes())
        (folder / f"{split}-labels.idx1-ubyte").write_bytes(labels)
    return folder


def digest_in(output):
    return re.search(r"digest of the weights (\w+)", output)[1]


@pytest.mark.slow
@each_example
def test_one_epoch_passes_85_percent_although_workers_are_killed(run, example):
    job = run("--nproc-per-node=2", "--chaos", example, "--epochs", 1)
    assert "chaos: killing rank" in job.err
    assert accuracy_in(job.out) > 85


@pytest.mark.slow
@each_example
def test_three_workers_end_with_the_weights_of_one(run, example, data):
    outputs = [
        run(f"--nproc-per-node={n}", example, "--steps", 5, "--data", data).out for n in (1, 3)
    ]
    assert digest_in(outputs[0]) == digest_in(outputs[1])


@each_example
def test_zero_steps_are_refused(run, example, data):
    assert "--steps must be" in run(example, "--steps", 0, "--data", data, code=1).err


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("train-images-idx3-ubyte.gz", lambda content: content[:-5000]),
        ("train-images-idx3-ubyte.gz", lambda content: content[:-8] + bytes(8)),
        ("train-images-idx3-ubyte.gz", lambda content: b"<html>404</html>"),
        ("t10k-labels.idx1-ubyte", lambda content: content[:-1]),
        ("t10k-labels.idx1-ubyte", lambda content: content[:-1] + b"\x0a"),
        ("t10k-labels.idx1-ubyte", lambda content: b""),
    ],
)
def test_a_damaged_file_is_named(data, name, damage):
    (data / name).write_bytes(damage((data / name).read_bytes()))
    with pytest.raises(ValueError, match=f"{name} is damaged"):
        load_split(data, name.split("-")[0])
    result = subprocess.run([EXAMPLES["c++"], "--data", data], capture_output=True, text=True)
    assert (result.returncode, f"{name} is damaged" in result.stderr) == (1, True)
