"""Strategies as people write them, and each refusal."""

import copy
import pickle

import numpy as np
import pytest
import torch
from ranks import error_of, join, on_ranks
from states import digest
from strategic import adam, loss_of, new_net, sgd, strategy_of, wrapped
from torch import nn

import convoy
from convoy import Strategy

EXPECTED = Strategy(
    amp=True,
    amp_configs={"init_loss_scaling": 128, "incr_every_n_steps": 10000},
    recompute=True,
    recompute_configs={"checkpoints": ["blöcke.*"]},
)
TOML = """amp = true
forward_recompute = true
recompute_checkpoints = ["blöcke.*"]

[amp_configs]
init_loss_scaling = 128  # A comment.
incr_every_n_steps = 1e4
"""
JSON = """{"use_amp": true, "amp_loss_scaling": 128.0, // A comment.
 "amp_configs": {"incr_every_n_steps": 1e4, "use_pure_fp16": false, "custom_white_list": []},
 "recompute": true, "recompute_configs": {"checkpoints": ["blöcke.*"]}, "nccl_comm_num": 1}
"""


def test_keywords_attributes_and_older_names_make_the_same_strategy():
    strategy = Strategy()
    strategy.use_amp = strategy.forward_recompute = True
    strategy.amp_loss_scaling = 128
    strategy.amp_configs = {"incr_every_n_steps": np.int64(10000)}
    strategy.recompute_checkpoints.append("blöcke.*")
    assert strategy == EXPECTED == pickle.loads(pickle.dumps(strategy)) != Strategy()
    assert (strategy.amp, strategy.amp_loss_scaling, strategy.use_local_sgd) == (True, 128, False)
    assert eval(repr(EXPECTED)) == EXPECTED
    copy.copy(strategy).amp_configs["dtype"] = "float16"
    assert strategy.amp_configs["dtype"] == "auto"
    assert Strategy(mode="collective", collective_mode="local_sgd") == Strategy(use_local_sgd=True)
    with pytest.raises(ValueError, match=r"no 'gradient_marge'\. Did you mean 'gradient_merge'"):
        strategy.gradient_marge = True


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize(("name", "text"), [("a.toml", TOML), ("a b.JSON", JSON), ("a.txt", JSON)])
def test_files_as_people_save_them(tmp_path, name, text, newline, encoding):
    (tmp_path / name).write_text(text, encoding, newline=newline)
    assert Strategy.from_file(tmp_path / name) == EXPECTED


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.toml", b"amp = true\nlars = yes", "a.toml: line 2 is not TOML"),
        ("a.toml", b"[amp_configs]\nincr_ratio = inf", "line 2 has a date, a time, or no finite"),
        ("a.toml", b"[amp_configs]\nlars = true", "no 'amp_configs.lars'. Did you mean 'lars'"),
        ("a.json", b'{"amp": true,\n}', "a.json: it is not JSON: parse error at line 2"),
        ("a.json", b'{"amp": "\xe9"}', "a.json: it is not JSON"),
        ("a.json", b"", "a.json: it is not JSON"),
        ("a.json", b'{"amp": true, "amp": false}', '"amp" stands twice'),
        ("a.json", b"[" * 100000, "nested more than 8 deep"),
        ("a.json", b"[]", "must be a table of settings"),
        ("a.json", None, "cannot read the strategy file"),
        ("a.toml", b"a." * 400000 + b"a = 1", "line 1 has a key of more than 16 dotted parts"),
        ("a.toml", b"a = " + b"{a.a.a.a = " * 200 + b"1" + b"}" * 200, "nested more than 8 deep"),
    ],
    ids=range(12),
)
def test_a_bad_file_is_named(tmp_path, name, content, message):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=message):
        Strategy.from_file(tmp_path / name)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"recompute_checkpoints": "body"}, 'recompute_checkpoints must be a list, not "body"'),
        (
            {"recompute_configs": {"checkpoints": ("a",)}},
            "checkpoints must be a list, not .a tuple",
        ),
        ({"recompute_checkpoints": [nn.ReLU()]}, "each of recompute_checkpoints must be a string"),
        ({"ammp": True}, "no 'ammp'. Did you mean 'amp'"),
        ({"k_steps": 2}, "no 'k_steps'. Did you mean 'gradient_merge_configs.k_steps'"),
        ({"dgc_configs": {"sparcity": [0.9]}}, "Did you mean 'dgc_configs.sparsity'"),
        ({"amp": "yes"}, 'amp must be true or false, not "yes"'),
        ({"amp_configs": True}, "amp_configs must be a table of settings"),
        ({"amp": True, "use_amp": False}, "amp and use_amp are the same setting"),
        ({"amp_loss_scaling": float("nan")}, "amp_loss_scaling must be a finite number"),
        ({"amp_loss_scaling": 0}, "init_loss_scaling must be between"),
        ({"amp_configs": {"decr_ratio": 1}}, "decr_ratio must be above 0 and below 1, not 1"),
        ({"amp_configs": {"dtype": torch.float32}}, 'dtype must be "float16", "bfloat16" or'),
        ({"gradient_merge_configs": {"k_steps": 0}}, "k_steps must be 1 or more, not 0"),
        ({"localsgd_configs": {"k_steps": 2.5}}, "k_steps must be a whole number, not 2.5"),
        ({"dgc_configs": {"sparsity": [0.5, 1]}}, "each of dgc_configs.sparsity must be at least"),
        ({"dgc_configs": {"sparsity": []}}, "sparsity must list at least one"),
        ({"sharding_configs": {"stage": 2}}, "stage must be 1"),
        ({"pipeline": True}, "pipeline = true is not supported"),
        ({"amp_configs": {"use_pure_fp16": True}}, "use_pure_fp16 = true is not supported"),
        ({"use_dist_fc": True}, "use_dist_fc has no dist_fc_config"),
        ({"use_dist_fc": True, "dist_fc_config": {}}, "use_dist_fc = true is not supported"),
        ({"use_dist_fc": True, "dgc": True}, "use_dist_fc and dgc cannot be combined"),
        ({"use_dist_fc": True, "lamb": True}, "use_dist_fc and lamb cannot be combined"),
        ({"use_dist_fc": True, "use_local_sgd": True}, "use_dist_fc and localsgd .use_local_sgd."),
        ({"_ut4grad_allreduce": True, "dgc": True}, "_ut4grad_allreduce and dgc cannot"),
        ({"_ut4grad_allreduce": True, "lamb": True}, "_ut4grad_allreduce and lamb cannot"),
        ({"collective_mode": "grad_allreduce"}, 'collective_mode needs mode = "collective"'),
        ({"collective_mode": "local_sgd"}, 'collective_mode needs mode = "collective"'),
    ],
)
def test_a_bad_value_names_its_field(keywords, message):
    with pytest.raises(ValueError, match=message):
        Strategy(**keywords)


def misuse():
    net = new_net()
    net.blocks = nn.ModuleList([nn.ReLU()])
    nn.init.constant_(net.gain, join().rank)
    before = digest(net)

    def wrap(inner=adam, model=net, **attributes):
        strategy = Strategy()
        for name, value in attributes.items():
            setattr(strategy, name, value)
        return lambda: convoy.DistributedOptimizer(inner(net), strategy, model).minimize(None)

    def recompute(*names, **more):
        return wrap(recompute=True, recompute_checkpoints=list(names), **more)

    def having(switch):
        return lambda _: wrapped(switch)[1]

    def excluding(name, **more):
        return wrap(lamb=True, lamb_configs={"exclude_from_weight_decay": [name]}, **more)

    def a_part(_):
        return adam(parallel.head)

    parallel = convoy.DataParallel(new_net())
    ddp = nn.parallel.DistributedDataParallel(new_net())
    cases = {
        'without use_loss_scaling needs the dtype "bfloat16"': wrap(
            amp=True, amp_configs={"dtype": "float16", "use_loss_scaling": False}
        ),
        "checkpoints must be a list": wrap(recompute_checkpoints="body"),
        "(forward_recompute) needs the names of submodules in recompute_configs": recompute(),
        "'bodi', which is no submodule of the model. Did you mean 'body'?": recompute("bodi"),
        "only a container. Name its members, as in 'blocks.*'": recompute("blocks"),
        "recompute (forward_recompute) needs the model": recompute("body", model=None),
        "sync_batch_norm needs the model": wrap(sync_batch_norm=True, model=None),
        "exclude_from_weight_decay needs the model": excluding("bias", model=None),
        "has 'bais', which matches none": excluding("bais"),
        "add recompute (forward_recompute): the optimizer is already a DistributedOptimizer, with "
        "recompute": recompute("body", inner=having("recompute")),
        "(forward_recompute): the optimizer is already a DistributedOptimizer, with amp": recompute(
            "body", inner=having("amp")
        ),
        "amp (use_amp): the optimizer is already a DistributedOptimizer, with amp": wrap(
            having("amp"), use_amp=True
        ),
        "amp (use_amp): the optimizer is already a DistributedOptimizer, with dgc": wrap(
            having("dgc"), use_amp=True
        ),
        "localsgd (use_local_sgd) and dgc cannot be": wrap(sgd, use_local_sgd=True, dgc=True),
        "localsgd (use_local_sgd) and lamb cannot be": wrap(use_local_sgd=True, lamb=True),
        "use_dist_fc and lamb cannot be": wrap(use_dist_fc=True, lamb=True),
        "(use_local_sgd) needs the optimizer to be SGD, not Adam": wrap(localsgd=True),
        "dgc needs an optimizer with momentum": wrap(lambda n: sgd(n, momentum=0), dgc=True),
        "Set lars_configs.lars_weight_decay": wrap(lambda n: sgd(n, weight_decay=1), lars=True),
        "lamb needs the optimizer to be one of Adam, AdamW, not SGD": wrap(sgd, lamb=True),
        "not Adafactor": wrap(lambda n: torch.optim.Adafactor(n.parameters()), sharding=True),
        "cannot work with LBFGS": wrap(lambda n: torch.optim.LBFGS(n.parameters()), amp=True),
        "amp needs float32 weights": wrap(lambda _: adam(new_net().half()), amp=True),
        "sharding_degree is 8": wrap(sharding=True, sharding_configs={"sharding_degree": 8}),
        "dgc cannot work under DistributedDataParallel": wrap(lambda _: sgd(ddp), ddp, dgc=True),
        "but it lacks 'gain'": wrap(a_part, gradient_merge=True),
        "rank 0 has amp_configs.incr_ratio = 2.0 where rank 1 has amp_configs.incr_ratio = 3.0": (
            wrap(amp=True, amp_configs={"incr_ratio": 2 + join().rank})
        ),
    }
    for message, action in cases.items():
        error = error_of(action)
        assert isinstance(error, ValueError), (message, error)
        assert message in str(error)
    assert digest(net) == before
    assert not any("forward" in vars(module) for module in net.modules())
    assert "the loss must be a tensor" in str(error_of(recompute("body")))


def test_each_refusal_names_its_fields_before_the_loss_and_changes_nothing():
    on_ranks(2, misuse)


def misuse_of_scaling():
    strategy = strategy_of("amp", amp_configs={"init_loss_scaling": 4})
    net = new_net()
    optimizer = convoy.DistributedOptimizer(adam(net), strategy)
    strategy.amp = optimizer.strategy.amp = False
    assert optimizer.strategy.amp
    loss_of(net, 0).backward()
    assert "amp must see the loss" in str(error_of(optimizer.step))
    optimizer.zero_grad()
    optimizer.backward(loss_of(net, 0))
    assert optimizer.clip_gradients(1e9) == optimizer.clip_gradients(1e9)
    assert "Call step or zero_grad" in str(error_of(lambda: optimizer.backward(loss_of(net, 0))))


def test_the_strategy_is_copied_and_scaled_gradients_never_mix_with_others():
    on_ranks(1, misuse_of_scaling)
