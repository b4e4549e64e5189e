"""Each strategy on 2 ranks, against torch's own or the published formula."""

import copy
import io
import math

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from ranks import error_of, join, on_ranks
from strategic import (
    adam,
    assert_same,
    batch,
    gradients_of,
    is_equal_on_all_ranks,
    loss_of,
    mean_over_ranks,
    new_net,
    plain_net,
    sgd,
    strategy_of,
    train,
    wrapped,
)
from torch import nn
from torch.utils.checkpoint import checkpoint

import convoy

CASES = []
STEPS = range(8)


def assert_same_as_ddp(model, ddp, tolerance=0.0):
    ddp.eval()(batch(0)[0])  # It sends its buffers at the start of a forward pass.
    assert_same(model, ddp.module, tolerance)


def on_two_ranks(case):
    CASES.append(case)
    return case


@on_two_ranks
def amp_follows_torchs_scaler_through_overflows():
    configs = {"dtype": torch.float16, "init_loss_scaling": 2**12, "incr_every_n_steps": 3}
    configs |= {"decr_every_n_nan_or_inf": 1, "decr_ratio": 0.5}

    def loss_at(model, step):
        return loss_of(model, step) * (1e6 if step in (2, 6) and join().rank == 1 else 1)

    model, optimizer = wrapped("amp", amp_configs=configs)
    ours = []
    for step in STEPS:
        with optimizer.autocast():
            loss = loss_at(model, step)
        ours.append((optimizer.minimize(loss, clip_norm=0.5), optimizer.loss_scale))

    net = new_net()
    ddp, reference = nn.parallel.DistributedDataParallel(net), adam(net)
    scaler, scales = torch.amp.GradScaler("cpu", 2**12, growth_interval=3), []
    for step in STEPS:
        with torch.autocast("cpu", torch.float16):
            loss = loss_at(ddp, step)
        scaler.scale(loss).backward()
        scaler.unscale_(reference)
        nn.utils.clip_grad_norm_(net.parameters(), 0.5)
        scaler.step(reference)
        scaler.update()
        reference.zero_grad()
        scales.append(scaler.get_scale())
    assert ours == [(step not in (2, 6), scales[step]) for step in STEPS]
    assert_same_as_ddp(model, ddp, 1e-6)


@on_two_ranks
def amp_has_paddles_scale_rule_and_a_static_one():
    for is_dynamic, expected in ((True, [100, 100, 100, 80, 80]), (False, [100] * 5)):
        configs = {"init_loss_scaling": 100, "use_dynamic_loss_scaling": is_dynamic}
        # Under localsgd no reduction carries the overflow to the other rank.
        model, optimizer = wrapped("amp", "localsgd", amp_configs=configs)
        seen = []
        for factor in (math.inf, 1, math.inf, math.nan, 1):
            with optimizer.autocast():
                assert model.head(torch.ones(33)).dtype == torch.bfloat16
                loss = loss_of(model, 0) * (factor if join().rank == 1 else 1)
            assert optimizer.minimize(loss) == (factor == 1)
            seen.append(optimizer.loss_scale)
        assert seen == expected
        assert all(p.dtype == torch.float32 and p.isfinite().all() for p in model.parameters())


@on_two_ranks
def recompute_has_the_bits_of_plain_training_and_runs_layers_twice():
    for others in ((), ("amp",), ("sync_batch_norm",)):
        runs, models = [], []
        for switches in (others, (*others, "recompute")):
            net, calls = new_net(), []
            nn.utils.spectral_norm(net.body[0])
            for layer in (net.body[0], net.body[3], net.head):
                layer.register_forward_pre_hook(lambda layer, _, calls=calls: calls.append(layer))
            model, optimizer = wrapped(*switches, net=net)
            train(model, optimizer, STEPS)
            runs.append([calls.count(layer) for layer in (net.body[0], net.body[3], net.head)])
            models.append(model)
        assert runs == [[8, 8, 8], [16, 16, 8]]
        assert_same(*models)


@on_two_ranks
def recompute_agrees_with_torchs_checkpoint_and_leaves_copies_plain():
    model, optimizer = wrapped(
        "recompute", net=new_net(norm=nn.LayerNorm), recompute_configs={"checkpoints": ["body"]}
    )
    train(model, optimizer, STEPS)
    net = new_net(norm=nn.LayerNorm)
    reference = adam(net)
    for step in STEPS:
        x, y = batch(step)
        loss = F.cross_entropy(net.head(checkpoint(net.body, x, use_reentrant=False)) * net.gain, y)
        for p, gradient in zip(net.parameters(), gradients_of(net, loss), strict=True):
            p.grad = mean_over_ranks(gradient)
        reference.step()
    assert_same(model, net)

    twin = copy.deepcopy(model.module)
    torch.save(twin, io.BytesIO())
    twin(x).sum().backward()
    assert (twin.body[0].weight.grad is None, model.body[0].weight.grad) == (False, None)
    del optimizer
    assert "forward" not in vars(model.body)


@on_two_ranks
def gradient_merge_is_one_large_batch_and_keeps_its_remainder():
    for avg in (True, False):
        configs = {"k_steps": 3, "avg": avg}
        model, optimizer = wrapped(
            "gradient_merge", inner=sgd, net=plain_net(), gradient_merge_configs=configs
        )
        job = join()
        job.track(model=model, optimizer=optimizer)
        updates = []
        for epoch in job.epochs(2):
            updates += train(model, optimizer, range(4 * epoch, 4 * epoch + 4), clip_norm=0.3)
        assert updates == [step % 3 == 2 for step in STEPS]

        net = plain_net()
        reference = sgd(net)
        for steps in ([0, 1, 2], [3, 4, 5], [6, 7]):
            x, y = map(torch.cat, zip(*(batch(s, r) for s in steps for r in (0, 1)), strict=True))
            reference.zero_grad()
            (F.cross_entropy(net(x), y) * (1 if avg else len(steps))).backward()
            nn.utils.clip_grad_norm_(net.parameters(), 0.3)
            reference.step()
        assert_same(model, net, 1e-6)


@on_two_ranks
def gradient_merge_communicates_only_for_an_update():
    model, optimizer = wrapped("gradient_merge", gradient_merge_configs={"k_steps": 3})
    for turn in (0, 1):  # Were there a collective in a batch, it would meet the barrier.
        if join().rank == turn:
            for step in (0, 1):
                loss_of(model, step).backward()
                assert optimizer.clip_gradients(1).isnan()
                optimizer.step()
                model.zero_grad()
        join().barrier()
    assert train(model, optimizer, [2]) == [True]


@on_two_ranks
def gradient_merge_keeps_sparse_gradients_sparse_through_a_load():
    table = convoy.DataParallel(nn.Embedding.from_pretrained(torch.zeros(4, 1), False, sparse=True))
    strategy = strategy_of("gradient_merge")
    first, second = (
        convoy.DistributedOptimizer(torch.optim.SGD(table.parameters(), 1), strategy) for _ in "12"
    )
    first.minimize(table(torch.tensor([join().rank])).sum())
    second.load_state_dict(first.state_dict())
    second.backward(table(torch.tensor([3])).sum())
    second.step()
    assert table.weight.grad.is_sparse
    assert table.weight.view(-1).tolist() == [-0.25, -0.25, 0, -0.5]


@on_two_ranks
def sharding_has_the_bits_of_plain_training_and_of_torchs_zero():
    from torch.distributed.optim import ZeroRedundancyOptimizer

    names = [
        "SGD",
        "Adam",
        "AdamW",
        "Adagrad",
        "RMSprop",
        "Adadelta",
        "Adamax",
        "NAdam",
        "RAdam",
        "Rprop",
        "ASGD",
    ]
    kinds = [(getattr(torch.optim, name), {}) for name in names]
    kinds += [(torch.optim.Adam, {option: True}) for option in ("fused", "foreach", "amsgrad")]
    for kind, options in [*kinds, (torch.optim.SGD, {"momentum": 0.9})]:
        models = []
        for switches in ((), ("sharding",)):
            model, optimizer = wrapped(
                *switches, inner=lambda m, k=kind, o=options: k(m.parameters(), lr=0.01, **o)
            )
            train(model, optimizer, range(3))
            models.append(model)
        assert_same(*models)
    held = sum(state["momentum_buffer"].numel() for state in optimizer.state.values())
    assert held / sum(p.numel() for p in model.parameters()) == pytest.approx(0.5, abs=0.3)

    net = new_net()
    ddp = nn.parallel.DistributedDataParallel(net)
    zero = ZeroRedundancyOptimizer(net.parameters(), torch.optim.SGD, lr=0.01, momentum=0.9)
    for step in range(3):
        zero.zero_grad()
        loss_of(ddp, step).backward()
        zero.step()
    assert_same_as_ddp(model, ddp)


def local_reference(period_after):
    net, last, first = plain_net(), 0, None
    reference, period = sgd(net), 3
    for step in range(1, 13):
        reference.param_groups[0]["lr"] = rate = 0.1 * 0.8**step
        reference.zero_grad()
        loss = loss_of(net, step % 2)
        loss.backward()
        reference.step()
        mean = mean_over_ranks(loss.detach()).item()
        first = first or (mean, rate)
        if step <= 2 or step - last == period:
            for p in net.parameters():
                mean_over_ranks(p.data)
            last = step
            period = period if step <= 2 else period_after(mean / first[0], rate / first[1])
    return net


@on_two_ranks
def localsgd_averages_by_paddles_rules():
    def adaptive(loss, rate):
        return min(max(math.ceil(math.sqrt(3 * loss / rate)), 1), 16)

    for name, key, rule in (
        ("localsgd", "k_steps", lambda *_: 3),
        ("adaptive_localsgd", "init_k_steps", adaptive),
    ):
        configs = {f"{name}_configs": {key: 3, "begin_step": 2}}
        model, optimizer = wrapped(name, net=plain_net(), **configs)
        for step in range(1, 13):
            optimizer.param_groups[0]["lr"] = 0.1 * 0.8**step
            train(model, optimizer, [step % 2])
        net = local_reference(rule)
        assert_same(model, net, 1e-6)
        optimizer.flush()
        for p in net.parameters():
            mean_over_ranks(p.data)
        assert_same(model, net, 1e-6)


@on_two_ranks
def fp16_allreduce_rounds_each_gradient_and_their_mean():
    for dtype in (torch.float16, torch.bfloat16):
        for wrap in (convoy.DataParallel, lambda net: net):
            torch.manual_seed(0)
            net = nn.Sequential(nn.Linear(12, 600), nn.Linear(600, 600))  # One has its own bucket.
            x, _ = batch(0)
            own = gradients_of(net, net(x).square().mean())
            expected = [mean_over_ranks(g.to(dtype).float()).to(dtype).float() for g in own]
            model = wrap(net)
            strategy = strategy_of("fp16_allreduce", fp16_allreduce_configs={"dtype": dtype})
            optimizer = convoy.DistributedOptimizer(sgd(net), strategy)
            for _ in range(2):
                optimizer.zero_grad()
                optimizer.backward(model(x).square().mean())
                optimizer.reduce_gradients()
                torch.testing.assert_close(
                    [p.grad for p in net.parameters()], expected, rtol=0, atol=0
                )


@on_two_ranks
def dgc_follows_the_published_algorithm():
    configs = {"rampup_begin_step": 2, "rampup_step": 4, "sparsity": [0.5, 0.9]}
    for nesterov in (False, True):
        model, optimizer = wrapped(
            "dgc",
            inner=lambda m, n=nesterov: sgd(m, weight_decay=0.01, nesterov=n),
            net=plain_net(),
            dgc_configs=configs,
        )
        train(model, optimizer, STEPS, clip_norm=0.5)

        net = plain_net()
        memory = {p: (torch.zeros(p.numel()), torch.zeros(p.numel())) for p in net.parameters()}
        for step in STEPS:
            net.zero_grad()
            loss_of(net, step).backward()
            nn.utils.clip_grad_norm_(net.parameters(), 0.5 / math.sqrt(2))
            for p, (u, v) in memory.items():
                g = (p.grad + 0.01 * p.data).view(-1)
                u.mul_(0.9).add_(g)
                v += g + 0.9 * u if nesterov else u
                sparsity = 0 if step < 2 else 0.5 if step < 4 else 0.9
                k = max(int(p.numel() * (1 - sparsity) + 0.5), 1)
                mask = v.abs() >= v.abs().sort(descending=True).values[k - 1]
                p.data -= 0.1 * mean_over_ranks(v * mask).view_as(p)
                v *= ~mask
                u *= ~mask if step >= 2 else 1
        assert_same(model, net, 1e-6)


def mean_gradients(net, step):
    gradients = map(mean_over_ranks, gradients_of(net, loss_of(net, step)))
    return zip(net.named_parameters(), gradients, strict=True)


@on_two_ranks
def lars_follows_the_published_formula():
    model, optimizer = wrapped("lars", net=plain_net())
    train(model, optimizer, STEPS)
    net, velocity = plain_net(), {}
    for step in STEPS:
        for (name, w), g in list(mean_gradients(net, step)):
            decay = 0 if "bias" in name else 0.0005
            local = (
                1 if "bias" in name else 0.1 * w.data.norm() / (g.norm() + decay * w.data.norm())
            )
            velocity[name] = 0.9 * velocity.get(name, 0) + 0.1 * local * (g + decay * w.data)
            w.data -= velocity[name]
    assert_same(model, net, 1e-6)


@on_two_ranks
def lamb_follows_the_published_formula_and_hooks_see_the_weights():
    model, optimizer = wrapped("lamb", net=plain_net())
    gains = []
    optimizer.register_step_post_hook(lambda *_: gains.append(model.gain.item()))
    train(model, optimizer, STEPS)
    net, m, v = plain_net(), {}, {}
    for t in range(1, 9):
        for (name, w), g in list(mean_gradients(net, t - 1)):
            m[name] = 0.9 * m.get(name, 0) + 0.1 * g
            v[name] = 0.999 * v.get(name, 0) + 0.001 * g * g
            r = m[name] / (1 - 0.9**t) / ((v[name] / (1 - 0.999**t)).sqrt() + 1e-8)
            r += (0 if name.endswith(".bias") else 0.01) * w.data
            w.data -= 0.01 * (w.data.norm() / r.norm() if w.data.norm() > 0 else 1) * r
        assert gains[t - 1] == pytest.approx(net.gain.item(), abs=1e-5)
    assert_same(model, net, 1e-5)


@on_two_ranks
def sync_batch_norm_is_one_large_batch_however_it_is_cut():
    # Inputs far from 0 magnify float32's rounding, which differs between processors.
    compare_with_one_large_batch(torch.float32, 2e-4)
    compare_with_one_large_batch(torch.float64, 1e-11)


def compare_with_one_large_batch(dtype, tolerance):
    def network():
        torch.manual_seed(0)
        first = [nn.Conv2d(2, 3, 2), nn.BatchNorm2d(3, momentum=None), nn.Tanh(), nn.Flatten()]
        bare = nn.BatchNorm1d(4, affine=False, track_running_stats=False)
        return nn.Sequential(*first, nn.Linear(12, 4), nn.BatchNorm1d(4), nn.Tanh(), bare).to(dtype)

    net = network()
    model, optimizer = wrapped("sync_batch_norm", inner=sgd, net=network())
    reference = sgd(net)
    for cut in (4, 1, 0):
        x, target = torch.randn(8, 2, 3, 3, dtype=dtype) + 10, torch.randn(8, 4, dtype=dtype)
        own = slice(cut) if join().rank == 0 else slice(cut, None)
        optimizer.minimize(F.mse_loss(model(x[own]), target[own], reduction="sum") / 4)
        reference.zero_grad()
        (F.mse_loss(net(x), target, reduction="sum") / 8).backward()
        reference.step()
    assert_same(model, net, tolerance)
    if join().rank == 0:  # Evaluation needs no other rank.
        torch.testing.assert_close(model.eval()(x), net.eval()(x), rtol=0, atol=1e-3)
    dist.barrier()


@on_two_ranks
def a_group_that_is_added_later_is_followed():
    for switch in ("sharding", "gradient_merge", "dgc"):
        net = plain_net()
        inner = torch.optim.SGD(net.head.parameters(), 0.1, 0.9)
        optimizer = convoy.DistributedOptimizer(inner, strategy_of(switch))
        train(net, optimizer, range(2))
        before = net.body[0].weight.clone()
        optimizer.add_param_group({"params": net.body.parameters()})
        train(net, optimizer, range(2))
        after = net.body[0].weight.detach()
        assert not after.equal(before)
        assert is_equal_on_all_ranks(after)
    error = error_of(lambda: optimizer.add_param_group({"params": [net.gain], "momentum": 0}))
    assert (str(error), len(inner.param_groups)) == (
        "dgc needs an optimizer with momentum above 0",
        2,
    )


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.__name__)
def test(case):
    on_ranks(2, case)
