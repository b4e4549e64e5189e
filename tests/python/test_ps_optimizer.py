"""Tables that follow a DistributedOptimizer, against the same model in plain torch."""

import os

import pytest
import torch
from ps_servers import join_servers, listed, serving
from ranks import join, on_ranks, printed_by
from torch import nn

import convoy

ROWS, DIM, BAGS, STEPS, PAD = 30, 11, 8, 12, 5
TABLE_LR, DENSE_LR, LR = 0.3, 0.02, 0.1
SETTINGS = {
    "plain": {},
    "clipping": {"clip": 0.05},
    "loss scaling": {"amp": True},
    "overflow": {"amp": True, "overflow": 3},
    "gradient merge": {"merge": 3},
    "accumulation": {"passes": 2, "clip": 0.05},
    "scheduler": {"gamma": 0.7},
    "padding": {"padding_idx": PAD},
    "last offset": {"include_last_offset": True},
    "weight decay": {"decay": 0.1, "optimizer": "adagrad"},
    "row-wise": {"optimizer": "rowwise_adagrad"},
    "all": {
        **{"clip": 0.05, "amp": True, "overflow": 4, "merge": 2, "gamma": 0.7, "decay": 0.1},
        **{"padding_idx": PAD, "include_last_offset": True, "optimizer": "rowwise_adagrad"},
    },
}


class Model(nn.Module):
    def __init__(self, embed, bag, head):
        super().__init__()
        self.embed, self.bag, self.head = embed, bag, head
        self.mix = nn.Linear(DIM, DIM)

    def forward(self, keys, targets):
        offsets = torch.arange(len(keys) + self.bag.include_last_offset) * 3
        features = self.embed(keys[:, 0]) + self.bag(keys[:, 1:].flatten(), offsets)
        return (self.head(self.mix(features).tanh()) - targets).square().mean()


def batch_of(step):
    random = torch.Generator().manual_seed(step)
    return torch.randint(ROWS, (BAGS, 4), generator=random), torch.randn(BAGS, 1, generator=random)


class RowOptimizer(torch.optim.Optimizer):
    """Torch has neither weight decay for the rows of a batch alone, nor row-wise AdaGrad."""

    def __init__(self, parameters, kind, decay):
        super().__init__(parameters, {"lr": TABLE_LR})
        self.kind, self.decay = kind, decay

    @torch.no_grad()
    def step(self):
        for table in self.param_groups[0]["params"]:
            move = table.grad + self.decay * table * table.grad.ne(0).any(1, keepdim=True)
            if self.kind != "sgd":
                squares = move.square()
                squares = squares if self.kind == "adagrad" else squares.mean(1, keepdim=True)
                self.state[table]["sum"] = self.state[table].get("sum", 0) + squares
                move = move / (self.state[table]["sum"].sqrt() + 1e-10)
            table -= self.param_groups[0]["lr"] * move


def train_in_torch(model, *, optimizer, decay, gamma, clip, updates):
    tables = [model.embed.weight, model.bag.weight]
    optimizers = [
        RowOptimizer(tables, optimizer, decay),
        torch.optim.SGD(model.head.parameters(), DENSE_LR, weight_decay=decay),
        torch.optim.SGD(model.mix.parameters(), LR),
    ]
    schedulers = [torch.optim.lr_scheduler.ExponentialLR(o, gamma) for o in optimizers]
    for steps, share in updates:
        model.zero_grad()
        sum(model(*batch_of(step)) * share for step in steps).backward()
        if clip:
            assert nn.utils.clip_grad_norm_(model.parameters(), clip) > clip
        for each in *optimizers, *schedulers:
            each.step()


def gap_to_torch(
    job, name, *, optimizer="sgd", decay=0, gamma=1, clip=None, amp=False, overflow=None, merge=1,
    passes=1, padding_idx=None, include_last_offset=False,
):  # fmt: skip
    client, keys = convoy.ps.client(), torch.arange(ROWS)
    options = {"init_range": 1, "weight_decay": decay, "padding_idx": padding_idx}
    bags = {"include_last_offset": include_last_offset}
    torch.manual_seed(0)
    ours = Model(
        convoy.ps.Embedding(f"embed.{name}", DIM, optimizer, TABLE_LR, **options),
        convoy.ps.EmbeddingBag(f"bag.{name}", DIM, optimizer, TABLE_LR, **options, **bags),
        convoy.ps.Dense(f"head.{name}", nn.Linear(DIM, 1), lr=DENSE_LR, weight_decay=decay),
    )

    def tables():
        with torch.no_grad():
            return ours.embed(keys), ours.bag._lookup(keys)

    first, frozen = tables(), {"freeze": False, "padding_idx": padding_idx}
    torch.manual_seed(0)
    head = nn.Linear(DIM, 1)
    theirs = Model(
        nn.Embedding.from_pretrained(first[0].clone(), **frozen),
        nn.EmbeddingBag.from_pretrained(first[1].clone(), **frozen, **bags),
        head,
    )
    theirs.mix.load_state_dict(ours.mix.state_dict())

    strategy = convoy.Strategy(amp=amp, gradient_merge=merge > 1)
    if merge > 1:
        strategy.gradient_merge_configs = {"k_steps": merge}
    inner = torch.optim.SGD(ours.parameters(), LR)
    wrapped = convoy.DistributedOptimizer(inner, strategy, model=ours if passes > 1 else None)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(inner, gamma)
    updates = []
    for step in range(STEPS):
        rows, targets = (part[job.rank :: job.world_size] for part in batch_of(step))
        loss = ours(rows, targets)
        if step == overflow and job.rank == 1:  # Only this trainer's gradient of a row overflows.
            loss = loss + ours.embed(keys[:1]).sum() * 1e38
        if passes == 1:
            has_updated = wrapped.minimize(loss, clip_norm=clip)
        else:
            loss.backward()
            if has_updated := step % passes == passes - 1:
                wrapped.clip_gradients(clip)
                wrapped.step()
                wrapped.zero_grad()
        if has_updated:
            updates.append((range(step + 1 - merge * passes, step + 1), 1 / merge))
            scheduler.step()
    assert len(updates) == STEPS // (merge * passes) - (overflow is not None)
    assert client.info(f"embed.{name}").steps == len(updates)
    assert client.info(f"bag.{name}").rows == ROWS - (padding_idx is not None)
    train_in_torch(
        theirs, optimizer=optimizer, decay=decay, gamma=gamma, clip=clip, updates=updates
    )

    pairs = [*zip(tables(), (theirs.embed.weight, theirs.bag.weight), strict=True)]
    pairs += [(ours.head.state_dict()["module.weight"], head.weight)]
    pairs += [(ours.mix.weight, theirs.mix.weight)]
    assert (tables()[0] - first[0]).abs().max() > 1e-3
    return max((a - b).abs().max().item() for a, b in pairs)


def each_setting(addresses):
    job = join_servers(addresses)
    return {name: gap_to_torch(job, i, **SETTINGS[name]) for i, name in enumerate(SETTINGS)}


def test_each_setting_trains_as_plain_torch_does(tmp_path):
    with serving(tmp_path, 2) as servers:
        for gaps in on_ranks(2, each_setting, listed(servers)):
            print(gaps)
            assert {name: gap for name, gap in gaps.items() if not gap < 1e-5} == {}


class RowAndBias(nn.Module):
    def __init__(self, name="rows", **options):
        super().__init__()
        self.rows = convoy.ps.Embedding(name, 1, **{"lr": 1, "init_range": 0, **options})
        self.bias = nn.Parameter(torch.zeros(1))

    def forward(self, key=0):
        return (self.rows(torch.tensor([key])) + self.bias).sum()

    def values(self, key=0):
        return convoy.ps.client().pull(self.rows.name, [key]).item(), self.bias.item()


def clip_in_mode(addresses, mode):
    job = join_servers(addresses)
    convoy.ps.client().set_mode(mode)
    model = RowAndBias()
    optimizer = convoy.DistributedOptimizer(torch.optim.SGD(model.parameters(), 1))
    optimizer.minimize(model(job.rank) * (1 + 6 * job.rank), clip_norm=41**0.5 / 2)
    job.barrier()
    return model.values(job.rank)


@pytest.mark.parametrize(("mode", "share"), [("async", 1), ("geo", 0.5)])
def test_trainers_that_push_apart_clip_by_one_factor(tmp_path, mode, share):
    """The bias has a mean gradient of 4, and the rows a mean squared norm of 25."""
    with serving(tmp_path, 1) as servers:
        results = on_ranks(2, clip_in_mode, listed(servers), mode)
    assert results == [pytest.approx((row * share, -2)) for row in (-0.5, -3.5)]


def keep_own_rates():
    join()
    models = [RowAndBias("follows"), RowAndBias("fixed", follow_scheduler=False), RowAndBias("set")]
    convoy.ps.client().set_lr("set", 3)
    optimizer = convoy.DistributedOptimizer(torch.optim.SGD([m.bias for m in models], 0.5))
    optimizer.param_groups[0]["lr"] = 0.125
    optimizer.backward(sum(model() for model in models))
    optimizer.zero_grad()
    optimizer.minimize(sum(model() for model in models))
    return [model.values()[0] for model in models]


def test_a_rate_that_was_set_or_fixed_follows_no_scheduler():
    assert on_ranks(1, keep_own_rates) == [[-0.25, -1, -3]]


def never_step():
    join()
    model = RowAndBias()
    optimizer = convoy.DistributedOptimizer(torch.optim.SGD(model.parameters(), 1), model=model)
    warning = printed_by(lambda: [model().backward() for _ in range(1024)])
    optimizer.optimizer.step()
    return warning, model.values()


def test_a_table_that_waits_long_for_its_optimizer_says_so():
    warning, values = on_ranks(1, never_step)[0]
    assert "'rows' has not been updated for 1024 backward passes" in warning
    assert values == (-1024, -1024)


def train_in_odd_ways():
    """In each way, the row must move as the bias does."""
    join()
    results = {}

    def made(name, with_model=True):
        model = results[name] = RowAndBias(name)
        inner = torch.optim.SGD(model.parameters(), 1)
        return model, inner, convoy.DistributedOptimizer(inner, model=model if with_model else None)

    model, _, first = made("two")
    second = convoy.DistributedOptimizer(torch.optim.SGD(model.parameters(), 1), model=model)
    for optimizer in first, second, first:
        optimizer.zero_grad()
        model().backward()
        optimizer.step()

    model, _, optimizer = made("skipped")
    model().backward()
    model.zero_grad()
    model().backward()
    optimizer.step()

    model, inner, optimizer = made("inner", with_model=False)
    optimizer.backward(model())
    inner.step()
    optimizer.zero_grad()

    model, inner, optimizer = made("closure")
    inner.step(lambda: model().backward())

    model, inner, optimizer = made("cycle")
    scheduler = torch.optim.lr_scheduler.OneCycleLR(inner, 1, 9, cycle_momentum=False)
    for _ in range(5):
        optimizer.minimize(model())
        scheduler.step()
    return {name: model.values() for name, model in results.items()}


def test_tables_move_with_the_parameters_however_the_script_steps():
    for name, (row, bias) in on_ranks(1, train_in_odd_ways)[0].items():
        assert row == pytest.approx(bias), name
        assert row <= -1


def use_the_table_on_one_rank(addresses):
    job, model = join_servers(addresses), RowAndBias()
    optimizer = convoy.DistributedOptimizer(torch.optim.SGD(model.parameters(), 1))
    for _ in range(2):
        optimizer.minimize(model() if job.rank == 0 else model.bias.sum())
    return model.values()


def test_a_trainer_whose_batch_uses_no_table_takes_part_in_the_step(tmp_path):
    with serving(tmp_path, 1) as servers:
        assert on_ranks(2, use_the_table_on_one_rank, listed(servers)) == [(-1, -2)] * 2


def train_a_day(directory, origin, lr):
    os.environ["CONVOY_RESUME_FROM"] = origin
    job, model = join(checkpoint_dir=directory), RowAndBias(lr=lr)
    optimizer = convoy.DistributedOptimizer(torch.optim.SGD(model.parameters(), lr))
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer.optimizer, 1, 0, total_iters=2)
    job.track(model=model, optimizer=optimizer, scheduler=scheduler)
    for _ in "first loop", "second loop":
        for _ in job.epochs(1):
            optimizer.minimize(model())
            scheduler.step()
    return model.values()


def test_a_new_run_has_all_its_loops_and_its_own_schedule(tmp_path):
    assert on_ranks(1, train_a_day, tmp_path / "monday", "", 1) == [(-1.5, -1.5)]
    today = tmp_path / "tuesday", str(tmp_path / "monday"), 2
    for _ in "trains", "is done":
        assert on_ranks(1, train_a_day, *today) == [(-4.5, -4.5)]


def merge_until(directory, stop_at, lr):
    job, model = join(checkpoint_dir=directory), RowAndBias()
    strategy = convoy.Strategy(gradient_merge=True, gradient_merge_configs={"k_steps": 3})
    optimizer = convoy.DistributedOptimizer(torch.optim.SGD(model.parameters(), lr), strategy)
    job.track(model=model, optimizer=optimizer)
    for _ in job.epochs(1):
        for batch in job.batches(range(7), save_every=1):
            if batch == stop_at:
                return None
            optimizer.minimize(model() * batch)
            optimizer.param_groups[0]["lr"] = 0.5
    return model.values()


def test_a_resume_has_the_merged_gradients_and_the_rate_of_the_tables(tmp_path):
    on_ranks(1, merge_until, tmp_path, 5, 1)
    assert on_ranks(1, merge_until, tmp_path, None, 7) == [(-(1 + 4 + 6) / 2,) * 2]
