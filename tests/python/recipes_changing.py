"""Recipes whose models, wrappers or optimizers change form in the course of a run."""

import copy

import torch
from recipes import Recipe, data, mlp, recipe, usual
from torch import nn, optim
from torch.nn import functional


class MergingAdapter(nn.Linear):
    """Adds its low-rank update to the frozen weight for evaluation, and takes it out to train."""

    def __init__(self):
        super().__init__(6, 6)
        self.requires_grad_(False)
        self.down, self.up = nn.Parameter(torch.randn(2, 6)), nn.Parameter(torch.zeros(6, 2))
        self.merged = False

    def train(self, mode=True):
        if self.merged == mode:
            self.weight.data += (-1 if mode else 1) * (self.up @ self.down).detach()
            self.merged = not mode
        return super().train(mode)

    def forward(self, x):
        return super().forward(x) + (0 if self.merged else x @ self.down.t() @ self.up.t())


@recipe
def adapter_that_is_merged_at_each_save():
    model = nn.Sequential(MergingAdapter())
    base = usual(model, optim.Adam([model[0].down, model[0].up], 0.1))
    return Recipe(base.state, lambda index: (model.train(), base.step(index), model.eval()))


class OnlyTrained(nn.Sequential):
    def state_dict(self, *arguments, **options):
        frozen = {name for name, p in self.named_parameters() if not p.requires_grad}
        state = super().state_dict(*arguments, **options)
        return {key: value for key, value in state.items() if key not in frozen}


@recipe
def state_dict_without_the_frozen_base():
    model = OnlyTrained(nn.Linear(6, 6).requires_grad_(False), nn.Linear(6, 6))
    return usual(model, optim.AdamW(model[1].parameters()))


@recipe
def switch_to_bfloat16_with_frozen_batch_norm():
    model = mlp(nn.BatchNorm1d(6))

    def begin_epoch(epoch):
        if epoch == 1:
            model.bfloat16()
            model[1].eval()

    return usual(model, optim.SGD(model.parameters(), 0.1, momentum=0.9), begin_epoch)


@recipe(refusal=r"cannot save 'late\.average': this Sequential was put there after the loop began")
def average_that_is_made_after_the_warm_up():
    late = {"average": None}

    def begin_epoch(epoch):
        if epoch == 1:
            late["average"] = copy.deepcopy(model)

    return usual(model := mlp(), optim.Adam(model.parameters()), begin_epoch, late=late)


class Rotating(optim.Optimizer):
    """Keeps a list of factors for each parameter, with gaps, and their eigenvectors by columns."""

    def __init__(self, parameters):
        super().__init__(parameters, {})

    @torch.no_grad()
    def step(self):
        for p in self.param_groups[0]["params"]:
            state, gradient = self.state[p], p.grad.double()
            state["step"] = state.get("step", 0) + 1
            if p.dim() == 2:
                factors = state.setdefault("factors", [torch.eye(6).double(), []])
                factors[0].lerp_(gradient @ gradient.t(), 0.1)
                if state["step"] % 5 == 1:
                    state["bases"] = [torch.linalg.eigh(factors[0])[1], None]
                gradient = state["bases"][0] @ (state["bases"][0].t() @ gradient).tanh()
            p.sub_(0.1 * gradient.float())


@recipe
def second_order_optimizer_with_lists_of_factors():
    return usual(model := mlp(), Rotating(model.parameters()))


@recipe
def updates_inside_the_backward_pass_and_an_annealed_temperature():
    model = mlp()
    model.temperature = 2.0
    optimizers = {p: optim.Adam([p], foreach=False) for p in model.parameters()}

    def update_one(parameter):
        optimizers[parameter].step()
        optimizers[parameter].zero_grad()

    for parameter in model.parameters():
        parameter.register_post_accumulate_grad_hook(update_one)

    def step(index):
        functional.gumbel_softmax(model(data(index)), model.temperature)[:, 0].sum().backward()
        model.temperature *= 0.9

    return Recipe({"model": model, "optimizers": list(optimizers.values())}, step)
