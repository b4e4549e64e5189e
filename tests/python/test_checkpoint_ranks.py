"""Checkpoints of several ranks, and of processes that are killed."""

import itertools
import multiprocessing
import os
import random
import resource
import signal
import time

import pytest
import torch
from observing import command
from ranks import error_of, join, on_ranks
from states import assert_same, make_trained
from torch import nn

import convoy


def wide_state(value):
    return {f"t{i}": torch.full((100_000,), float(value + i)) for i in range(6)}


def save_wide(folder):
    job = join()
    norm = nn.BatchNorm1d(2)
    norm.running_mean += job.rank
    own = convoy.PerRank({"rank": job.rank, "t": torch.ones(job.rank + 1)})
    with convoy.Checkpointer(folder) as checkpointer:
        checkpointer.save(4, {"wide": wide_state(1), "own": own, "norm": norm})


def load_wide(folder):
    join()
    state = {"wide": wide_state(0), "own": convoy.PerRank("untouched"), "norm": nn.BatchNorm1d(2)}
    step = convoy.Checkpointer(folder).load(state)
    assert_same(state["wide"], wide_state(1))
    own = state["own"].value
    return step, own if own == "untouched" else len(own["t"]), state["norm"].running_mean[0].item()


def test_replicated_state_is_written_once_and_own_state_by_each(tmp_path):
    on_ranks(2, save_wide, tmp_path)
    sizes = [path.stat().st_size for path in tmp_path.glob("*/*.safetensors")]
    assert sizes == [pytest.approx(1_200_000, abs=2000)] * 2
    assert on_ranks(1, load_wide, tmp_path) == [(4, 1, 0.0)]
    assert on_ranks(3, load_wide, tmp_path) == [(4, 1, 0.0), (4, 2, 1.0), (4, "untouched", 0.0)]


def make_mistakes(folder):
    job = join()
    checkpointer = convoy.Checkpointer(folder)
    errors = [
        error_of(lambda: checkpointer.save(1, {"x": torch.zeros(job.rank + 1)})),
        error_of(lambda: checkpointer.save(job.rank, {"x": 1})),
        error_of(lambda: checkpointer.save(1, {"x": convoy.PerRank(object() if job.rank else 0)})),
    ]
    checkpointer.save(2, wide_state(2))
    checkpointer.wait()
    if job.rank == 1:  # Its snapshots count as files too, so it also takes the slow path.
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, resource.RLIM_INFINITY))
    checkpointer.save(3, wide_state(3))
    errors.append(error_of(checkpointer.wait))
    return [str(error) for error in errors], checkpointer.load(wide_state(0))


def test_a_mistake_or_a_failed_write_on_one_rank_is_an_error_on_all(tmp_path):
    for errors, step in on_ranks(2, make_mistakes, tmp_path):
        assert "rank 0 has 'x' as F32 [1] where rank 1 has 'x' as F32 [2]" in errors[0]
        assert "rank 0 saves step 0, but rank 1 step 1" in errors[1]
        assert "cannot save 'x'" in errors[2]
        assert "step 3 was not stored" in errors[3]
        assert "File too large" in errors[3]
        assert step == 2


def sharded(folder, steps):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    job = join()
    torch.manual_seed(steps)
    model = nn.Sequential(nn.Embedding(7, 4), nn.Linear(4, 7, bias=False), nn.Linear(7, 1))
    model[1].weight = model[0].weight
    if job.world_size > 1:
        fully_shard(model, mesh=init_device_mesh("cpu", (job.world_size,)))
    optimizer = torch.optim.AdamW(model.parameters())
    state = {"model": model, "optimizer": optimizer}
    with convoy.Checkpointer(folder) as checkpointer:
        checkpointer.load(state)
        for _ in range(steps):
            model(torch.arange(7)).sum().backward()
            optimizer.step()
        if steps:
            checkpointer.save(steps, state)
    moments = [optimizer.state[p]["exp_avg_sq"] for p in model.parameters()]
    tensors = [*model.state_dict().values(), *moments]
    whole = [(t.full_tensor() if job.world_size > 1 else t).tolist() for t in tensors]
    model(torch.arange(7)).sum().backward()
    optimizer.step()
    return whole


def test_shards_load_on_any_number_of_ranks(tmp_path):
    saved = on_ranks(2, sharded, tmp_path, 2)[0]
    assert on_ranks(1, sharded, tmp_path, 0) == [saved]
    assert on_ranks(3, sharded, tmp_path, 0) == [saved] * 3


def save_for_ever(folder, committed):
    torch.set_num_threads(1)
    checkpointer = convoy.Checkpointer(folder, keep=1)
    state = wide_state(0)
    for step in itertools.count((checkpointer.load(state) or 0) + 1):
        checkpointer.save(step, wide_state(step))
        if step % 2:
            checkpointer.wait()
            os.write(committed.fileno(), step.to_bytes(8, "little"))


def kill_and_check(folder):
    """In a small process, so that its forks are quick."""
    torch.set_num_threads(1)
    moments = random.Random(0)
    unfinished = 0
    for _ in range(200):
        reader, writer = multiprocessing.Pipe(duplex=False)
        if (child := os.fork()) == 0:
            try:
                save_for_ever(folder, writer)
            finally:
                os._exit(1)
        writer.close()
        heard = os.read(reader.fileno(), 8)
        time.sleep(moments.random() / 50)  # The moment of the kill, not a wait.
        os.kill(child, signal.SIGKILL)
        assert os.waitpid(child, 0)[1] == signal.SIGKILL
        heard += os.read(reader.fileno(), 1 << 16)
        state = wide_state(0)
        step = convoy.Checkpointer(folder).load(state)
        assert step >= int.from_bytes(heard[-8:], "little") > 0
        assert_same(state, wide_state(step))
        unfinished += any(not (f / "manifest.json").exists() for f in folder.glob("step-*"))
    return unfinished


@pytest.mark.slow
def test_after_each_of_200_kills_the_last_committed_checkpoint_or_a_newer_loads(tmp_path):
    (unfinished,) = on_ranks(1, kill_and_check, tmp_path)
    assert unfinished >= 10, "too few kills fell inside a save to show anything"
    command("checkpoint", "verify", tmp_path)


def save_once(folder):
    return str(error_of(lambda: convoy.Checkpointer(folder).save(2, {"x": 2})))


def test_a_second_job_is_refused_until_the_first_has_let_go(tmp_path):
    with convoy.Checkpointer(tmp_path) as first:
        first.save(1, {"x": 1})
        (refusal,) = on_ranks(1, save_once, tmp_path)
    assert f"another job saves into {tmp_path}, from process {os.getpid()}" in refusal
    assert on_ranks(1, save_once, tmp_path) == ["None"]


def round_trip(url, environment, saving):
    os.environ.update(environment)
    torch.set_num_threads(1)
    join()
    state = {**make_trained(steps=int(saving)), "wide": wide_state(int(saving))}
    with convoy.Checkpointer(url, keep=1) as checkpointer:
        for step in (1, 2) if saving else ():
            checkpointer.save(step, state)
            checkpointer.wait()
        step = checkpointer.load(state)
    assert_same(state, {**make_trained(steps=1), "wide": wide_state(1)})
    return step


@pytest.mark.slow
@pytest.mark.parametrize("service", ["s3", "webhdfs"])
def test_checkpoints_work_on_remote_storage(request, service):
    server = request.getfixturevalue("s3" if service == "s3" else "hdfs")
    url = (server.url if service == "s3" else server.web_url)("checkpoints of 'ü' *")
    assert on_ranks(2, round_trip, url, server.env, True) == [2, 2]
    assert on_ranks(1, round_trip, url, server.env, False) == [2]
    verified = command("checkpoint", "verify", url, env=server.env).stdout
    assert verified == "step-00000002.1.2  whole\n"


def test_an_outage_never_reads_as_no_checkpoint(monkeypatch, dead_port):
    monkeypatch.setenv("CONVOY_STORAGE_TIMEOUT", "0.2")
    with pytest.raises(OSError, match="webhdfs://"):
        convoy.Checkpointer(f"webhdfs://127.0.0.1:{dead_port}/run").load({})
