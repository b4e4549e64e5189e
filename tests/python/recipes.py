"""Small training scripts that do what real recipes do.

Each builds its objects and returns a Recipe. A run has EPOCHS epochs of BATCHES batches, and is
stopped inside epoch 2.
"""

import copy
import dataclasses
import io
import math
import random
from collections import defaultdict, deque, namedtuple
from collections.abc import Callable

import numpy as np
import torch
from torch import nn, optim
from torch.nn import functional
from torch.nn.utils import prune

EPOCHS, BATCHES = 4, 3
RECIPES = {}


@dataclasses.dataclass
class Recipe:
    state: dict
    step: Callable[[int], object]
    begin_epoch: Callable[[int], object] = lambda epoch: None
    untracked: object = None
    """What must also end as in an unbroken run."""


def recipe(function=None, *, refusal=None, warning=None, ranks=1):
    """With `refusal`, the first run must fail with a message that matches it. With `warning` it
    must print that, and no exact resume is expected."""
    if function is None:
        return lambda given: recipe(given, refusal=refusal, warning=warning, ranks=ranks)
    RECIPES[function.__name__] = function, refusal, warning, ranks
    return function


def data(seed, *shape):
    return torch.randn(shape or (4, 6), generator=torch.Generator().manual_seed(seed))


def mlp(*middle):
    return nn.Sequential(nn.Linear(6, 6), *middle, nn.Tanh(), nn.Linear(6, 6))


def update(optimizer, output):
    output.float().square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()


def usual(model, optimizer, begin_epoch=lambda epoch: None, **more):
    def step(index):
        update(optimizer, model(data(index).to(next(model.parameters()).dtype)))

    return Recipe({"model": model, "optimizer": optimizer, **more}, step, begin_epoch)


@recipe
def small_gpt_with_a_scaler_and_a_hand_written_schedule():
    model = nn.Sequential(nn.Embedding(9, 6), nn.LayerNorm(6), nn.Linear(6, 9, bias=False))
    model[2].weight = model[0].weight
    groups = [{"params": [p for p in model.parameters() if (p.dim() > 1) == on]} for on in (1, 0)]
    optimizer, scaler = (
        optim.AdamW(groups, fused=True),
        torch.amp.GradScaler("cpu", growth_interval=2),
    )
    held, sampler, best = list(optimizer.param_groups), np.random.default_rng(0), {"loss": math.inf}

    def step(index):
        for group in held:
            group["lr"] = 0.01 * math.cos(index / 20)
        tokens = torch.from_numpy(sampler.integers(9, size=5))
        loss = functional.cross_entropy(model(tokens), tokens.roll(1))
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        best["loss"] = min(best["loss"], loss.detach())

    state = {"model": model, "optimizer": optimizer, "scaler": scaler, "run": [sampler, best]}
    return Recipe(state, step)


@recipe
def channels_last_with_an_average_of_the_weights():
    model = nn.Sequential(nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.Conv2d(4, 2, 1))
    model = model.to(memory_format=torch.channels_last)
    optimizer = optim.SGD(model.parameters(), 0.1, momentum=0.9, fused=True)
    average = optim.swa_utils.AveragedModel(model, use_buffers=True)
    scheduler = optim.swa_utils.SWALR(optimizer, 0.01, anneal_epochs=9)

    def step(index):
        update(optimizer, model(data(index, 2, 2, 5, 5)))
        average.update_parameters(model)
        scheduler.step()

    return Recipe({"m": model, "o": optimizer, "average": average, "s": scheduler}, step)


class SlowAndFast(optim.Optimizer):
    """A wrapper that shares the groups of an inner optimizer, and counts in an attribute."""

    def __init__(self, inner):
        super().__init__(inner.param_groups, {})
        self.inner, self.param_groups, self.count = inner, inner.param_groups, 0

    @torch.no_grad()
    def step(self):
        self.inner.step()
        self.count += 1
        for p in self.param_groups[0]["params"] if self.count % 5 == 0 else ():
            p.copy_(self.state[p].setdefault("slow", p.clone()).lerp_(p, 0.5))


@recipe
def lookahead_around_adam():
    model = mlp()
    optimizer = SlowAndFast(optim.Adam(model.parameters(), 0.01))
    scheduler = optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    base = usual(model, optimizer, scheduler=scheduler)
    return Recipe(base.state, lambda index: (base.step(index), scheduler.step()))


@recipe
def gradual_unfreezing_with_a_group_for_each_layer():
    model = mlp(nn.Linear(6, 6))
    model[:2].requires_grad_(False)
    optimizer = optim.Adam(model[3].parameters(), 0.01)

    def begin_epoch(epoch):
        if epoch in (1, 2):
            layer = model[2 - epoch].requires_grad_()
            optimizer.add_param_group({"params": layer.parameters(), "lr": 0.1**epoch})

    return usual(model, optimizer, begin_epoch)


class Kahan(optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {})

    @torch.no_grad()
    def step(self):
        for p in self.param_groups[0]["params"]:
            rest = self.state[p].setdefault("rest", torch.zeros_like(p, dtype=torch.float32))
            exact = p.float() + rest - 0.01 * p.grad.float()
            rest.copy_(exact - p.copy_(exact).float())


class Parts:
    """Holds models and optimizers behind one state dict, and packs its history into a file."""

    def __init__(self, **parts):
        self.parts, self.losses = parts, []

    def state_dict(self):
        torch.save(self.losses, file := io.BytesIO())
        return {"losses": file, **{name: part.state_dict() for name, part in self.parts.items()}}

    def load_state_dict(self, state):
        state["losses"].seek(0)
        self.losses = torch.load(state["losses"])
        for name, part in self.parts.items():
            part.load_state_dict(state[name])


@recipe
def application_state_around_a_bfloat16_model():
    model = mlp().bfloat16()
    app = Parts(model=model, optimizer=(optimizer := Kahan(model.parameters())))
    base = usual(model, optimizer)
    watched = lambda: [model, optimizer, app.losses]  # noqa: E731
    return Recipe({"app": [app]}, lambda i: (base.step(i), app.losses.append(i)), untracked=watched)


@recipe
def memory_bank_that_grows_and_a_centre_that_begins_as_none():
    model = mlp()
    model.register_buffer("bank", torch.zeros(1, 6))
    model.register_buffer("centre", None)
    optimizer = optim.Adam(model.parameters())

    def step(index):
        out = model(data(index))
        centre = 0 if model.centre is None else model.centre
        update(optimizer, (out - centre) @ model.bank.t())
        model.bank = torch.cat([model.bank, out.detach()[:2]])
        model.centre = 0.9 * centre + out.detach().mean(0).double().float()
        if index == 4:
            model.register_buffer("late", out.detach().half())

    return Recipe({"model": model, "optimizer": optimizer}, step)


@recipe
def quantization_aware_training():
    from torch.ao import quantization

    model = mlp()
    model.qconfig = quantization.get_default_qat_qconfig("x86")
    model = quantization.prepare_qat(model)

    def begin_epoch(epoch):
        if epoch == 3:
            model.apply(quantization.disable_observer)

    return usual(model, optim.SGD(model.parameters(), 0.1, momentum=0.9), begin_epoch)


@recipe
def lazy_layers():
    model = nn.Sequential(nn.LazyLinear(5), nn.LazyBatchNorm1d(), nn.Linear(5, 2))
    return usual(model, optim.Adam(model.parameters()))


@recipe
def adversarial_pair_with_a_pool_of_old_samples():
    maker, critic = mlp(), nn.utils.parametrizations.spectral_norm(nn.Linear(6, 1))
    optimizers = [optim.Adam(m.parameters(), betas=(0.0, 0.9)) for m in (maker, critic)]
    pool, draw = [torch.zeros(4, 6)] * 5, random.Random(1)

    def step(index):
        critic.requires_grad_(False)
        update(optimizers[0], critic(fake := maker(torch.randn(4, 6))))
        critic.requires_grad_(True)
        pool[draw.randrange(len(pool))] = fake.detach()
        update(optimizers[1], critic(pool.pop(0) if index in (2, 3) else pool[0]) - 1)

    state = {"models": [maker, critic], "optimizers": optimizers, "pool": pool, "draw": [draw]}
    return Recipe(state, step)


Transition = namedtuple("Transition", "observation reward done")


@recipe
def soft_actor_critic_with_a_replay_buffer():
    critic, log_alpha = mlp(), torch.zeros(1, requires_grad=True)
    target, replay = copy.deepcopy(critic).requires_grad_(False), deque(maxlen=4)
    optimizer = optim.Adam([*critic.parameters(), log_alpha], 0.01)

    def step(index):
        replay.append(Transition(np.random.rand(6).astype("f4"), np.float64(index), index > 3))
        x = torch.from_numpy(random.choice(replay).observation)
        update(optimizer, critic(x) - target(x) * log_alpha.exp() - 1)
        for slow, fast in zip(target.parameters(), critic.parameters(), strict=True):
            slow.lerp_(fast.detach(), 0.1)

    state = {"critic": critic, "target": target, "optimizer": optimizer, "memory": [replay]}
    return Recipe(state, step)


class EightBit(optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {})

    @torch.no_grad()
    def step(self):
        for p in self.param_groups[0]["params"]:
            state = self.state[p]
            old = state["codes"] * state["scale"] if state.get("map") == "linear" else 0
            new = 0.9 * old + p.grad
            state.update(map="linear", scale=new.abs().max() / 127, shape=p.shape)
            state["codes"] = (new / state["scale"]).to(torch.int8)
            p.sub_(0.1 * new)


@recipe
def optimizer_with_eight_bit_state():
    return usual(model := mlp(), EightBit(model.parameters()))


class Flat(optim.Optimizer):
    """Updates one flat buffer, of which each parameter's state is a view."""

    def __init__(self, parameters):
        super().__init__(parameters, {})
        self.all = self.param_groups[0]["params"]
        self.flat = [torch.zeros(sum(p.numel() for p in self.all))]
        for p, piece in zip(
            self.all, self.flat[0].split([p.numel() for p in self.all]), strict=True
        ):
            self.state[p]["momentum"] = piece.view_as(p)

    @torch.no_grad()
    def step(self):
        self.flat[0].mul_(0.9).add_(torch.cat([p.grad.flatten() for p in self.all]))
        for p in self.all:
            p.sub_(0.1 * self.state[p]["momentum"])


@recipe
def optimizer_with_a_flat_buffer():
    return usual(model := mlp(), Flat(model.parameters()))


class WarmUp(optim.lr_scheduler.LRScheduler):
    """Its state dict has the scheduler that follows, as an object."""

    def __init__(self, optimizer, then):
        self.then = then
        super().__init__(optimizer)

    def get_lr(self):
        if self.last_epoch < 3:
            return [rate * (self.last_epoch + 1) / 3 for rate in self.base_lrs]
        self.then.step()
        return self.then.get_last_lr()


@recipe
def warm_up_that_hands_over_to_another_scheduler():
    optimizer = optim.SGD((model := mlp()).parameters(), 0.1)
    scheduler = WarmUp(optimizer, optim.lr_scheduler.CosineAnnealingLR(optimizer, 12))
    base = usual(model, optimizer, scheduler={"s": scheduler})
    return Recipe(base.state, lambda index: (base.step(index), scheduler.step()))


@recipe
def sparse_embeddings_with_momentum():
    table = nn.Embedding(20, 3, sparse=True)
    optimizer = optim.SGD(table.parameters(), 0.1, momentum=0.9)
    return Recipe(
        {"table": table, "optimizer": optimizer},
        lambda index: update(optimizer, table(torch.tensor([index, 2, 2]))),
    )


@recipe
def master_weights_that_only_the_optimizer_holds():
    model = mlp().bfloat16()
    masters = [p.detach().float().requires_grad_() for p in model.parameters()]
    optimizer = optim.Adam(masters, 1e-3)

    def step(index):
        gradients = torch.autograd.grad(model(data(index).bfloat16()).sum(), [*model.parameters()])
        for master, gradient in zip(masters, gradients, strict=True):
            master.grad = gradient.float()
        optimizer.step()
        for p, master in zip(model.parameters(), masters, strict=True):
            p.data.copy_(master)

    return Recipe({"model": model, "optimizer": optimizer}, step, untracked=lambda: masters)


@recipe
def learning_rate_in_a_tensor():
    rate = torch.tensor(0.01)
    base = usual(model := mlp(), optim.AdamW(model.parameters(), rate, foreach=False))
    return Recipe(base.state, lambda index: (rate.fill_(0.01 / (index + 1)), base.step(index)))


@recipe
def early_stopping_that_keeps_the_best_weights():
    base = usual(model := mlp(), optim.Adam(model.parameters(), 0.1))
    best = {"weights": model.state_dict(), "scores": defaultdict(list)}

    def step(index):
        base.step(index)
        best["scores"]["train"].append(index)
        if index == 4:
            best["weights"] = copy.deepcopy(model.state_dict())

    return Recipe({**base.state, "best": best}, step)


@recipe(refusal=r"cannot save 'model': its parameter '0\.weight' was removed")
def pruning_that_begins_in_training():
    def begin_epoch(epoch):
        if epoch == 1:
            prune.l1_unstructured(model[0], "weight", 0.5)

    return usual(model := mlp(), optim.Adam(model.parameters()), begin_epoch)


@recipe
def point_cloud_that_is_densified():
    model = nn.ParameterDict({"points": data(0)})
    optimizer = optim.Adam(model.parameters(), 0.1)

    def step(index):
        update(optimizer, model["points"] - data(index, 6))
        if index % 4 == 1:
            state = optimizer.state.pop(model["points"])
            model["points"] = nn.Parameter(model["points"].detach().repeat(2, 1))
            optimizer.param_groups[0]["params"][0] = model["points"]
            grown = {key: v.repeat(2, 1) if v.dim() else v for key, v in state.items()}
            optimizer.state[model["points"]] = grown

    return Recipe({"model": model, "optimizer": optimizer}, step)


@recipe
def optimizer_over_a_set_of_parameters():
    model = mlp(nn.Linear(6, 6))
    parameters = list(model.parameters())
    random.SystemRandom().shuffle(parameters)  # A set's order differs between processes like this.
    optimizer = optim.Adam(parameters, 0.01)
    step = usual(model, optimizer).step
    watched = lambda: [model, [optimizer.state[p] for p in model.parameters()]]  # noqa: E731
    return Recipe({"model": model, "optimizer": [optimizer]}, step, untracked=watched)
