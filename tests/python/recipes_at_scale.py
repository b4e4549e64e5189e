"""What recipes for large models do to save memory or communication, on tiny models."""

import copy
import json

import torch
import torch.distributed as dist
from recipes import Recipe, data, mlp, recipe, update, usual
from recipes_distributed import on_own_data, own_data, sharded
from torch import nn, optim
from torch.distributed.device_mesh import init_device_mesh
from torch.nn import functional

import convoy


class ScaledLinear(nn.Linear):
    """Rounds its input to 8 bits, by a scale from the largest values of the last steps."""

    def __init__(self):
        super().__init__(6, 6)
        self.history = torch.ones(3)

    def forward(self, x):
        scale = 448 / self.history.max()
        self.history = torch.cat([self.history[1:], x.detach().abs().max().view(1)])
        return super().forward((x * scale).clamp(-448, 448).to(torch.float8_e4m3fn).float() / scale)

    def get_extra_state(self):
        return torch.frombuffer(bytearray(repr(self.history.tolist()).encode()), dtype=torch.uint8)

    def set_extra_state(self, state):
        self.history = torch.tensor(json.loads(bytes(state.tolist())))


@recipe
def delayed_scaling_whose_extra_state_is_packed_into_bytes():
    return usual(model := nn.Sequential(ScaledLinear(), mlp()), optim.AdamW(model.parameters()))


@recipe
def frozen_base_in_eight_bits_with_a_trained_scale():
    model = nn.ParameterDict({"scale": torch.ones(6, dtype=torch.bfloat16)})
    model["codes"] = nn.Parameter(torch.randint(-9, 9, (6, 6), dtype=torch.int8).t(), False)
    optimizer = optim.AdamW([model["scale"]], 0.1, fused=True)
    weight = lambda: model["codes"] * model["scale"]  # noqa: E731
    state = {"model": model, "optimizer": optimizer}
    return Recipe(
        state, lambda i: update(optimizer, functional.linear(data(i).bfloat16(), weight()))
    )


@recipe(refusal=r"cannot save 'optimizer\.state\.0\.projector': a checkpoint holds no Projector")
def low_rank_gradients_with_a_projector_object_in_the_state():
    class Projector:
        pass

    base = usual(model := mlp(), optimizer := optim.Adam(model.parameters()))

    def step(index):
        base.step(index)
        optimizer.state[model[0].weight].setdefault("projector", Projector())

    return Recipe(base.state, step)


@recipe
def two_optimizers_over_an_attention_block_with_a_momentum_warm_up():
    model = nn.TransformerEncoderLayer(6, 2, 8)
    matrices = optim.Muon([p for p in model.parameters() if p.dim() == 2])
    others = optim.AdamW([p for p in model.parameters() if p.dim() < 2], betas=(0.8, 0.95))

    def step(index):
        with torch.autocast("cpu", torch.bfloat16):
            output = torch.utils.checkpoint.checkpoint(model, data(index), use_reentrant=False)
        matrices.param_groups[0]["momentum"] = 0.85 + index / 200
        update(matrices, output[:, 0])
        others.step()
        others.zero_grad()

    return Recipe({"model": model, "optimizers": {"muon": matrices, "adam": others}}, step)


@recipe
def compiled_model_with_a_float64_average_on_the_side():
    model = torch.compile(mlp(nn.Dropout(), nn.GroupNorm(2, 6)), backend="eager")
    average = {name: value.double() for name, value in model.state_dict().items()}
    base = usual(model, optim.Adam(model.parameters(), amsgrad=True), average=average)

    def step(index):
        base.step(index)
        for name, value in model.state_dict().items():
            average[name].lerp_(value.double(), 0.01)

    return Recipe(base.state, step)


@recipe(ranks=2)
def compressed_gradients_whose_errors_each_rank_keeps():
    model, errors = mlp(), {}
    optimizer = optim.SGD(model.parameters(), 0.1)

    def step(index):
        model(own_data(index)).square().mean().backward()
        for number, p in enumerate(model.parameters()):
            wanted = p.grad + errors.get(number, 0)
            p.grad = wanted.sign() * wanted.abs().mean()
            errors[number] = wanted - p.grad
            dist.all_reduce(p.grad)
        optimizer.step()
        optimizer.zero_grad()

    return Recipe({"model": model, "optimizer": optimizer, "errors": errors}, step)


@recipe(ranks=2)
def pipeline_stages_of_different_sizes():
    model = nn.Linear(6, 3) if dist.get_rank() == 0 else nn.Sequential(nn.Linear(3, 2))
    optimizer, between = optim.Adam(model.parameters(), 0.1), torch.zeros(4, 3)

    def step(index):
        if dist.get_rank() == 0:
            dist.send((output := model(data(index))).detach(), 1)
            dist.recv(between, 1)
            output.backward(between)
        else:
            dist.recv(between, 0)
            model(given := between.clone().requires_grad_()).square().sum().backward()
            dist.send(given.grad, 0)
        optimizer.step()
        optimizer.zero_grad()

    return Recipe({"stage": convoy.PerRank({"model": model, "optimizer": optimizer})}, step)


@recipe(ranks=2)
def classifier_split_by_class_behind_a_shared_trunk():
    trunk = convoy.DataParallel(mlp(nn.BatchNorm1d(6)))
    centres = nn.ParameterList([own_data(99, 5, 6)])
    optimizer = optim.SGD([*trunk.parameters(), *centres], 0.1, momentum=0.9)
    state = {"trunk": trunk, "centres": centres, "optimizer": optimizer}
    return Recipe(state, lambda index: update(optimizer, trunk(own_data(index)) @ centres[0].t()))


@recipe(ranks=3)
def sharded_policy_beside_a_sharded_frozen_reference():
    reference = sharded(copy.deepcopy(policy := mlp(nn.LayerNorm(6))).requires_grad_(False).eval())
    optimizer = optim.AdamW(sharded(policy, reshard_after_forward=False).parameters(), 0.1)

    def step(index):
        with torch.no_grad():
            expected = reference(own_data(index))
        (policy(own_data(index)) - expected - 1).square().mean().backward()
        nn.utils.clip_grad_norm_(policy.parameters(), 0.5)
        optimizer.step()
        optimizer.zero_grad()

    return Recipe({"policy": policy, "reference": reference, "optimizer": optimizer}, step)


@recipe(ranks=4)
def tensor_parallel_inside_sharding_on_a_mesh_of_two_by_two():
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import parallel

    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"))
    plan = {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
    model = nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 6))
    fully_shard(parallel.parallelize_module(model, mesh["tensor"], plan), mesh=mesh["data"])
    return on_own_data(model, optim.AdamW(model.parameters(), 0.1))
