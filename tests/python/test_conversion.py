"""`convoy checkpoint import`, and `export --format dcp`."""

import functools
import json
import os
import pickle

import pytest
import torch
import torch.distributed.checkpoint as dcp
from observing import command
from ranks import error_of, join, on_ranks, printed_by
from safetensors.torch import save_file
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import convoy
from convoy._convert.__main__ import main as convert


def make(is_sharded=False, seed=0):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Embedding(13, 6), nn.Linear(6, 6), nn.LayerNorm(6), nn.Linear(6, 13))
    model[3].weight = model[0].weight
    if is_sharded:
        from torch.distributed.fsdp import fully_shard

        fully_shard(model[1])
        fully_shard(model)
    groups = [
        [p for p in model.parameters() if (p.dim() > 1) == decays] for decays in (True, False)
    ]
    optimizer = torch.optim.AdamW([{"params": groups[0]}, {"params": groups[1], "lr": 0.1}])
    return model, optimizer, torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 3])


def loss_of(model):
    return model(torch.arange(13)).square().mean()


def train(model, optimizer, scheduler, steps=range(2)):
    for _ in steps:
        loss_of(model).backward()
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()


def whole(model, optimizer):
    tensors = [
        t
        for p in model.parameters()
        for t in (p, *(v for _, v in sorted(optimizer.state[p].items())))
    ]
    return [getattr(t, "full_tensor", t.detach)().tolist() for t in tensors]


def dcp_state(model, optimizer, scheduler):
    weights, moments = get_state_dict(model, optimizer)
    return {"model": weights, "optimizer": moments, "scheduler": scheduler.state_dict()}


def write_dcp(folder):
    join()
    train(*(parts := make(is_sharded=True)))
    state = dcp_state(*parts)
    state["optim"] = state.pop("optimizer")
    dcp.save({"app": state}, checkpoint_id=folder)
    return whole(*parts[:2])


def train_on(directory):
    job = join(checkpoint_dir=directory)
    model, optimizer, scheduler = make(is_sharded=True, seed=1)
    job.track(net=model, adam=optimizer, scheduler=scheduler)
    states = []
    for step in job.batches(range(2)):
        states.append(whole(model, optimizer))
        train(model, optimizer, scheduler, [step])
    return states[0], whole(model, optimizer)


def read_dcp(folder):
    model, optimizer, scheduler = make(seed=2)
    state = dcp_state(model, optimizer, scheduler)
    state = {"net": state["model"], "adam": state["optimizer"]}
    dcp.load(state, checkpoint_id=folder, no_dist=True)
    set_state_dict(model, optimizer, model_state_dict=state["net"], optim_state_dict=state["adam"])
    return whole(model, optimizer), [group["lr"] for group in optimizer.param_groups]


@pytest.mark.slow
def test_dcp_of_4_ranks_trains_on_with_3_and_goes_back_to_plain_dcp(tmp_path):
    written = on_ranks(4, write_dcp, tmp_path / "in")[0]
    done = command("checkpoint", "import", "in", "saved", cwd=tmp_path)
    assert all(name in done.stdout for name in ("'model'", "'optimizer'", "'scheduler'"))
    at_start, trained = on_ranks(3, train_on, tmp_path / "saved")[0]
    assert at_start == written
    train(*(unbroken := make()), range(4))
    for got, expected in zip(trained, whole(*unbroken[:2]), strict=True):
        torch.testing.assert_close(torch.tensor(got), torch.tensor(expected), rtol=1e-4, atol=1e-6)

    command("checkpoint", "export", "saved", "out", "--format=dcp", cwd=tmp_path)
    rates = [group["lr"] for group in unbroken[1].param_groups]
    assert on_ranks(1, read_dcp, tmp_path / "out") == [(trained, rates)]
    assert "  imported  pinned" in command("checkpoint", "list", tmp_path / "saved").stdout


def as_files(kind, folder, model, optimizer, scheduler):
    weights = model.state_dict()
    if kind == "script":
        wrapped = {f"module._orig_mod.{key}": tensor for key, tensor in weights.items()}
        state = {"model_state_dict": wrapped, "opt": optimizer.state_dict(), "epoch": 3}
        torch.save(state | {"sched": scheduler.state_dict()}, folder / "a b.pt")
    elif kind == "lightning":
        state = {"state_dict": weights, "optimizer_states": [optimizer.state_dict()]}
        torch.save(state | {"lr_schedulers": [scheduler.state_dict()]}, folder / "a b.pt")
    elif kind == "numbered_dcp":
        state = {"model": weights, "optimizer": optimizer.state_dict()}
        dcp.save(state | {"s": scheduler.state_dict()}, checkpoint_id=folder, no_dist=True)
    else:
        del weights["3.weight"]
        names = {key: f"part {len(key) % 2}.safetensors" for key in weights}
        for name in set(names.values()):
            save_file({k: t for k, t in weights.items() if names[k] == name}, folder / name)
        index = json.dumps({"weight_map": names}, indent=1).replace("\n", "\r\n")
        (folder / "model.safetensors.index.json").write_text(index, "utf-8-sig")
        torch.save(optimizer.state_dict(), folder / "optimizer.pt")
        torch.save(scheduler.state_dict(), folder / "scheduler.pt")
    return folder / "a b.pt" if kind in ("script", "lightning") else folder


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("kind", ["script", "lightning", "numbered_dcp", "trainer"])
def test_other_tools_checkpoints_train_on_with_the_same_bits(tmp_path, kind):
    train(*(unbroken := make()))
    convert("import", str(as_files(kind, tmp_path, *unbroken)), str(tmp_path / "saved"))
    train(*unbroken)
    model, optimizer, scheduler = resumed = make(seed=1)
    state = {"model": model, "optimizer": optimizer, "lr": scheduler}
    assert convoy.Checkpointer(tmp_path / "saved").load(state) == 0
    train(*resumed)
    assert whole(model, optimizer) == whole(*unbroken[:2])


def under_job_steps(directory, steps):
    job, (model, optimizer, _) = join(checkpoint_dir=directory), make(seed=3 if directory else 0)
    job.track(model=model, optimizer=optimizer)

    def loop():
        for step in job.steps(range(8), batch=2, shards=2, max_steps=steps):
            for _ in step:
                step.backward(loss_of(model))
            step.commit(optimizer)

    return printed_by(loop), whole(model, optimizer)


def test_weights_alone_begin_job_steps_and_say_what_begins_afresh(tmp_path):
    save_file({k: t.clone() for k, t in make()[0].state_dict().items()}, tmp_path / "w.safetensors")
    convert("import", str(tmp_path / "w.safetensors"), str(tmp_path / "saved"))
    printed, _ = on_ranks(2, under_job_steps, tmp_path / "saved", 2)[0]
    assert "nothing for 'optimizer', which begins afresh" in printed
    printed, resumed = on_ranks(1, under_job_steps, tmp_path / "saved", 4)[0]
    assert "resuming at step 2" in printed
    assert resumed == on_ranks(1, under_job_steps, None, 4)[0][1]


def test_what_does_not_fit_the_script_is_refused_by_name(tmp_path):
    train(*(parts := make()))
    torch.save(dcp_state(*parts), tmp_path / "a.pt")
    convert("import", str(tmp_path / "a.pt"), str(tmp_path / "saved"))
    load = convoy.Checkpointer(tmp_path / "saved").load
    model = make()[0]
    one_group = torch.optim.AdamW(model.parameters())
    assert "other groups" in str(error_of(lambda: load({"model": model, "optimizer": one_group})))
    assert "'4.weight'" in str(error_of(lambda: load({"model": model.append(nn.Linear(1, 1))})))
    assert "same name" in str(error_of(lambda: load({"a": make()[0], "b": make()[0]})))
    with pytest.raises(ValueError, match="has checkpoints already"):
        convert("import", str(tmp_path / "a.pt"), str(tmp_path / "saved"))


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_optimizers_find_their_parameters_by_name_and_lambdas_lose_nothing(tmp_path):
    def build(order):
        models = {name: nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3)) for name in ("a", "b")}
        optimizer = torch.optim.Adam(order(list(models["b"].named_parameters())))
        rate = torch.optim.lr_scheduler.LambdaLR(optimizer, functools.partial(pow, 0.5))
        return {**models, "optimizer": optimizer, "scheduler": rate}

    saved = build(list)
    saved["b"](torch.rand(3)).sum().backward()
    saved["optimizer"].step()
    saved["scheduler"].step()
    dcp.save({k: v.state_dict() for k, v in saved.items()}, checkpoint_id=tmp_path, no_dist=True)
    convert("import", str(tmp_path), str(tmp_path / "saved"))
    convoy.Checkpointer(tmp_path / "saved").load(loaded := build(reversed))
    assert whole(loaded["b"], loaded["optimizer"]) == whole(saved["b"], saved["optimizer"])
    assert loaded["scheduler"].last_epoch == 1


def load_renamed(folder):
    import transformers

    shape = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 9}
    saved, model = (
        transformers.GPTNeoXForCausalLM(transformers.GPTNeoXConfig(**shape)) for _ in "ab"
    )
    saved.save_pretrained(folder, max_shard_size="100KB")
    convert("import", str(folder), str(folder / "saved"))
    convoy.Checkpointer(folder / "saved").load({"model": model})
    torch.testing.assert_close(model.state_dict(), saved.state_dict(), rtol=0, atol=0)


@pytest.mark.slow
def test_a_folder_of_transformers_loads_although_it_has_older_names(tmp_path):
    on_ranks(1, load_renamed, tmp_path)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_folder_of_accelerate_brings_all_its_models(tmp_path):
    for name in ("model.safetensors", "model_1.safetensors"):
        save_file({"weight": torch.ones(1)}, tmp_path / name)
    dcp.save(
        {"optimizer": make()[1].state_dict()}, checkpoint_id=tmp_path / "optimizer_0", no_dist=True
    )
    convert("import", str(tmp_path), str(tmp_path / "saved"))
    convoy.Checkpointer(tmp_path / "saved").load(state := {})
    assert state.keys() == {"model", "model_1", "optimizer"}


class MakesAFile:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return open, (self.path, "w")


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_no_source_can_run_code_and_a_broken_one_is_named(tmp_path):
    def refusal(source):
        error = error_of(lambda: convert("import", str(tmp_path / source), str(tmp_path / "saved")))
        assert isinstance(error, ValueError | OSError)
        assert not list(tmp_path.glob("saved/*/manifest.json"))
        return str(error)

    code, weights = MakesAFile(tmp_path / "ran"), {"w": torch.ones(300)}
    torch.save({"model": weights, "more": code}, tmp_path / "code.pt")
    assert "only tensors and plain values" in refusal("code.pt")
    dcp.save({"model": weights, "more": code}, checkpoint_id=tmp_path / "item", no_dist=True)
    assert "only tensors and plain values" in refusal("item")
    (tmp_path / "item/.metadata").write_bytes(pickle.dumps(code))
    assert "none of DCP's own classes" in refusal("item")
    assert not (tmp_path / "ran").exists()

    dcp.save(weights, checkpoint_id=tmp_path / "short", no_dist=True)
    os.truncate(tmp_path / "short/__0_0.distcp", 500)
    assert "__0_0.distcp as a file of DCP: it is cut short" in refusal("short")
    torch.save(weights, tmp_path / "flipped.pt")
    data = (tmp_path / "flipped.pt").read_bytes()
    (tmp_path / "flipped.pt").write_bytes(data.replace(b"\x80\x3f", b"\x81\x3f", 1))
    assert "Bad CRC" in refusal("flipped.pt")
    (tmp_path / "pointer.bin").write_text("version https://git-lfs.github.com/spec/v1\n")
    assert "a file of another kind" in refusal("pointer.bin")
    (tmp_path / "hub").mkdir()
    assert "none of model.safetensors" in refusal("hub")
    index = tmp_path / "hub/model.safetensors.index.json"
    index.write_text('{"weight_map": {"w": "../other.safetensors"}}')
    assert "outside its folder" in refusal("hub")
    index.write_text('{"weight_map": {"w": "1.safetensors"}}')
    assert "1.safetensors is missing" in refusal("hub")
    (tmp_path / "hub/1.safetensors").write_text("version https://git-lfs.github.com/spec/v1\n")
    assert "cannot read" in refusal("hub")
    assert "does not exist" in refusal("nothing")
