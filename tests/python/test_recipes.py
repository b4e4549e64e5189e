"""Each recipe resumes inside an epoch with the bits of a run without Convoy, or is refused."""

import json
import random
import re
import warnings

import numpy as np
import pytest
import recipes_aliasing  # noqa: F401
import recipes_at_scale  # noqa: F401
import recipes_bookkeeping  # noqa: F401
import recipes_changing  # noqa: F401
import recipes_custom  # noqa: F401
import recipes_distributed  # noqa: F401
import torch
from exact import describe
from ranks import error_of, join, on_ranks, printed_by
from recipes import BATCHES, EPOCHS, RECIPES

STOP = 2 * BATCHES + 2


def train(name, job, stop):
    """Without a job, in plain loops. Returns the steps that it did, and all that they left."""
    for seed in (torch.manual_seed, random.seed, np.random.seed):
        seed(0)
    recipe, done = RECIPES[name][0](), []
    if job:
        job.track(**recipe.state)
    for epoch in job.epochs(EPOCHS) if job else range(EPOCHS):
        recipe.begin_epoch(epoch)
        indices = range(epoch * BATCHES, (epoch + 1) * BATCHES)
        for index in job.batches(indices, save_every=1) if job else indices:
            if index == stop:
                return done, None
            recipe.step(index)
            done.append(index)
    return done, json.dumps(describe(recipe.untracked() if recipe.untracked else recipe.state))


def run_once(name, folder, stop):
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    job = join(checkpoint_dir=folder)
    if stop:
        errors = []
        printed = printed_by(lambda: errors.append(error_of(lambda: train(name, job, stop))))
        return str(errors[0]), printed
    done, resumed = train(name, job, None)
    return done, resumed == train(name, None, None)[1]


@pytest.mark.parametrize("name", RECIPES)
def test_a_recipe_resumes_exactly_or_is_refused_in_its_first_run(tmp_path, name):
    _, refusal, warning, ranks = RECIPES[name]
    for error, printed in on_ranks(ranks, run_once, name, tmp_path, STOP):
        assert re.search(refusal or "^None$", error), error
        assert warning is None or warning in printed
        assert warning or not re.search("resume (does not repeat|loses its state)", printed)
    if refusal is None and warning is None:
        expected = list(range(STOP, EPOCHS * BATCHES)), True
        assert on_ranks(ranks, run_once, name, tmp_path, None) == [expected] * ranks
