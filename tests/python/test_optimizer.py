"""DistributedOptimizer with the default strategy."""

import warnings

import pytest
import torch
from ranks import error_of, join, on_ranks
from torch import nn

import convoy


def schedule_and_restore():
    warnings.simplefilter("error")
    rank = join().rank
    weight = nn.Parameter(torch.tensor([float(rank)]))
    optimizer = convoy.DistributedOptimizer(torch.optim.SGD([weight], lr=1, momentum=0.5))
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    optimizer.load_state_dict(optimizer.state_dict())
    for _ in range(2):
        with optimizer.autocast():
            loss = weight.sum() * 2 * rank
        optimizer.minimize(loss)
        scheduler.step()
    momentum = optimizer.state_dict()["state"][0]["momentum_buffer"].item()
    return isinstance(optimizer, torch.optim.Optimizer), weight.item(), weight.grad, momentum


def test_it_is_an_optimizer_to_schedulers_and_checkpoints():
    assert on_ranks(2, schedule_and_restore) == [(True, -1.75, None, 1.5)] * 2


def clip_and_add():
    rank = join().rank
    model = convoy.DataParallel(nn.Linear(1, 1, bias=False))
    nn.init.zeros_(model.weight)
    optimizer = convoy.DistributedOptimizer(torch.optim.SGD(model.parameters(), lr=1))
    loose = nn.Parameter(torch.tensor(float(rank)))
    optimizer.add_param_group({"params": [loose]})
    optimizer.minimize((model(torch.tensor([6.0])) + 8 * loose) * rank, clip_norm=1)
    return [model.weight.item(), loose.item()]


def test_parameters_outside_the_model_are_kept_equal_and_clipped_with_it():
    assert on_ranks(2, clip_and_add) == [pytest.approx([-0.6, -0.8])] * 2


def line_search():
    rank = join().rank
    weight = nn.Parameter(torch.zeros(1))
    optimizer = convoy.DistributedOptimizer(
        torch.optim.LBFGS([weight], line_search_fn="strong_wolfe")
    )

    def closure():
        optimizer.zero_grad()
        loss = (weight - 4 * rank).square().sum()
        loss.backward()
        return loss

    optimizer.step(closure)
    return weight.item()


def test_a_closure_sees_the_same_loss_on_all_ranks():
    assert on_ranks(2, line_search) == [pytest.approx(2)] * 2


def misuse():
    inner = torch.optim.SGD([nn.Parameter(torch.zeros(1))])
    return [
        error_of(lambda: convoy.DistributedOptimizer(inner).minimize(None)),
        error_of(lambda: convoy.DistributedOptimizer(inner, {})),
        error_of(lambda: convoy.DistributedOptimizer(nn.ReLU())),
        error_of(lambda: convoy.Strategy(warp=True)),
    ]


def test_misuse_is_a_value_error_that_names_the_argument():
    for error, word in zip(
        on_ranks(1, misuse)[0], ["loss", "strategy", "optimizer", "warp"], strict=True
    ):
        assert isinstance(error, ValueError)
        assert word in str(error)


def skip_a_step():
    rank = join().rank
    weight = nn.Parameter(torch.zeros(()))
    optimizer = convoy.DistributedOptimizer(torch.optim.SGD([weight], lr=1))
    for factor in (float("inf"), 2.0 * rank):
        weight.grad = None
        (weight * factor).backward()
        if optimizer.clip_gradients(100).isfinite():
            optimizer.step()
    return weight.item()


def test_the_step_after_a_skipped_one_is_reduced():
    assert on_ranks(2, skip_a_step) == [-1, -1]


def step_after_no_sync():
    model = convoy.DataParallel(nn.Linear(1, 1, bias=False))
    nn.init.zeros_(model.weight)
    optimizer = convoy.DistributedOptimizer(torch.optim.SGD(model.parameters(), lr=1))
    with model.no_sync():
        model(torch.tensor([2.0 * join().rank])).backward()
    optimizer.step()
    return model.weight.item()


def test_gradients_left_under_no_sync_are_reduced_by_the_step():
    assert on_ranks(2, step_after_no_sync) == [-1, -1]
