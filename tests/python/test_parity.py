"""Several ranks train like one process that takes the whole batch."""

import json

import parity
import pytest
import torch
import torch.distributed as dist
from launching import SCRIPTS, TORCHRUN
from ranks import join, on_ranks

import convoy


def train(batch, variant=None):
    job = join()
    model = parity.make_net(job.rank, job.device, with_unused=variant == "unused")
    if variant == "compiled inside":
        model = torch.compile(model, backend="aot_eager")
    if variant != "optimizer only":
        model = convoy.DataParallel(
            model,
            find_unused_parameters=variant == "unused",
            last_comm_buffer_size=0.01,
            process_group=dist.new_group(backend="gloo") if variant == "gloo" else None,
        )
    if variant == "compiled outside":
        model = torch.compile(model)
    optimizer = convoy.DistributedOptimizer(parity.adam(model), model=model)
    pieces = 3 if variant == "no_sync" else 1
    clear = variant != "never cleared"
    return parity.train(
        model, optimizer, batch, job.rank, job.world_size, pieces, clear, job.device
    )


@pytest.mark.parametrize(
    ("size", "batch", "variant"),
    [
        (2, 2, None),
        (2, 2, "unused"),
        (2, 2, "never cleared"),
        (2, 12, "no_sync"),
        (2, 2, "optimizer only"),
        (2, 2, "gloo"),
        (2, 2, "compiled inside"),
        (2, 2, "compiled outside"),
        (3, 12, None),
        (4, 12, None),
    ],
)
def test_the_mean_loss_is_that_of_one_process(size, batch, variant):
    losses = on_ranks(size, train, batch, variant)
    parity.assert_parity(losses, batch, clear=variant != "never cleared")


@pytest.mark.slow
@pytest.mark.parametrize("launcher", [None, TORCHRUN], ids=["convoy run", "torchrun"])
@pytest.mark.parametrize("kind", ["library", "convoy"], ids=["DataParallel", "stock DDP"])
def test_parity_under_each_launcher(run, tmp_path, launcher, kind):
    run("--nproc-per-node=2", SCRIPTS / "train_parity.py", kind, 2, launcher=launcher)
    parity.assert_parity([json.loads((tmp_path / f"losses.{r}").read_text()) for r in (0, 1)], 2)


def train_sharded():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    job = join()
    mesh = init_device_mesh("cpu", (2, job.world_size // 2), mesh_dim_names=("copies", "shards"))
    model = parity.make_net()
    fully_shard(model.features, mesh=mesh)
    fully_shard(model, mesh=mesh)
    optimizer = convoy.DistributedOptimizer(parity.adam(model))
    return parity.train(model, optimizer, 12, job.rank, job.world_size)


def test_fsdp2_trains_on_a_mesh_of_subgroups():
    parity.assert_parity(on_ranks(4, train_sharded), 12)
