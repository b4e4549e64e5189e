"""The rules that job.epochs and DistributedOptimizer ask a script to keep."""

import torch
from ranks import join, on_ranks, printed_by
from torch import nn

import convoy


def accumulate_over_epochs(folder, stop_at):
    """An update follows every third batch, and an epoch has four."""
    job, model = join(checkpoint_dir=folder, save_interval=0), nn.Linear(1, 1, bias=False)
    nn.init.ones_(model.weight)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    job.track(model=model, optimizer=optimizer)
    done = []
    for epoch in job.epochs(3):
        for batch in job.batches(range(4 * epoch, 4 * epoch + 4)):
            if batch == stop_at:
                return None
            done.append(batch)
            model(torch.tensor([float(batch)])).square().backward()
            if batch % 3 == 2:
                optimizer.step()
                optimizer.zero_grad()
    return done[0], model.weight.item()


def test_a_save_waits_for_gradients_that_are_accumulated_past_the_end_of_an_epoch(tmp_path):
    ((_, unbroken),) = on_ranks(1, accumulate_over_epochs, None, None)
    on_ranks(1, accumulate_over_epochs, tmp_path, 8)
    assert on_ranks(1, accumulate_over_epochs, tmp_path, None) == [(6, unbroken)]


def leave_gradients(folder):
    job, model = join(checkpoint_dir=folder), nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters())

    def train(count, batches=iter):
        for _ in job.epochs(1):
            for batch in batches(range(count)):
                if batch % 2 == 0:
                    optimizer.zero_grad()
                model(torch.ones(1)).backward()
                if batch % 2 == 1:
                    optimizer.step()

    job.track(model=model, optimizer=optimizer)
    assert printed_by(lambda: (train(4), train(4, job.batches))) == ""
    assert "an epoch ends with accumulated gradients" in printed_by(lambda: train(3))
    assert "last epoch ends with accumulated" in printed_by(lambda: train(3, job.batches))
    tracked, optimizer = optimizer, torch.optim.Adam(model.parameters())
    assert "the Adam that trains a tracked module is not tracked" in printed_by(lambda: train(2))
    tracked.add_param_group({"params": [nn.Parameter(torch.ones(1))]})
    assert "trains a parameter that is not tracked" in printed_by(lambda: train(2))


def test_what_a_checkpoint_cannot_hold_is_named(tmp_path):
    on_ranks(1, leave_gradients, tmp_path)


def add_a_grad_scaler():
    join()

    def output(wrap=lambda net: net, reduces_first=False, **switches):
        model, scaler = wrap(nn.Linear(1, 1)), torch.amp.GradScaler("cpu")
        inner = torch.optim.SGD(model.parameters())
        optimizer = convoy.DistributedOptimizer(inner, convoy.Strategy(**switches))
        optimizer.backward(scaler.scale(model(torch.ones(1))))
        if reduces_first:
            optimizer.reduce_gradients()
        return printed_by(lambda: scaler.step(optimizer))

    assert output(convoy.DataParallel) == output(reduces_first=True) == ""
    assert "Call the optimizer's reduce_gradients() first" in output()
    assert "Use the strategy's amp instead" in output(convoy.DataParallel, localsgd=True)
    assert "Use only one" in output(amp=True)


def test_a_grad_scaler_that_could_skip_on_one_rank_alone_gets_a_warning():
    on_ranks(2, add_a_grad_scaler)


def pass_the_strategy_by():
    join()
    model = nn.Linear(1, 1)
    inner = torch.optim.SGD(model.parameters())
    optimizer = convoy.DistributedOptimizer(inner, convoy.Strategy(amp=True))

    def train(reduces_first):
        optimizer.backward(model(torch.ones(1)))
        if reduces_first:
            optimizer.reduce_gradients()
        nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()

    assert printed_by(lambda: train(True)) == ""
    assert "changed while they were still scaled" in printed_by(lambda: train(False))
    assert "was stepped directly" in printed_by(inner.step)


def test_what_passes_a_strategy_by_gets_a_warning():
    on_ranks(1, pass_the_strategy_by)
