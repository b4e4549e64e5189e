"""Parameter-server tables beside DistributedOptimizer, DataParallel and checkpoints."""

import torch
from ps_servers import join_servers, listed, serving
from ranks import join, on_ranks, printed_by
from torch import nn

import convoy

KEY = torch.tensor([3])


def train_beside_an_optimizer():
    join()
    rows = convoy.ps.Embedding("rows", 1, lr=1, init_range=0)
    model = convoy.DataParallel(nn.Linear(1, 1))

    def optimizer(**switches):
        inner = torch.optim.SGD(model.parameters(), 0)
        return convoy.DistributedOptimizer(inner, convoy.Strategy(**switches))

    def loss():
        return rows(KEY).sum() + model(torch.ones(1)).sum()

    plain = optimizer()
    assert printed_by(lambda: [plain.minimize(loss()) for _ in range(2)]) == ""
    assert rows(KEY).item() == -2

    # The optimizer has neither these losses nor the table's module, so backward pushes.
    loss().backward()
    assert "clipping leaves out" in printed_by(lambda: plain.clip_gradients(1))
    plain.step()
    assert "do not accumulate" in printed_by(
        lambda: [loss().backward(), loss().backward(), plain.step()]
    )
    assert rows(KEY).item() == -5
    with model.no_sync():
        assert "no_sync does not hold back" in printed_by(lambda: loss().backward())
    with torch.autocast("cpu", torch.float16):
        assert "float16 autocast" in printed_by(lambda: loss().backward())
    scaler = torch.amp.GradScaler("cpu")
    scaler.scale(loss()).backward()
    assert "do not undo that scale" in printed_by(lambda: scaler.step(plain))
    assert "lacks the rows of the table 'rows'" in printed_by(rows.state_dict)

    layer = nn.Linear(1, 1)
    layer.bias.requires_grad_(False)
    partial = convoy.ps.Dense("partial", layer)
    layer.bias.requires_grad_(True)
    assert "frozen when the table was made" in printed_by(lambda: partial(torch.ones(1)))
    moving = convoy.ps.Dense("moving", nn.Linear(1, 1), "adam")
    moving.module.bias.requires_grad_(False)
    assert "momentum still moves" in printed_by(lambda: moving(torch.ones(1)))


def test_what_passes_a_table_by_is_named():
    on_ranks(1, train_beside_an_optimizer)


class TableLast(nn.Module):
    """The table's rows get their gradient before any parameter does."""

    def __init__(self):
        super().__init__()
        layer = nn.Linear(1, 1, bias=False)
        nn.init.zeros_(layer.weight)
        self.head = convoy.ps.Dense("head", layer, lr=1)
        self.rows = convoy.ps.Embedding("rows", 1, lr=1, init_range=0)

    def forward(self, x):
        return self.head(x).sum() + self.rows(KEY).sum()


def wrap_a_dense_table(addresses):
    job = join_servers(addresses)
    model = convoy.DataParallel(TableLast())
    for _ in range(3):
        model(torch.tensor([2.0 * job.rank])).backward()
        assert model.head.module.weight.grad is None
    return convoy.ps.client().pull_dense("head").item()


def test_a_dense_table_inside_data_parallel_gets_the_mean_gradient_once(tmp_path):
    with serving(tmp_path, 1) as servers:
        assert on_ranks(2, wrap_a_dense_table, listed(servers)) == [-3, -3]


def train_untracked_modules(addresses, directory, epochs, seed):
    job = join_servers(addresses, checkpoint_dir=directory)
    torch.manual_seed(seed + job.rank)
    projection = nn.Linear(2, 2).requires_grad_(False)
    head = convoy.ps.Dense("head", nn.Sequential(projection, nn.BatchNorm1d(2)), lr=0.1)
    rows = convoy.ps.Embedding("rows", 2, lr=0.1, init_range=1)
    for epoch in job.epochs(epochs):
        head(rows(torch.arange(4) + job.rank)).sin().sum().backward()
        if epoch == 1:
            rows.requires_grad_(False)
    return head.eval()(rows(torch.arange(5))).tolist()


def test_a_resume_has_what_untracked_modules_hold_beside_their_tables(tmp_path):
    results = []
    for name, epochs, seed in ("unbroken", 4, 0), ("resumed", 2, 0), ("resumed", 4, 7):
        with serving(tmp_path, 1) as servers:
            arguments = listed(servers), tmp_path / name, epochs, seed
            results.append(on_ranks(2, train_untracked_modules, *arguments))
    assert results[0] == results[2] != results[1]


def train_until(directory, day):
    job = join(checkpoint_dir=directory)
    rows = convoy.ps.Embedding("rows", 1)
    for epoch in job.epochs(day):
        rows(torch.tensor([epoch])).backward()
    dropped = convoy.ps.client().shrink("rows", max_idle=2)
    return dropped, convoy.ps.client().info("rows").rows


def test_a_shrink_after_the_loop_counts_once_for_each_run_that_has_trained(tmp_path):
    results = [on_ranks(1, train_until, tmp_path, day)[0] for day in (1, 2, 2, 3, 3, 4)]
    assert results == [(0, 1), (0, 2), (0, 2), (1, 2), (1, 2), (1, 2)]


def freeze_an_untracked_dense_module(directory):
    job = join(checkpoint_dir=directory)
    head = convoy.ps.Dense("head", nn.Linear(1, 1))
    return printed_by(lambda: [head.requires_grad_(False) for _ in job.epochs(1)])


def test_an_untracked_dense_module_that_is_frozen_gets_a_warning(tmp_path):
    assert (
        "only if the module is given to"
        in on_ranks(1, freeze_an_untracked_dense_module, tmp_path)[0]
    )


def train_and_shrink_if(directory, day, shrinks):
    job, rows = join(checkpoint_dir=directory), convoy.ps.Embedding("rows", 1)
    for epoch in job.epochs(day):
        rows(torch.tensor([epoch])).backward()
    if shrinks:
        convoy.ps.client().shrink("rows", min_count=5)
    return convoy.ps.client().info("rows").rows


def test_a_shrink_that_a_later_run_has_left_out_is_not_repeated(tmp_path):
    runs = (1, True), (1, False), (2, False)
    assert [on_ranks(1, train_and_shrink_if, tmp_path, *run)[0] for run in runs] == [0, 1, 2]
