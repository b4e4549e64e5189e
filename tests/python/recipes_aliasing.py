"""Recipes in which two names share an object, or an attribute guards what is not saved."""

import copy
from collections import OrderedDict, defaultdict

import torch
from recipes import Parts, Recipe, data, mlp, recipe, update, usual
from torch import nn, optim


@recipe
def target_network_that_begins_on_the_memory_of_the_online_one():
    base = usual(online := mlp(), optim.SGD(online.parameters(), 0.1))
    target = copy.deepcopy(online).requires_grad_(False)
    pairs = list(zip(target.parameters(), online.parameters(), strict=True))
    for slow, fast in pairs:
        slow.data = fast.data

    def step(index):
        for slow, fast in pairs:
            slow.data = 0.9 * slow.data + 0.1 * fast.data
        base.step(index)

    return Recipe({**base.state, "target": target}, step)


@recipe
def stages_that_are_taken_in_turn_from_a_table():
    base = usual(model := mlp(), optimizer := optim.SGD(model.parameters()))
    stages = [{"lr": 0.1}, {"lr": 0.2}]
    progress = {"stage": stages[0], "seen": (seen := []), "same": seen}

    def step(index):
        progress["stage"] = stages[index // 5 % 2]
        optimizer.param_groups[0]["lr"] = progress["stage"]["lr"]
        progress["same"].append(index)
        base.step(index)

    return Recipe({**base.state, "progress": progress}, step)


@recipe
def teacher_and_warm_up_that_are_dropped():
    base = usual(model := mlp(), optimizer := optim.SGD(model.parameters(), 0.1))
    parts = {"teacher": {"net": mlp()}, "warm_up": optim.lr_scheduler.LinearLR(optimizer)}

    def step(index):
        base.step(index)
        if parts["warm_up"]:
            parts["warm_up"].step()
        if index == 4:
            parts["warm_up"] = None
            del parts["teacher"]

    return Recipe({**base.state, "parts": parts}, step)


@recipe(refusal=r"cannot save 'members\.1': it was taken out of its list")
def ensemble_that_loses_a_member():
    members = [mlp(), mlp()]
    return Recipe({"members": members}, lambda index: index == 4 and members.pop(0))


@recipe(refusal=r"cannot save 'model': its buffer '1\.running_mean' was removed")
def batch_norm_that_loses_its_statistics():
    def begin_epoch(epoch):
        if epoch == 1:
            model[1].running_mean = model[1].running_var = None

    return usual(model := mlp(nn.BatchNorm1d(6)), optim.SGD(model.parameters()), begin_epoch)


class LazySetUp(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.cached_length, self.cache = nn.Linear(6, 6), 0, None

    def forward(self, x):
        if self.cached_length < len(x):
            self.cached_length, self.cache = len(x), (torch.arange(len(x))[:, None].cos(), None)
        return self.layer(x) * self.cache[0]


class HookOnFirstCall(nn.Linear):
    def __init__(self):
        super().__init__(6, 6)
        self.hooks = 0

    def forward(self, x):
        if self.hooks == 0:
            self.hooks += 1
            self.weight.register_hook(lambda gradient: 3 * gradient)
        return super().forward(x)


@recipe
def numbers_that_guard_a_cache_and_a_hook():
    model = nn.Sequential(LazySetUp(), HookOnFirstCall())
    return usual(model, optim.SGD(model.parameters(), 0.1))


@recipe(warning="'model.phase' has changed in training")
def phase_that_is_a_string():
    model = mlp()
    model.phase = "warm-up"
    return usual(model, optim.SGD(model.parameters()), lambda e: setattr(model, "phase", str(e)))


@recipe
def scripted_parts():
    model = nn.Sequential(torch.jit.script(mlp(nn.BatchNorm1d(6))), torch.jit.script(nn.GELU()))
    base = usual(model, optim.Adam(model.parameters()))

    def step(index):
        with torch.jit.optimized_execution(False):  # Or else a process's first calls round apart.
            base.step(index)

    return Recipe(base.state, step)


class Recent(OrderedDict):
    def __init__(self, capacity):
        super().__init__()
        self.capacity = capacity

    def __setitem__(self, key, value):
        super().__setitem__(key, value)
        if len(self) > self.capacity:
            self.popitem(last=False)


class Ring(list):
    position = 0


@recipe
def containers_with_attributes_and_factories():
    kept = {"recent": Recent(3), "ring": Ring([0] * 5)}
    kept["sums"] = defaultdict(lambda: defaultdict(lambda: 0.5))

    def step(index):
        kept["recent"][index] = index
        kept["ring"][kept["ring"].position % 5] = index
        kept["ring"].position += 1
        kept["sums"][index % 2][index] += 1

    return Recipe({"kept": kept}, step)


@recipe(warning="training has changed the frozen parameters of 'app.parts.model'")
def unfreezing_inside_an_application_state():
    model = mlp()
    model[0].requires_grad_(False)
    optimizer = optim.SGD(model.parameters(), 0.1)

    def step(index):
        model[0].requires_grad_(index > 3 or model[0].weight.requires_grad)
        update(optimizer, model(data(index)))

    return Recipe({"app": Parts(model=model, optimizer=optimizer)}, step)
