"""What scripts do around a strategy that could lose training without a word."""

import copy

import pytest
import torch
from ranks import error_of, join, on_ranks
from strategic import (
    assert_same,
    is_equal_on_all_ranks,
    new_net,
    plain_net,
    sgd,
    strategy_of,
    train,
    wrapped,
)
from torch import nn

import convoy

CASES = []


def on_two_ranks(case):
    CASES.append(case)
    return case


@on_two_ranks
def merged_gradients_follow_a_change_of_the_loss_scale(_):
    def merging(scale):
        configs = {"init_loss_scaling": scale, "use_dynamic_loss_scaling": False}
        return wrapped("amp", "gradient_merge", inner=sgd, net=plain_net(), amp_configs=configs)

    first, second = merging(1024), merging(1)
    train(*first, [0])
    second[1].load_state_dict(first[1].state_dict())
    assert train(*first, [1]) == train(*second, [1]) == [True]
    assert_same(first[0], second[0], 1e-6)


@on_two_ranks
def after_a_flush_another_optimizer_gets_reduced_gradients(_):
    model, optimizer = wrapped("gradient_merge")
    train(model, optimizer, range(3))
    optimizer.flush()
    plain = sgd(model)
    model(torch.randn(4, 12)).sum().backward()
    plain.step()
    assert is_equal_on_all_ranks(*model.parameters())


class Drifting(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)
        self.register_buffer("mean", torch.zeros(4))

    def forward(self, x):
        self.mean = 0.5 * self.mean + x.detach().mean(0)
        return (super().forward(x) * self.mean).tanh()


@on_two_ranks
def recompute_replays_what_a_forward_assigns_or_overwrites(_):
    nets = []
    for strategy in {}, {"recompute": True, "recompute_checkpoints": ["*"]}:
        torch.manual_seed(0)
        normed = nn.utils.spectral_norm(nn.Linear(4, 4))
        nets.append(nn.Sequential(Drifting(), normed, nn.ReLU(True), nn.Linear(4, 1)))
        net = nets[-1]
        optimizer = convoy.DistributedOptimizer(sgd(net), convoy.Strategy(**strategy), net)
        for _ in range(3):
            optimizer.minimize((net(torch.randn(5, 4)) - net(torch.randn(5, 4))).square().mean())
    assert_same(*nets)


@on_two_ranks
def weights_that_are_loaded_between_two_averages_are_the_ones_saved(folder):
    model, optimizer = wrapped("localsgd")
    best = copy.deepcopy(model.module)
    train(model, optimizer, range(3))
    model.load_state_dict(best.state_dict())
    checkpointer, loaded = convoy.Checkpointer(folder), new_net()
    checkpointer.save(0, {"model": model})
    checkpointer.load({"model": loaded})
    assert_same(loaded, best)
    optimizer.flush()


@on_two_ranks
def a_new_group_leaves_each_ranks_local_steps(_):
    net = new_net()
    inner = torch.optim.SGD(net.head.parameters(), 0.1)
    optimizer = convoy.DistributedOptimizer(inner, strategy_of("localsgd"))
    train(net, optimizer, range(3))
    before = net.head.weight.clone()
    optimizer.add_param_group({"params": net.body.parameters()})
    assert net.head.weight.equal(before)
    optimizer.flush()


@on_two_ranks
def a_part_of_the_state_is_not_taken_for_the_whole(folder):
    model, optimizer = wrapped("dgc")
    train(model, optimizer, range(3))
    error = error_of(lambda: convoy.Checkpointer(folder).save(0, {"sgd": optimizer.optimizer}))
    assert "Give the DistributedOptimizer instead" in str(error)
    states = [None, None]
    torch.distributed.all_gather_object(states, optimizer.state_dict())
    error = error_of(lambda: optimizer.load_state_dict(states[1 - join().rank]))
    assert f"only that of rank {1 - join().rank} of 2" in str(error)


@on_two_ranks
def a_plain_state_keeps_its_momentum_under_dgc_and_meets_the_rules(_):
    model, optimizer = wrapped(inner=lambda m: sgd(m, weight_decay=0.01), net=plain_net())
    train(model, optimizer, range(3))
    other, compressed = wrapped("dgc", net=plain_net(), dgc_configs={"rampup_begin_step": 9})
    other.load_state_dict(model.state_dict())
    compressed.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    for pair in (model, optimizer), (other, compressed):
        train(*pair, [3])
    assert_same(model, other, 1e-6)
    error = error_of(lambda: wrapped("lars")[1].load_state_dict(optimizer.state_dict()))
    assert "weight_decay" in str(error)


@on_two_ranks
def sync_batch_norm_bears_ranks_that_use_different_parameters(_):
    class Branching(nn.Module):
        def __init__(self):
            super().__init__()
            self.trunk = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
            self.heads = nn.ModuleList(nn.Linear(4, 1) for _ in range(2))

        def forward(self, x):
            return self.heads[join().rank](self.trunk(x))

    sizes = {"comm_buffer_size": 1e-6, "last_comm_buffer_size": 1e-6}
    model = convoy.DataParallel(Branching(), find_unused_parameters=True, **sizes)
    optimizer = convoy.DistributedOptimizer(sgd(model), strategy_of("sync_batch_norm"), model)
    optimizer.minimize(model(torch.randn(4, 4)).square().mean())
    assert is_equal_on_all_ranks(*model.parameters())


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.__name__)
def test(case, tmp_path):
    on_ranks(2, case, tmp_path)
