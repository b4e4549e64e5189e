"""Training on the device of accelerated.py. The GPU kit runs these tests on a real one."""

import os
import signal

import accelerated
import pytest
import torch
import torch.distributed as dist
from accelerated import DEVICE, VISIBLE, Transformer, digest, join, windows
from commit_log import assert_no_step_lost, commits, team_of
from launching import PROGRAMS_FOLDER, wait_until
from ranks import on_ranks
from strategic import SETTINGS, Net, batch, strategy_of

import convoy

SCRIPT = accelerated.__file__


def losses_of(model, optimizer, rank=0, size=1):
    losses = []
    for step in range(5):
        losses.append(model(windows()[12 * step : 12 * step + 12][rank::size]))
        losses[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
    return [loss.item() for loss in losses]


def train_in_parallel(variant):
    job = join()
    model = Transformer(is_noisy=False).to(job.device)
    model.head.bias.data.add_(job.rank)  # Only a broadcast makes the ranks equal.
    if variant != "optimizer only":
        name = os.environ.get("CONVOY_DEVICE_BACKEND")
        name = name or dist.get_default_backend_for_device(job.device)
        group = dist.new_group(backend=name) if variant == "torch's own group" else None
        model = convoy.DataParallel(model, last_comm_buffer_size=0.01, process_group=group)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    optimizer = convoy.DistributedOptimizer(optimizer, model=model)
    return losses_of(model, optimizer, job.rank, job.world_size)


@pytest.mark.parametrize(
    ("size", "variant"),
    [(2, "plain"), (3, "plain"), (2, "optimizer only"), (2, "torch's own group")],
)
def test_parity_with_one_process_on_the_cpu(size, variant):
    model = Transformer(is_noisy=False)
    expected = losses_of(model, torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9))
    by_rank = on_ranks(size, train_in_parallel, variant)
    assert by_rank[0] != by_rank[1]
    means = torch.tensor(by_rank, dtype=torch.float64).mean(0).tolist()
    print("largest difference:", max(abs(a - b) for a, b in zip(means, expected, strict=True)))
    assert means == pytest.approx(expected, abs=1e-4 if DEVICE == "xpu" else 1e-5)


def weights_under(job, device, *switches):
    torch.manual_seed(0)
    model = convoy.DataParallel(Net(dropout=0).to(device))
    kind = torch.optim.Adam if "lamb" in switches else torch.optim.SGD
    options = {"momentum": 0.9} if kind is torch.optim.SGD else {"eps": 1e-3}
    inner = kind(model.parameters(), lr=0.01, **options)
    optimizer = convoy.DistributedOptimizer(inner, strategy_of(*switches), model)
    for step in range(6):
        x, y = (tensor.to(device) for tensor in batch(step, job.rank))
        with optimizer.autocast():
            loss = torch.nn.functional.cross_entropy(model(x), y)
        optimizer.minimize(loss, clip_norm=5.0)
    optimizer.flush()
    return {name: tensor.cpu() for name, tensor in model.state_dict().items()}


def compare_strategies():
    job = join()
    for switch in SETTINGS:
        found, expected = (weights_under(job, device, switch) for device in (job.device, "cpu"))
        tolerance = 2e-3 if switch in ("amp", "fp16_allreduce") else 1e-5
        torch.testing.assert_close(
            found, expected, rtol=0, atol=tolerance, msg=lambda text, s=switch: f"{s}: {text}"
        )
    mixed = "amp", "sync_batch_norm", "fp16_allreduce"
    plain = weights_under(job, job.device, *mixed)
    saving = weights_under(job, job.device, *mixed, "recompute", "sharding")
    torch.testing.assert_close(saving, plain, rtol=0, atol=1e-5)
    return plain["gain"].item()


def test_each_strategy_trains_as_on_the_cpu():
    first, second = on_ranks(2, compare_strategies)
    assert first == second != 1


def save_and_load(folder, memory_limit):
    job = join()
    torch.manual_seed(0)
    values = {
        "large": torch.randn(3001, 3001).t(),  # More than a staging buffer, and not contiguous.
        "odd": torch.randn(7).bfloat16()[1:6],
        "scalar": torch.tensor(5),
        "empty": torch.zeros(0, 3),
        "flags": torch.rand(9) < 0.5,
        "own": torch.full((40_000,), 1.0),
    }
    values["own"][-1] += job.rank
    state = {name: torch.zeros_like(value, device=job.device) for name, value in values.items()}
    for name, value in values.items():
        state[name].copy_(value, non_blocking=True)  # This may still be queued at the save.
    with convoy.Checkpointer(folder, memory_limit=memory_limit) as checkpointer:
        checkpointer.save(1, state)
        for tensor in state.values():
            tensor.zero_()
        assert checkpointer.load(state) == 1
    assert {tensor.device for tensor in state.values()} == {job.device}
    return [name for name, value in values.items() if not state[name].cpu().equal(value)]


@pytest.mark.parametrize(
    ("size", "memory_limit"),
    [(1, None), (2, None), (2, 0)],
    ids=["alone", "snapshot", "no snapshot"],
)
def test_a_checkpoint_holds_the_values_that_were_queued_at_the_save(tmp_path, size, memory_limit):
    """Several ranks first compare their values, which waits for the device. One alone does not."""
    assert on_ranks(size, save_and_load, tmp_path, memory_limit) == [[]] * size


def train_sharded(folder, epochs):
    from torch.distributed.fsdp import fully_shard

    job = join(checkpoint_dir=folder)
    mesh = dist.device_mesh.DeviceMesh.from_group(job.process_group, job.device.type)
    model = Transformer().to(job.device)
    for part in (*model.blocks, model):
        fully_shard(part, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.003)
    job.track(model=model, optimizer=optimizer)
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        for epoch in job.epochs(epochs):
            model(windows()[4 * epoch + 2 * job.rank :][:2]).backward()
            optimizer.step()
            optimizer.zero_grad()
    return model.head.weight.to_local().tolist()


def test_fsdp2_with_dropout_resumes_exactly(tmp_path):
    halfway = on_ranks(2, train_sharded, tmp_path / "broken", 2)
    resumed = on_ranks(2, train_sharded, tmp_path / "broken", 4)
    assert resumed == on_ranks(2, train_sharded, tmp_path / "whole", 4) != halfway


def train_in(folder, steps):
    os.chdir(folder)
    return accelerated.train(steps)


def test_a_transformer_gets_the_same_bits_on_any_number_of_workers(tmp_path):
    digests = [each for size in (1, 2, 3, 5) for each in on_ranks(size, train_in, tmp_path, 4)]
    print("digest:", digests[0])
    assert len(set(digests)) == 1
    assert len({commit.digest for commit in commits(tmp_path)}) == 4


def test_cpp_gets_the_same_bits_on_any_number_of_workers(run):
    """The simulated device is a Python module, so in its place the program takes the CPU."""
    program = PROGRAMS_FOLDER / "steady"
    shared = ["/bin/sh", "-c", 'NCCL_HOSTID=process-$$ NCCL_SOCKET_IFNAME=lo exec "$0" "$@"']
    words = [program, "2", *(["cuda"] if DEVICE == "cuda" else [])]
    jobs = [run(f"--nproc-per-node={size}", *shared, *words, env=VISIBLE) for size in (1, 3)]
    assert "digest" in jobs[0].out
    assert jobs[0].out == jobs[1].out


def assert_undisturbed_bits(folder):
    done = commits(folder)
    (folder / "alone").mkdir()
    on_ranks(1, train_in, folder / "alone", max(commit.step for commit in done) + 1)
    expected = [commit.digest for commit in commits(folder / "alone")]
    assert [commit for commit in done if commit.digest != expected[commit.step]] == []
    assert_no_step_lost(folder)


def suffer(job, folder, fault):
    (folder / fault).touch()
    wait_until(lambda: not (folder / fault).exists(), lambda: job.err)


@pytest.mark.slow
def test_kills_change_no_bit_and_lose_no_step(launch, tmp_path):
    saves = "--checkpoint-dir=saved", "--save-interval=0.5"
    job = launch("--nproc-per-node=3", *saves, SCRIPT, -1, env=VISIBLE)
    faults = ["forward.0", "commit.1", "evaluation.2", "commit.0"]
    for fault in faults:
        team_of(tmp_path, 3, job)
        suffer(job, tmp_path, fault)
    os.kill(team_of(tmp_path, 3, job)[1], signal.SIGKILL)
    team_of(tmp_path, 3, job)
    job.signal(signal.SIGTERM).finish(128 + signal.SIGTERM)
    assert job.err.count("replacing a worker") == len(faults) + 1
    assert "drifted" not in job.err
    assert_undisturbed_bits(tmp_path)


def train_and_drift(drifts):
    job = join()
    model = Transformer().to(job.device)
    optimizer = torch.optim.SGD(model.parameters())
    job.track(model=model, optimizer=optimizer)
    for step in job.steps(windows()[:12], batch=6, shards=3):
        for text in step:
            step.backward(model(text))
        step.commit(optimizer)
        if drifts and (step.index, job.rank) == (1, 0):
            model.head.weight.data[3, 4:6].neg_()  # A plain sum of words would miss two signs.
    return digest(model)


def test_a_replica_that_drifts_gets_the_state_of_the_others():
    assert on_ranks(3, train_and_drift, True) == on_ranks(3, train_and_drift, False)


def determinism_inside(deterministic):
    job = join()
    model = Transformer().to(job.device)
    job.track(model=model)
    for step in job.steps(windows()[:1], batch=1, shards=1, deterministic=deterministic):
        is_strict = not torch.is_deterministic_algorithms_warn_only_enabled()
        found = torch.are_deterministic_algorithms_enabled() and is_strict
        list(step)
        step.commit()
    return found, torch.are_deterministic_algorithms_enabled()


@pytest.mark.parametrize("deterministic", [True, False])
def test_determinism_is_strict_and_lasts_as_long_as_the_loop(deterministic):
    expected = deterministic and DEVICE != "cpu", False
    assert on_ranks(1, determinism_inside, deterministic) == [expected]


UNSTEADY_OPERATOR = """
import sys, torch, accelerated
job = accelerated.join()
model = torch.nn.Linear(2, 2).to(job.device)
job.track(model=model)
for step in job.steps([0], batch=1, shards=1, deterministic=sys.argv[1] == "strict"):
    for index in step:
        model.bias.detach().put_(index.to(job.device), torch.ones(1, device=job.device))
    step.commit()
"""


def test_an_operator_without_a_deterministic_form_is_named_with_the_way_out(run, tmp_path):
    (tmp_path / "train.py").write_text(UNSTEADY_OPERATOR)
    run("train.py", "fast", env=VISIBLE)
    job = run("--max-restarts=0", "train.py", "strict", env=VISIBLE, code=int(DEVICE != "cpu"))
    advice = "because of put_. Replace that operator, or give job.steps deterministic=False"
    assert (advice in job.err) == (DEVICE != "cpu")
