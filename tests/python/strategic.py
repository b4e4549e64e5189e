"""A small model with all that a strategy can get wrong, and its data, for the strategies' tests."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from ranks import join
from torch import nn

import convoy

SETTINGS = {
    "amp": {
        "dtype": "float16",
        "init_loss_scaling": 2**19,
        "incr_every_n_steps": 2,
        "decr_ratio": 0.125,
    },
    "recompute": {"checkpoints": ["body.1", "body.4"]},
    "gradient_merge": {"k_steps": 2},
    "sharding": {},
    "localsgd": {"k_steps": 3},
    "adaptive_localsgd": {"init_k_steps": 3},
    "fp16_allreduce": {},
    "dgc": {"rampup_begin_step": 1, "rampup_step": 2, "sparsity": [0.5, 0.9]},
    "lars": {"lars_coeff": 0.1, "exclude_from_weight_decay": ["bias"]},
    "lamb": {"exclude_from_weight_decay": [".bias"]},
    "sync_batch_norm": None,
}
NEED_SGD = {"localsgd", "adaptive_localsgd", "dgc", "lars"}


class Net(nn.Module):
    def __init__(self, dropout=0.25, norm=nn.BatchNorm1d):
        super().__init__()
        layers = [nn.Linear(12, 64), norm(64), nn.ReLU(inplace=True), nn.Dropout(dropout)]
        self.body = nn.Sequential(*layers, nn.Linear(64, 33), nn.Tanh())
        self.head = nn.Linear(33, 3)
        self.gain = nn.Parameter(torch.tensor(1.0))

    def forward(self, x):
        return self.head(self.body(x)) * self.gain


def strategy_of(*switches, **more):
    configs = {f"{name}_configs": SETTINGS[name] for name in switches if SETTINGS[name]}
    return convoy.Strategy(**{**dict.fromkeys(switches, True), **configs, **more})


def new_net(**options):
    """The same on all ranks, which then go on with random numbers of their own."""
    torch.manual_seed(0)
    net = Net(**options)
    torch.manual_seed(100 + join().rank)
    return net


def plain_net():
    """Without anything that depends on how a batch is cut."""
    return new_net(dropout=0, norm=nn.LayerNorm)


def sgd(net, **options):
    return torch.optim.SGD(net.parameters(), **{"lr": 0.1, "momentum": 0.9, **options})


def adam(net, **options):
    return torch.optim.Adam(net.parameters(), lr=0.01, **options)


def wrapped(*switches, inner=None, net=None, **more):
    model = convoy.DataParallel(net or new_net())
    inner = inner or (sgd if NEED_SGD & set(switches) else adam)
    return model, convoy.DistributedOptimizer(inner(model), strategy_of(*switches, **more), model)


def batch(step, rank=None):
    generator = torch.Generator().manual_seed(10 * step + (join().rank if rank is None else rank))
    return torch.randn(8, 12, generator=generator), torch.randint(3, (8,), generator=generator)


def loss_of(model, step):
    x, y = batch(step)
    return F.cross_entropy(model(x), y)


def train(model, optimizer, steps, **options):
    updates = []
    for step in steps:
        with optimizer.autocast():
            loss = loss_of(model, step)
        updates.append(optimizer.minimize(loss, **options))
    return updates


def mean_over_ranks(tensor):
    dist.all_reduce(tensor)
    return tensor.div_(dist.get_world_size())


def is_equal_on_all_ranks(*tensors):
    return all(tensor.equal(mean_over_ranks(tensor.detach().clone())) for tensor in tensors)


def gradients_of(net, loss):
    return torch.autograd.grad(loss, list(net.parameters()))


def assert_same(model, other, tolerance=0.0):
    torch.testing.assert_close(model.state_dict(), other.state_dict(), rtol=0, atol=tolerance)
