"""Recipes whose helpers keep counts, averages and histories beside the weights."""

import heapq
import math

import numpy as np
import torch
from recipes import Recipe, data, mlp, recipe, update, usual
from torch import nn, optim


@recipe
def recurrent_model_that_carries_its_hidden_state():
    model = nn.utils.parametrizations.weight_norm(nn.LSTM(6, 4, 2, dropout=0.2), "weight_hh_l0")
    optimizer, carry = optim.ASGD(model.parameters(), 0.1, t0=3), {"hidden": None}

    def step(index):
        output, hidden = model(data(index, 3, 2, 6), carry["hidden"])
        carry["hidden"] = tuple(part.detach() for part in hidden)
        update(optimizer, output - 1)

    return Recipe({"model": model, "optimizer": optimizer, "carry": carry}, step)


@recipe
def mixture_of_experts_with_a_balancing_bias():
    model = nn.ModuleDict({"experts": nn.ModuleList(nn.Linear(6, 6) for _ in range(12))})
    model.register_buffer("bias", torch.zeros(12))
    model.register_buffer("tokens", torch.zeros(12), persistent=False)
    optimizer = optim.AdamW(model.parameters(), 0.1)

    def balance(*_):
        model.bias += (model.tokens.mean() - model.tokens).sign()
        model.tokens.zero_()

    optimizer.register_step_pre_hook(balance)

    def step(index):
        chosen = int((data(index, 12) + model.bias).argmax())
        model.tokens[chosen] += 4
        update(optimizer, model["experts"][chosen](data(index)))

    return Recipe({"model": model, "optimizer": optimizer}, step)


class NoisyPlateau:
    """Its state dict is its own attributes, with a scheduler of torch among them."""

    def __init__(self, optimizer):
        self.optimizer, self.rates_before_noise = optimizer, None
        self.inner = optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=1, cooldown=1)

    def step(self, loss):
        groups = self.optimizer.param_groups
        for group, rate in zip(groups, self.rates_before_noise or (), strict=False):
            group["lr"] = rate
        self.inner.step(loss)
        self.rates_before_noise = [group["lr"] for group in groups]
        groups[0]["lr"] *= 1 + 0.1 * torch.randn(1).item()

    def state_dict(self):
        return {key: value for key, value in vars(self).items() if key != "optimizer"}

    def load_state_dict(self, state):
        vars(self).update(state)


@recipe
def plateau_schedule_with_noise():
    base = usual(model := mlp(), optimizer := optim.RMSprop(model.parameters(), momentum=0.5))
    schedule = NoisyPlateau(optimizer)
    state = {**base.state, "schedule": schedule}
    return Recipe(state, lambda index: (base.step(index), schedule.step(math.sin(index))))


class Collector(nn.Module):
    """A metric whose state is a list of tensors, under a key of its own in the state dict."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def _save_to_state_dict(self, destination, prefix, keep_vars):
        destination[prefix + "seen"] = list(self.seen)

    def _load_from_state_dict(self, state, prefix, *_):
        self.seen = state.pop(prefix + "seen")


@recipe
def metric_that_collects_predictions_inside_the_model():
    model = nn.ModuleDict({"net": mlp(), "metric": Collector()})
    optimizer = optim.Adam(model.parameters())

    def step(index):
        output = model["net"](data(index))
        model["metric"].seen.append(output.detach()[: 1 + index % 3, 0])
        update(optimizer, output)

    return Recipe({"model": model, "optimizer": optimizer}, step)


class Interpolating(optim.Optimizer):
    """Needs no schedule. It counts in its groups, and moves the weights for an evaluation."""

    def __init__(self, parameters):
        super().__init__(parameters, {"count": 0, "distance": torch.zeros(()), "trains": True})

    @torch.no_grad()
    def switch(self, trains):
        group = self.param_groups[0]
        for p in group["params"] if group["trains"] != trains else ():
            p.lerp_(self.state[p]["z"], 0.1 if trains else 1 - 1 / 0.9)
        group["trains"] = trains

    @torch.no_grad()
    def step(self):
        group = self.param_groups[0]
        group["count"] += 1
        group["distance"] = group["distance"] + sum(p.grad.norm() for p in group["params"])
        for p in group["params"]:
            z = self.state[p].setdefault("z", p.clone()).sub_(p.grad / group["distance"])
            p.lerp_(z, 1 / group["count"])


@recipe
def schedule_free_optimizer_that_is_saved_in_its_evaluation_mode():
    base = usual(model := mlp(), optimizer := Interpolating(model.parameters()))
    return Recipe(
        base.state, lambda i: (optimizer.switch(True), base.step(i), optimizer.switch(False))
    )


@recipe
def codebook_that_is_made_from_the_first_batch():
    model = mlp()
    model.register_buffer("codes", torch.empty(0))
    model.register_buffer("is_made", torch.tensor(False))
    optimizer = optim.Adam(model.parameters())

    def step(index):
        output = model(data(index))
        if not model.is_made:
            model.codes.data = output.detach().t()[:, :3]
            model.is_made.fill_(True)
        nearest = torch.cdist(output, model.codes.t()).argmin(1)
        update(optimizer, output - model.codes.t()[nearest] - 0.1)
        model.codes.index_add_(1, nearest, 0.1 * output.detach().t())

    return Recipe({"model": model, "optimizer": optimizer}, step)


@recipe
def penalty_from_old_tasks_and_a_loss_weight_for_each_task():
    model, weights = mlp(), nn.ParameterDict({"a": torch.zeros(()), "b": torch.zeros(())})
    optimizer, anchors = optim.Adamax([*model.parameters(), *weights.parameters()], 0.1), {}

    def step(index):
        named = dict(model.named_parameters())
        penalty = sum((f * (named[n] - old).square()).sum() for (_, n), (old, f) in anchors.items())
        (model(data(index)).square().mean() * weights["ab"[index % 2]].exp() + penalty).backward()
        if index % 3 == 0:
            anchors.update({(index, n): (p.detach().clone(), p.grad**2) for n, p in named.items()})
        optimizer.step()
        optimizer.zero_grad()

    return Recipe({"parts": [model, weights], "optimizer": optimizer, "anchors": anchors}, step)


@recipe
def chained_schedules_with_a_function_that_has_state():
    class Decay:
        def __init__(self):
            self.floor = 1.0

        def __call__(self, step):
            self.floor *= 0.9
            return self.floor

    base = usual(model := mlp(), optimizer := optim.SGD(model.parameters(), 0.1, momentum=0.9))
    stages = [
        optim.lr_scheduler.CyclicLR(optimizer, 0.01, 0.1, 2, mode="triangular2"),
        optim.lr_scheduler.LambdaLR(optimizer, Decay()),
        optim.lr_scheduler.CosineAnnealingWarmRestarts(optimizer, 1, 2),
    ]
    schedule = optim.lr_scheduler.SequentialLR(optimizer, stages, [4, 10])
    return Recipe({**base.state, "schedule": schedule}, lambda i: (base.step(i), schedule.step()))


@recipe
def clipping_by_a_percentile_of_past_norms():
    model, norms = mlp(), {"seen": np.zeros(0, np.float16), "heap": []}
    optimizer = optim.Adagrad(model.parameters(), 0.1)

    def step(index):
        model(data(index)).square().mean().backward()
        limit = np.percentile(norms["seen"], 10) if len(norms["seen"]) else math.inf
        norm = nn.utils.clip_grad_norm_(model.parameters(), float(limit))
        norms["seen"] = np.append(norms["seen"], np.float16(norm.item()))
        heapq.heappush(norms["heap"], (-norm.item(), f"step {index}"))
        optimizer.step()
        optimizer.zero_grad()

    return Recipe({"model": model, "optimizer": optimizer, "norms": norms}, step)
