"""Every optimizer of torch, in a seeded grid: a resume and a joiner have an unbroken run's bits."""

import json
import os
import random

import optimizer_grid
import pytest
import torch
from exact import differences
from launching import repeats
from optimizer_grid import OPTIMIZERS, build_all, described, train_one
from ranks import join, on_ranks

SEEDS = range(repeats(1, 5))
STEPS = 4


def train_grid(folder, seed, steps, only):
    """Returns the state after that many steps under job.epochs, and after as many without."""
    from torch.distributed.device_mesh import init_device_mesh

    torch.set_num_threads(1)
    job = join(checkpoint_dir=folder)
    mesh = init_device_mesh("cpu", (job.world_size,)) if job.world_size > 1 else None
    grid = build_all(seed, mesh, only)
    job.track(grid=grid)
    trained = []
    for index in job.epochs(steps):
        trained.append(index)
        for case in grid.values():
            train_one(index, **case)
    unbroken = build_all(seed, mesh, only) if only else {}
    for index in range(steps):
        for case in unbroken.values():
            train_one(index, **case)
    return trained, described(grid), described(unbroken)


@pytest.mark.slow
@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("ranks", [1, 2], ids=["whole", "fsdp2"])
def test_a_resumed_optimizer_has_the_bits_and_types_of_an_unbroken_one(tmp_path, ranks, seed):
    stop = random.Random(seed).randrange(1, STEPS)
    labels = set(on_ranks(ranks, train_grid, tmp_path, seed, stop, None)[0][1])
    # Torch cannot step these on DTensors.
    lacking = {"LBFGS", "Rprop", "SparseAdam"} if ranks > 1 else set()
    assert {label.split()[0] for label in labels} >= set(OPTIMIZERS) - lacking
    assert {"Adam fused torch.bfloat16", "SGD foreach torch.float16"} <= {
        label.rsplit(" ", 1)[0] for label in labels
    }
    print(len(labels), "cases")
    for trained, resumed, unbroken in on_ranks(ranks, train_grid, tmp_path, seed, STEPS, labels):
        assert trained == list(range(stop, STEPS))
        assert differences(unbroken, resumed) == []


def train_undisturbed(folder, seed, steps):
    os.chdir(folder)
    optimizer_grid.train_under_steps(seed, -steps)


@pytest.mark.slow
@pytest.mark.parametrize("seed", SEEDS)
def test_a_joiners_optimizers_have_the_bits_and_types_of_an_unbroken_run(tmp_path, run, seed):
    launcher = run("--nproc-per-node", 2, optimizer_grid.__file__, seed, 2)
    assert "drifted" not in launcher.err  # That would mend a wrong state, and so hide it.
    steps, joiner = json.loads((tmp_path / "joiner").read_text())
    (tmp_path / "killed").unlink()
    on_ranks(1, train_undisturbed, tmp_path, seed, steps)
    undisturbed = json.loads((tmp_path / "undisturbed").read_text())[1]
    assert {label.split()[0] for label in joiner} == set(OPTIMIZERS)
    assert differences(undisturbed, joiner) == []
