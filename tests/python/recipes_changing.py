"""Recipes whose models, wrappers or optimizers change form in the course of a run."""

import copy

import torch
from recipes import Recipe, data, mlp, recipe, update, usual
from torch import nn, optim
from torch.nn import functional
from torch.nn.utils import prune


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


@recipe(warning="'late.average' was put there after the loop began")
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


@recipe(refusal=r"cannot save 'now\.optimizer': this SGD took the place of the Adam")
def switch_from_adam_to_sgd():
    model = mlp()
    now = {"optimizer": optim.Adam(model.parameters())}

    def step(index):
        if index == 4:
            now["optimizer"] = optim.SGD(model.parameters(), 0.1, momentum=0.9)
        update(now["optimizer"], model(data(index)))

    return Recipe({"model": model, "now": now}, step)


@recipe
def optimizer_and_schedule_that_start_anew_for_each_task():
    model, now = mlp(), {}

    def start_task():
        now["optimizer"] = optim.Adam(model.parameters(), 0.1)
        now["schedule"] = optim.lr_scheduler.OneCycleLR(now["optimizer"], 0.1, 6)

    def step(index):
        if index % 5 == 4:
            start_task()
        update(now["optimizer"], model(data(index)))
        now["schedule"].step()

    start_task()
    return Recipe({"model": model, "now": now}, step)


@recipe
def vocabulary_that_grows():
    model = nn.Sequential(nn.Embedding(3, 6), nn.Linear(6, 2))
    optimizer = optim.Adam(model.parameters(), 0.1)

    def step(index):
        if index == 4:
            old, model[0] = model[0].weight, nn.Embedding(5, 6)
            model[0].weight.data[:3] = old.data
            optimizer.param_groups[0]["params"][0] = model[0].weight
            del optimizer.state[old]
        update(optimizer, model(torch.randint(model[0].num_embeddings, (4,))))

    return Recipe({"model": model, "optimizer": optimizer}, step)


@recipe(warning="the submodule 'model.1' was added, removed or replaced")
def dropout_that_is_put_in_late():
    def begin_epoch(epoch):
        if epoch == 1:
            model[1] = nn.Dropout()

    return usual(model := mlp(nn.Identity()), optim.Adam(model.parameters()), begin_epoch)


@recipe
def head_that_gains_classes_and_a_teacher_that_is_renewed():
    model = mlp()
    now = {"teacher": copy.deepcopy(model).eval(), "optimizer": optim.SGD(model.parameters())}

    def step(index):
        if index % 3 == 1:
            now["teacher"] = copy.deepcopy(model).eval().requires_grad_(False)
            model[2] = nn.Linear(6, model[2].out_features + 2)
            now["optimizer"] = optim.SGD(model.parameters(), 0.1, momentum=0.9)
        known = now["teacher"](data(index))
        update(now["optimizer"], model(data(index))[:, : known.shape[1]] - known - 1)

    return Recipe({"model": model, "now": now}, step)


@recipe
def adapters_that_are_merged_and_restarted():
    layer = MergingAdapter()
    base = usual(layer, optimizer := optim.AdamW([layer.down, layer.up], 0.1))

    def step(index):
        if index % 3 == 1:
            layer.weight.data += (layer.up @ layer.down).detach()
            nn.init.zeros_(layer.up)
            nn.init.normal_(layer.down)
            del optimizer.state[layer.down]
            optimizer.state[layer.up]["exp_avg"] *= torch.rand(6, 2) > 0.5
        base.step(index)

    return Recipe(base.state, step)


@recipe
def masks_that_tighten_on_a_model_pruned_from_the_start():
    model = mlp()
    prune.identity(model[0], "weight")
    base = usual(model, optim.SGD(model.parameters(), 0.1, momentum=0.9))

    def step(index):
        base.step(index)
        if index % 3 == 1:
            prune.l1_unstructured(model[0], "weight", 0.2)

    return Recipe(base.state, step)


@recipe(refusal=r"cannot save 'model': its parameter '1\.weight' was tied or untied")
def head_that_is_untied_from_the_embedding():
    model = nn.Sequential(nn.Embedding(6, 6), nn.Linear(6, 6, bias=False))
    model[1].weight = model[0].weight
    optimizer = optim.Adam(model.parameters(), 0.1)

    def step(index):
        if index == 4:
            model[1].weight = nn.Parameter(model[0].weight.detach().clone())
            optimizer.add_param_group({"params": [model[1].weight]})
        update(optimizer, model(torch.randint(6, (4,))))

    return Recipe({"model": model, "optimizer": optimizer}, step)


@recipe
def layers_that_are_frozen_and_leave_the_optimizer():
    model = mlp(nn.Linear(6, 6))
    optimizer = optim.Adam([{"params": model[i].parameters()} for i in (0, 1, 3)], 0.1)

    def step(index):
        if index == 4:
            for parameter in optimizer.param_groups.pop(0)["params"]:
                del optimizer.state[parameter.requires_grad_(False)]
        update(optimizer, model(data(index)))

    return Recipe({"model": model, "optimizer": optimizer}, step)
