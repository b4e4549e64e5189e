"""Recipes for several ranks, which hold shards or state of their own."""

import copy

import torch
import torch.distributed as dist
from recipes import Recipe, data, mlp, recipe, update
from torch import nn, optim
from torch.distributed.device_mesh import init_device_mesh


def own_data(index, *shape):
    return data(index * 10 + dist.get_rank(), *shape)


def on_own_data(model, optimizer, **more):
    state = {"model": model, "optimizer": optimizer, **more}
    return Recipe(state, lambda index: update(optimizer, model(own_data(index))))


def sharded(model, **options):
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for part in (model[0], model):
        fully_shard(part, mesh=mesh, **options)
    return model


@recipe(ranks=2)
def zero_redundancy_optimizer_under_ddp():
    from torch.distributed.optim import ZeroRedundancyOptimizer

    model = nn.parallel.DistributedDataParallel(mlp(nn.BatchNorm1d(6)))
    optimizer = ZeroRedundancyOptimizer(model.parameters(), optim.AdamW, lr=0.1)
    scheduler = optim.lr_scheduler.StepLR(optimizer, 2)
    base = on_own_data(model, optimizer, scheduler=scheduler)
    watched = lambda: [model, optimizer.optim]  # noqa: E731
    return Recipe(base.state, lambda i: (base.step(i), scheduler.step()), untracked=watched)


class TakingTurns(optim.Optimizer):
    """Each rank has momentum for every n-th parameter only, updates that one and sends it."""

    def __init__(self, parameters):
        super().__init__(parameters, {})

    @torch.no_grad()
    def step(self):
        for index, p in enumerate(self.param_groups[0]["params"]):
            if (owner := index % dist.get_world_size()) == dist.get_rank():
                momentum = self.state[p].setdefault("momentum", torch.zeros_like(p))
                p.sub_(0.1 * momentum.lerp_(p.grad, 0.1).sign())
            dist.broadcast(p, owner)


@recipe(ranks=2, refusal=r"Put what differs between ranks in a PerRank")
def optimizer_whose_ranks_take_turns():
    return on_own_data(model := mlp(), TakingTurns(model.parameters()))


@recipe(ranks=2)
def sharded_model_with_mixed_precision_and_an_average_in_a_list():
    from torch.distributed.fsdp import MixedPrecisionPolicy

    model = sharded(mlp(), mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
    base = on_own_data(model, optim.NAdam(model.parameters()))
    average = [p.detach().clone() for p in model.parameters()]

    def step(index):
        base.step(index)
        average[:] = [
            a.lerp(p.detach(), 0.1) for a, p in zip(average, model.parameters(), strict=True)
        ]

    return Recipe({**base.state, "average": average}, step)


@recipe(ranks=2)
def tensor_parallel_block_with_activation_checkpointing():
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
    from torch.distributed.tensor import parallel

    plan = {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
    block = parallel.parallelize_module(mlp(), init_device_mesh("cpu", (2,)), plan)
    model = nn.Sequential(checkpoint_wrapper(block), nn.LayerNorm(6))
    optimizer = optim.AdamW(model.parameters(), 0.1, foreach=False)
    state = {"model": model, "optimizer": optimizer, "first": copy.deepcopy(model[1])}
    return Recipe(state, lambda index: update(optimizer, model(data(index))))


@recipe(ranks=2)
def inner_and_outer_optimizers_on_ranks_that_meet_every_fifth_step():
    model = mlp()
    anchor = [p.detach().clone().requires_grad_() for p in model.parameters()]
    inner, outer = optim.AdamW(model.parameters(), 0.1), optim.SGD(anchor, 0.7, 0.9, nesterov=True)
    base = on_own_data(model, inner, outer=outer, anchor=anchor)

    @torch.no_grad()
    def meet():
        for slow, fast in zip(anchor, model.parameters(), strict=True):
            slow.grad = (slow - fast) / 2
            dist.all_reduce(slow.grad)
        outer.step()
        outer.zero_grad()
        nn.utils.vector_to_parameters(nn.utils.parameters_to_vector(anchor), model.parameters())

    return Recipe(base.state, lambda index: (base.step(index), index % 5 == 4 and meet()))


@recipe(ranks=4)
def hybrid_sharding_from_the_meta_device_with_a_frozen_layer():
    from torch.distributed.fsdp import fully_shard

    with torch.device("meta"):
        model = nn.Sequential(nn.Linear(6, 1), nn.Linear(1, 7).requires_grad_(False))
    fully_shard(model, mesh=init_device_mesh("cpu", (2, 2), mesh_dim_names=("copies", "shards")))
    for parameter in model.to_empty(device="cpu").parameters():
        parameter.detach().to_local().normal_()
    return on_own_data(model, optim.AdamW(model[0].parameters(), 0.1, fused=True))
