"""Recipes that train something other than a plain module, or train it in a way of their own."""

import argparse
import collections
import copy
import dataclasses

import torch
from recipes import Recipe, data, mlp, recipe, update, usual
from torch import nn, optim
from torch.nn.utils import parametrizations, parametrize


@recipe
def dict_of_parameters_that_are_split_and_dropped():
    splats = {"means": nn.Parameter(data(0)), "sizes": nn.Parameter(torch.ones(4))}
    optimizers = {name: optim.Adam([p], 0.1) for name, p in splats.items()}

    def step(index):
        (splats["means"] * splats["sizes"][:, None] - data(index, 6)).square().sum().backward()
        chosen = torch.randint(len(splats["sizes"]), (index + 2,))
        for name, optimizer in optimizers.items():
            optimizer.step()
            optimizer.zero_grad()
            if index % 3 == 0:
                old = optimizer.state.pop(splats[name])
                splats[name] = new = nn.Parameter(splats[name].detach()[chosen])
                optimizer.param_groups[0]["params"] = [new]
                optimizer.state[new] = {k: v[chosen] if v.dim() else v for k, v in old.items()}

    return Recipe({"optimizers": optimizers, "splats": splats}, step)


@recipe
def soft_prompt_that_joins_the_optimizer_later():
    model, prompt = mlp(), torch.zeros(6)
    optimizer = optim.AdamW(model.named_parameters(), 0.1)

    def step(index):
        if index == 4:
            optimizer.add_param_group({"params": [("prompt", prompt.requires_grad_())], "lr": 1})
        update(optimizer, model(data(index) + prompt))

    return Recipe({"optimizer": optimizer, "model": model, "prompt": prompt}, step)


@recipe
def population_whose_worst_member_copies_the_best():
    members = [usual(model := mlp(), optim.Adam(model.parameters(), 0.1)) for _ in range(3)]

    def step(index):
        for member in members:
            member.step(index)
        if index % 3 == 1:
            worst, best = (members[i].state for i in torch.randperm(3)[:2])
            for name in best:
                worst[name].load_state_dict(copy.deepcopy(best[name].state_dict()))
            worst["optimizer"].param_groups[0]["lr"] *= 0.8

    return Recipe({"members": [member.state for member in members]}, step)


@recipe
def functional_training_over_dicts_of_tensors():
    model = mlp()
    run = {"weights": {n: p.detach() for n, p in model.named_parameters()}, "momentum": None}

    def step(index):
        loss = lambda w: torch.func.functional_call(model, w, data(index)).square().mean()  # noqa: E731
        gradients, old = torch.func.grad(loss)(run["weights"]), run["momentum"] or {}
        run["momentum"] = {n: g + 0.9 * old.get(n, 0) for n, g in gradients.items()}
        run["weights"] = {n: w - 0.1 * run["momentum"][n] for n, w in run["weights"].items()}

    return Recipe({"run": run}, step)


@recipe
def orthogonal_layer_and_complex_filter_under_lbfgs():
    model = nn.Sequential(parametrizations.orthogonal(nn.Linear(6, 6)))
    model.filter = nn.Parameter(torch.randn(4, dtype=torch.complex64))
    optimizer = optim.LBFGS(
        model.parameters(), 0.1, 2, history_size=3, line_search_fn="strong_wolfe"
    )

    def step(index):
        def closure():
            optimizer.zero_grad()
            with parametrize.cached():
                loss = (torch.fft.rfft(model(data(index))) * model.filter - 1).abs().mean()
            loss.backward()
            return loss

        optimizer.step(closure)

    return Recipe({"model": model, "optimizer": optimizer}, step)


@recipe
def rollback_to_a_copy_of_the_state_after_a_spike():
    base, kept = usual(model := mlp(), optim.Adam(model.parameters(), 0.1)), {}

    def step(index):
        base.step(index)
        if index == 5:
            kept.update({k: copy.deepcopy(v.state_dict()) for k, v in base.state.items()})
        for name, state in kept.items() if index == 9 else ():
            base.state[name].load_state_dict(copy.deepcopy(state))

    return Recipe({**base.state, "kept": kept}, step)


@recipe
def average_of_the_last_few_weights():
    base, last = usual(model := mlp(), optim.RAdam(model.parameters())), collections.deque(maxlen=3)

    def step(index):
        base.step(index)
        last.append(nn.utils.parameters_to_vector(model.parameters()).detach())
        if index % 3 == 0:
            nn.utils.vector_to_parameters(sum(last) / len(last), model.parameters())

    return Recipe({**base.state, "last": last}, step)


@dataclasses.dataclass
class TrainState:
    model: nn.Module
    optimizer: optim.Optimizer
    arguments: argparse.Namespace
    tokens: int = 0


@recipe
def one_dataclass_for_everything_and_a_batch_size_that_ramps_up():
    model = mlp(nn.Dropout(0.0))
    state = TrainState(model, optim.Adadelta(model.parameters()), argparse.Namespace(batch=1))

    def step(index):
        update(state.optimizer, state.model(data(index, state.arguments.batch, 6)))
        state.tokens += state.arguments.batch
        state.arguments.batch += state.tokens % 2
        model[1].p += 0.02

    return Recipe({"state": state}, step)


@recipe(warning="'model.depth' has changed in training, and no state_dict holds it")
def shared_block_whose_depth_grows_with_a_cache_of_positions():
    block = mlp(nn.InstanceNorm1d(4, track_running_stats=True))
    model = nn.ModuleList([block] * 4)
    model.depth = 1
    model.register_buffer("positions", torch.zeros(0), persistent=False)
    optimizer = optim.Adam(model.parameters())

    def step(index):
        if len(model.positions) < model.depth:
            model.positions = torch.arange(2.0 * model.depth)
        x = data(index)
        for layer, position in zip(model[: model.depth], model.positions, strict=False):
            x = layer(x + position)
        update(optimizer, x)
        model.depth += index % 4 == 0

    return Recipe({"model": model, "optimizer": optimizer}, step)


@recipe
def filtered_gradients_that_a_hook_keeps_by_name():
    model, slow = mlp(), {}
    for name, parameter in model.named_parameters():

        def amplify(gradient, name=name):
            slow[name] = gradient.lerp(slow.get(name, gradient), 0.9)
            return gradient + 2 * slow[name]

        parameter.register_hook(amplify)
    return usual(model, optim.Rprop(model.parameters()), slow=slow)
