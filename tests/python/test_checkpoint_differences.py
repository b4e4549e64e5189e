"""Ranks that hold different state, and DTensors on any mesh."""

import json

import torch
import torch.distributed as dist
from exact import describe, differences
from ranks import error_of, join, on_ranks
from safetensors.torch import load_file
from test_checkpointer import command
from torch import nn

import convoy

LARGE = (1500, 1500)  # Beyond the size that every save compares in full.


def stage_state(seed):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(200, 200), nn.Linear(200, 2))
    model[1].load_state_dict({"weight": torch.ones(2, 200), "bias": torch.ones(2)})
    model[1].requires_grad_(seed == 0)
    model.register_buffer("queue", torch.randn(200, 200))
    optimizer = torch.optim.SGD([nn.Parameter(torch.ones(1))], lr=seed)
    return {
        "model": model,
        "optimizer": optimizer,
        "loss": [torch.tensor([float(seed)])],
        "seen": {"count": seed},
    }


def save_stages(folder):
    job = join()
    with convoy.Checkpointer(folder) as checkpointer:
        checkpointer.save(1, stage_state(job.rank % 2))


def load_stages(folder):
    job, checkpointer = join(), convoy.Checkpointer(folder)
    expected = {name: describe(value) for name, value in stage_state(job.rank % 2).items()}
    state, small = stage_state(9), {"loss": [torch.zeros(1)], "seen": {}}
    marked = {name: convoy.PerRank(stage_state(9)[name]) for name in ("model", "optimizer")}
    refusal = error_of(lambda: checkpointer.load(state))
    checkpointer.load(small)
    checkpointer.load(marked)
    loaded = {**small, **marked} if refusal else state
    return str(refusal), differences(expected, {k: describe(v) for k, v in loaded.items()})


def test_each_rank_gets_back_what_it_held_and_another_count_is_refused(tmp_path, capfd):
    on_ranks(3, save_stages, tmp_path)
    assert on_ranks(3, load_stages, tmp_path) == [("None", [])] * 3
    parts = [set(load_file(path)) for path in sorted(tmp_path.glob("*/*.safetensors"))]
    own = {"model.0.weight@1", "model.0.bias@1", "model.queue@1", "loss.0@1"}
    assert parts[1:] == [own, set()]  # What equals rank 0's is stored once.
    for refusal, wrong in on_ranks(2, load_stages, tmp_path):
        assert "'model.0.weight' differed between the 3 ranks that saved it" in refusal
        assert wrong == []
    assert "rank 0's values where each rank" in command("export", tmp_path, tmp_path / "out")


def drift_apart(folder):
    """Returns what each rank loads after each change."""
    torch.set_num_threads(1)
    job = join()
    state, results = {"all": torch.zeros(LARGE), "one": torch.zeros(LARGE)}, []

    def save_and_load(saves):
        for _ in range(saves):
            checkpointer.save(1, state)
        loaded = {name: torch.empty(LARGE) for name in state}
        checkpointer.load(loaded)
        results.append(all(torch.equal(loaded[name], state[name]) for name in state))

    with convoy.Checkpointer(folder, keep=1) as checkpointer:
        save_and_load(1)
        state["all"] += job.rank
        save_and_load(1)  # A sample shows that.
        state["one"][701, 33] = job.rank
        save_and_load(9)  # By now a full comparison has shown that.
        save_and_load(1)  # It is remembered.
    return results


def test_ranks_that_drift_apart_later_are_found(tmp_path):
    assert on_ranks(2, drift_apart, tmp_path) == [[True] * 4] * 2


def meshes_of(ranks):
    from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

    mesh = init_device_mesh("cpu", (ranks // 2, 2), mesh_dim_names=("dp", "tp"))
    return mesh, DeviceMesh("cpu", [ranks - 1, ranks - 2])


def whole_of(name, fill):
    shape = () if name == "scalar" else (7, 5) if name.startswith("uneven") else (12, 8)
    return torch.arange(float(torch.Size(shape).numel())).view(shape) * fill


def sharded_state(ranks, fill):
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor
    from torch.distributed.tensor.placement_types import _StridedShard

    mesh, two_ranks = meshes_of(ranks)
    placed = {
        "rows and columns": (mesh, [Shard(0), Shard(1)]),
        "rows twice": (mesh, [Shard(0), Shard(0)]),
        "hybrid": (mesh, [Replicate(), Shard(0)]),
        "scalar": (mesh, [Replicate(), Replicate()]),
        "fsdp over tensor parallel": (mesh, [_StridedShard(0, split_factor=2), Shard(0)]),
        "fused projections": (mesh["tp"], [_StridedShard(0, split_factor=3)]),
        "strided both ways": (
            mesh,
            [_StridedShard(1, split_factor=2), _StridedShard(0, split_factor=3)],
        ),
        "one side": (mesh["tp"], [Shard(1)]),
        "some ranks": (two_ranks, [Shard(0)]),
        "uneven": (mesh, [Shard(1), Shard(1)]),
        "uneven strided": (mesh["tp"], [_StridedShard(0, split_factor=2)]),
    }
    return {
        name: distribute_tensor(whole_of(name, fill), *where, src_data_rank=None)
        for name, where in placed.items()
    }


def rank_dependent(ranks, fill):
    from torch.distributed.tensor import DTensor, Partial, Shard

    mesh, local = meshes_of(ranks)[0], torch.full((2, 3), float(fill * (dist.get_rank() + 1)))
    return {
        "sum": [DTensor.from_local(local, mesh, [Partial(), Shard(0)])],
        "stage": [DTensor.from_local(local * 2, mesh["tp"], [Shard(0)])],
        "marked": convoy.PerRank(DTensor.from_local(local * 3, mesh["tp"], [Shard(1)])),
    }


def use_meshes(folder, saves):
    ranks = join().world_size
    expected = {"shards": sharded_state(ranks, 1), **rank_dependent(ranks, 1)}
    fresh = {"shards": sharded_state(ranks, 0), **rank_dependent(ranks, 0)}
    expected["later"], fresh["later"] = {"x": expected["shards"]["strided both ways"] * 2}, {}
    with convoy.Checkpointer(folder) as checkpointer:
        if saves:
            checkpointer.save(1, expected)
        outcomes = {}
        for name in fresh:
            part = {"shards": fresh["shards"], name: fresh[name]}
            error = error_of(lambda part=part: checkpointer.load(part))
            outcomes[name] = str(error or describe(part[name]) == describe(expected[name]))
    return outcomes


def test_dtensors_on_any_mesh_come_back_and_reshard(tmp_path):
    exact = dict.fromkeys(["shards", "sum", "stage", "marked", "later"], "True")
    assert on_ranks(4, use_meshes, tmp_path, True) == [exact] * 4
    assert "whole" in command("verify", tmp_path)
    for outcome in on_ranks(2, use_meshes, tmp_path, False):
        assert [outcome[name] for name in ("shards", "marked", "later")] == ["True"] * 3
        assert "'sum.0' differed between the 4 ranks" in outcome["sum"]
        assert "'stage.0' differed between the 4 ranks" in outcome["stage"]
    command("export", tmp_path, tmp_path / "out", "--key=shards")
    exported = load_file(tmp_path / "out" / "model.safetensors")
    assert len(exported) == 11
    assert [name for name, t in exported.items() if not torch.equal(t, whole_of(name, 1))] == []


def save_rows(folder, alone):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import Shard, distribute_tensor

    job = join()
    rows = distribute_tensor(torch.arange(8.0), init_device_mesh("cpu", (2,)), [Shard(0)])
    group = [dist.new_group([rank]) for rank in range(2)][job.rank] if alone else None
    checkpointer = convoy.Checkpointer(folder / str(job.rank * alone), process_group=group)
    checkpointer.save(1, {"rows": rows})
    return str(error_of(checkpointer.close))


def test_shards_that_leave_a_gap_are_never_committed_and_never_called_whole(tmp_path):
    import xxhash

    for error in on_ranks(2, save_rows, tmp_path, True):
        assert "no restart could load it, since the shards of the tensor 'rows'" in error
    assert not list(tmp_path.glob("*/*/manifest.json"))

    assert on_ranks(2, save_rows, tmp_path, False) == ["None"] * 2
    (path,) = tmp_path.glob("*/*/manifest.json")
    manifest = json.loads(path.read_text())
    del manifest["checksum"]
    manifest["parts"][1]["pieces"][0]["offsets"] = [3]
    rest = json.dumps(manifest)[1:]
    path.write_text(f'{{"checksum":"{xxhash.xxh3_64_hexdigest(rest.encode())}",{rest}')
    assert "'rows' overlap or leave a gap" in command("verify", tmp_path / "0", code=1)
