"""Strategies in checkpoints, and in job.steps."""

import copy
import itertools

import pytest
import torch
import torch.nn.functional as F
from launching import ROOT
from ranks import error_of, join, on_ranks
from states import digest
from strategic import (
    SETTINGS,
    adam,
    assert_same,
    batch,
    is_equal_on_all_ranks,
    new_net,
    sgd,
    strategy_of,
    train,
    wrapped,
)
from torch.utils.data import TensorDataset

import convoy

LOCAL = ("localsgd", "adaptive_localsgd")
REFUSED = {
    *((a, b) for a in LOCAL for b in ("sharding", "fp16_allreduce", "dgc", "lamb")),
    *(("dgc", b) for b in ("amp", "sharding", "fp16_allreduce", "lars", "lamb")),
    LOCAL,
    ("lars", "lamb"),
}


def resume_each_pair(folder):
    refused = []
    for pair in itertools.combinations(SETTINGS, 2):
        if error := error_of(lambda pair=pair: wrapped(*pair)):
            assert isinstance(error, ValueError)
            assert all(name in str(error) for name in (*pair, "cannot be combined"))
            refused.append(frozenset(pair))
            continue
        checkpointer = convoy.Checkpointer(folder / "+".join(pair))
        runs = []
        for is_resumed in (False, True):
            model, optimizer = wrapped(*pair)
            # The optimizer is first, although it must have the last word on the weights.
            state = {"optimizer": optimizer, "model": model}
            if is_resumed:
                assert checkpointer.load(state) == 9
            else:
                train(model, optimizer, range(9))
                checkpointer.save(9, state)
            torch.manual_seed(join().rank)
            assert any(train(model, optimizer, range(9, 16))), pair
            optimizer.flush()
            runs.append((digest(model), optimizer.loss_scale))
        checkpointer.close()
        assert runs[0] == runs[1], pair
        assert is_equal_on_all_ranks(*model.parameters()), pair
    return set(refused)


@pytest.mark.slow
def test_every_pair_of_switches_is_refused_or_resumes_bit_for_bit(tmp_path):
    assert on_ranks(2, resume_each_pair, tmp_path) == [set(map(frozenset, REFUSED))] * 2


def load_and_save(folder, step, switches):
    """Gradients that are the same on any number of ranks, so that the weights can be too."""
    model, optimizer = wrapped(*switches)
    checkpointer, state = convoy.Checkpointer(folder), {"model": model, "optimizer": optimizer}
    assert checkpointer.load(state) == (step or None)
    torch.manual_seed(step)
    loss = sum((p * torch.randint(-4, 5, p.shape)).sum() for p in model.parameters())
    optimizer.minimize(loss)
    checkpointer.save(step + 1, state)
    checkpointer.close()
    return digest(model), sum(state["exp_avg"].numel() for state in optimizer.state.values())


def test_sharded_state_loads_at_another_size_and_without_sharding(tmp_path):
    sizes = [(2, ["sharding"]), (3, ["sharding"]), (1, []), (4, ["sharding"])]
    for step, (size, switches) in enumerate(sizes):
        results = on_ranks(size, load_and_save, tmp_path / "sharded", step, switches)
        ((expected, whole),) = on_ranks(1, load_and_save, tmp_path / "plain", step, [])
        assert {weights for weights, _ in results} == {expected}
        assert sum(held for _, held in results) == whole + size - 1  # All have the scalar's.


def load_what_does_not_fit(folder):
    errors = []
    for switch in ("localsgd", "dgc", "gradient_merge"):
        model, optimizer = wrapped(switch, inner=sgd)
        train(model, optimizer, range(1))
        common = [p.detach().clone() for p in model.parameters()]
        train(model, optimizer, range(2))
        checkpointer = convoy.Checkpointer(folder / switch)
        checkpointer.save(3, {"model": model, "optimizer": optimizer})
        optimizer.flush()
        model, optimizer = wrapped(inner=sgd)
        before, state = digest(model), {"model": model, "optimizer": optimizer}
        errors.append(str(error_of(lambda c=checkpointer, s=state: c.load(s))))
        assert digest(model) == before
        if switch == "localsgd":
            checkpointer.load({"model": model})
            assert all(map(torch.equal, model.parameters(), common))

    model, optimizer = wrapped("sharding")
    train(model, optimizer, range(1))
    states = [None, None]
    torch.distributed.all_gather_object(states, optimizer.state_dict())
    optimizer.load_state_dict(states[join().rank])
    return [*errors, str(error_of(lambda: optimizer.load_state_dict(states[1 - join().rank])))]


def test_a_load_that_would_lose_training_is_refused_and_the_model_alone_is_whole(tmp_path):
    *errors, foreign = on_ranks(2, load_what_does_not_fit, tmp_path)[0]
    for switch, error in zip(("localsgd", "dgc", "gradient_merge"), errors, strict=True):
        assert f"Turn {switch} on, or load the model alone" in error
    assert "only that of rank 1 of 2" in foreign


def whole_state_is_cut():
    model, optimizer = wrapped()
    train(model, optimizer, range(2))
    other, sharded = wrapped("sharding")
    other.load_state_dict(model.state_dict())
    state = copy.deepcopy(optimizer.state_dict())
    sharded.load_state_dict(state)
    for pair in ((other, sharded), (model, optimizer)):
        torch.manual_seed(1)
        train(*pair, range(2))
    assert_same(other, model)
    shapes = [own["exp_avg"].shape for _, own in sorted(state["state"].items())]
    assert shapes == [p.shape for p in model.parameters()]


def test_a_plain_state_dict_is_cut_without_harm_to_its_owner():
    on_ranks(2, whole_state_is_cut)


def in_steps(folder, last, switches):
    job = join(checkpoint_dir=folder)
    model = new_net()
    inner = sgd(model) if "lars" in switches else adam(model)
    optimizer = convoy.DistributedOptimizer(inner, strategy_of(*switches), model)
    job.track(model=model, optimizer=optimizer)
    data = TensorDataset(*map(torch.cat, zip(*(batch(step, 0) for step in range(12)), strict=True)))
    updates = []
    for step in job.steps(data, batch=24, shards=3, epochs=last):
        for x, y in step:
            with optimizer.autocast():
                loss = F.cross_entropy(model(x), y)
            step.backward(loss)
        updates.append(step.commit(optimizer, clip_norm=1))
    return digest(model), optimizer.loss_scale, updates


@pytest.mark.parametrize("rule", ["lars", "lamb"])
def test_amp_recompute_and_the_update_rules_keep_the_same_bits_in_steps(tmp_path, rule):
    switches = ("amp", "recompute", rule)
    ((*expected, updates),) = on_ranks(1, in_steps, None, 4, switches)
    assert set(updates) == {True, False}
    assert on_ranks(3, in_steps, tmp_path, 2, switches)[0][2] == updates[:8]
    assert on_ranks(2, in_steps, tmp_path, 4, switches) == [(*expected, updates[8:])] * 2


def steps_against_minimize():
    torch.set_num_threads(1)  # As the loop does.
    switches = ("amp", "lamb")
    configs = {"amp_configs": {"init_loss_scaling": 1024}}
    x, y = batch(0)
    model, optimizer = wrapped(
        *switches, net=new_net(dropout=0), inner=lambda m: adam(m, eps=1), **configs
    )
    train(model, optimizer, [0, 0])
    net, optimizer = wrapped(
        *switches, net=new_net(dropout=0), inner=lambda m: adam(m, eps=1), **configs
    )
    join().track(model=net, optimizer=optimizer)
    for step in join().steps(TensorDataset(x, y), batch=8, shards=1, epochs=2, shuffle=False):
        for x, y in step:
            with optimizer.autocast():
                loss = F.cross_entropy(net(x), y)
            step.backward(loss)
        assert step.commit(optimizer)
    assert_same(model, net)


def test_a_commit_makes_the_update_of_minimize():
    on_ranks(1, steps_against_minimize)


def refusals():
    errors = {}
    for switch in set(SETTINGS) - {"amp", "recompute", "lars", "lamb"}:
        model, optimizer = wrapped(switch)
        join().track(model=model, optimizer=optimizer)
        errors[switch] = error_of(lambda: list(join().steps(range(8), batch=4, shards=2)))
    return errors


def test_steps_refuses_the_others_with_the_reason_and_an_alternative():
    errors = on_ranks(1, refusals)[0]
    assert len(errors) == 7
    for switch, error in errors.items():
        assert isinstance(error, ValueError)
        assert str(error).startswith(f"job.steps cannot keep the same bits with {switch}: ")
        assert str(error).endswith("or train with job.epochs")
    assert "Multiply batch and shards by k_steps" in str(errors["gradient_merge"])


STORED = [("amp", "gradient_merge"), ("adaptive_localsgd",), ("dgc",), ("sharding",)]


def three_steps_of_a_tiny_model(switches):
    net = torch.nn.Linear(1, 4, bias=False)
    torch.nn.init.ones_(net.weight)
    optimizer = convoy.DistributedOptimizer(sgd(net), strategy_of(*switches))

    def three_steps():
        for _ in range(3):
            optimizer.minimize((net.weight.view(-1) * torch.arange(4)).sum() * (1 + join().rank))

    return {"model": net, "optimizer": optimizer}, three_steps


def resume_the_fixtures():
    for switches in STORED:
        unbroken, go_on = three_steps_of_a_tiny_model(switches)
        go_on()
        go_on()
        resumed, go_on = three_steps_of_a_tiny_model(switches)
        folder = ROOT / "tests/fixtures/strategies-format-1" / "+".join(switches)
        assert convoy.Checkpointer(folder).load(resumed) == 3
        go_on()
        for state in unbroken, resumed:
            state["optimizer"].flush()
        assert_same(resumed["model"], unbroken["model"], 1e-6)


def test_the_state_of_strategies_in_format_1_stays_readable():
    on_ranks(2, resume_the_fixtures)
