"""What retention must not delete."""

import math
import os
import shutil

import pytest
import torch
from test_checkpointer import FIXTURE, command, load_all, store
from torch import nn

import convoy


def steps_in(folder):
    return sorted(int(path.parent.name[5:13]) for path in folder.glob("step-*/manifest.json"))


def masked_model(value, dtype=torch.float32):
    model = nn.Module()
    weight = torch.ones(777)
    weight[-1] = value
    model.weight = nn.Parameter(weight.to(dtype), requires_grad=False)
    model.register_buffer("mask", torch.full((3,), -math.inf))
    return {"model": model, "best": torch.tensor(math.inf)}


@pytest.mark.parametrize("bad", [math.nan, -math.inf])
@pytest.mark.parametrize(
    "dtype", ["float32", "float64", "bfloat16", "float16", "float8_e5m2", "complex64"]
)
def test_the_last_finite_checkpoint_stays_until_there_is_a_newer(tmp_path, capfd, dtype, bad):
    largest = min(torch.finfo(getattr(torch, dtype)).max, 1e38)
    with convoy.Checkpointer(tmp_path, keep=2) as checkpointer:

        def save(step, value):
            checkpointer.save(step, masked_model(value, getattr(torch, dtype)))
            checkpointer.wait()
            return steps_in(tmp_path), capfd.readouterr().err

        assert [save(step, largest) for step in (1, 2, 3)][-1] == ([2, 3], "")
        kept, warning = [save(step, bad) for step in range(4, 9)][-1]
        assert kept == [3, 7, 8]
        assert "step 8 has a NaN or an infinity in 'model.weight'. step-00000003" in warning
        assert "kept step-00000003" in command("prune", tmp_path, "--keep=1")
        assert save(9, 1) == ([8, 9], "")


def test_a_first_save_of_bad_weights_warns(tmp_path, capfd):
    store(tmp_path, 1, masked_model(math.inf))
    assert "has a NaN or an infinity in 'model.weight'" in capfd.readouterr().err
    assert "has NaN or infinity in 'model.weight'" in command("list", tmp_path)


def test_a_finite_checkpoint_of_format_1_stays_too(tmp_path):
    shutil.copytree(FIXTURE, tmp_path, dirs_exist_ok=True)
    for step in (8, 9):
        store(tmp_path, step, {"scalar": torch.tensor(math.nan)}, keep=1)
    assert steps_in(tmp_path) == [7, 9]


def test_the_last_finite_checkpoint_stays_when_a_wrapper_is_taken_off(tmp_path):
    store(tmp_path, 1, {"net": nn.Sequential(torch.compile(masked_model(1)["model"]))}, keep=1)
    store(tmp_path, 2, {"net": nn.Sequential(masked_model(math.nan)["model"])}, keep=1)
    assert steps_in(tmp_path) == [1, 2]


def test_retention_neither_follows_a_link_nor_breaks_one(tmp_path):
    run, archive = tmp_path / "run", tmp_path / "archive"
    store(archive, 1, {"x": 1})
    (archived,) = archive.glob("step-*")
    run.mkdir()
    (run / archived.name).symlink_to(archived)
    assert load_all(run) == (1, {"x": 1})
    store(run, 2, {"x": 2}, keep=1)
    (run / "best").symlink_to(max(run.glob("step-*")).name)
    store(run, 3, {"x": 3}, keep=1)
    third = max(run.glob("step-*")) / "part-00000.safetensors"
    third.rename(archive / "part")
    third.symlink_to(archive / "part")
    store(run, 4, {"x": 4}, keep=1)
    assert command("prune", run, "--keep=1").count("which is linked") == 2
    assert steps_in(run) == [1, 2, 4]
    assert load_all(archive) == (1, {"x": 1})
    assert (archive / "part").exists()


def test_an_oversized_manifest_is_named_with_the_limit_and_not_read(tmp_path):
    import resource

    import observing

    store(tmp_path, 1, {"x": 1})
    os.truncate(next(tmp_path.glob("*/manifest.json")), 3 << 30)
    small = 200 << 20  # Too little to read even as much as the limit.
    result = observing.command(
        "checkpoint",
        "verify",
        tmp_path,
        code=1,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_AS, (small, small)),
    )
    assert "and the limit for a manifest is 256" in result.stdout
