"""What only the simulated accelerator can show: waits, memory, and faults inside a collective."""

import ctypes
import os
import signal
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from accelerated import Transformer, digest, join, windows
from commit_log import team_of
from launching import clean_environment, wait_until
from ranks import error_of, on_ranks
from test_accelerator import SCRIPT, assert_undisturbed_bits, suffer, train_in

import convoy

BFLOAT16 = {"amp": True, "amp_configs": {"dtype": "bfloat16", "use_loss_scaling": False}}


def test_the_host_faults_on_the_devices_memory():
    touch = (
        "import ctypes, simulated, torch; ctypes.string_at(torch.ones(1).to('sim').data_ptr(), 1)"
    )
    result = subprocess.run([sys.executable, "-c", touch], env=clean_environment())
    assert result.returncode == -signal.SIGSEGV


def leave_out_waits():
    job = join()
    ones, seen = torch.ones(1, device=job.device), []
    work = dist.all_reduce(ones, async_op=True)
    seen.append(ones.item())
    work.wait()
    host = torch.zeros(1, pin_memory=True).copy_(ones, non_blocking=True)
    seen.append(host.item())
    torch.accelerator.synchronize()
    seen.append(host.item())
    ones.copy_(torch.zeros(1), non_blocking=True)
    with torch.Stream("sim"):
        seen.append(ones.item())
    return [*seen, ones.item()]


def test_each_missing_wait_gives_an_old_value():
    assert on_ranks(2, leave_out_waits) == [[1, 0, 2, 2, 0]] * 2


def count_data_parallel(settings):
    job = join()
    model = convoy.DataParallel(Transformer().to(job.device))
    inner = torch.optim.AdamW(model.parameters())
    optimizer = convoy.DistributedOptimizer(inner, convoy.Strategy(**settings), model)
    counts = []
    for text in windows()[job.rank :][:12].split(3):
        torch.accelerator.synchronize()
        on_host = job.process_group._get_sequence_number_for_group()
        with torch.sim.counting() as counted:
            with optimizer.autocast():
                loss = model(text)
            optimizer.minimize(loss, clip_norm=1.0)
        on_host = job.process_group._get_sequence_number_for_group() - on_host
        counts.append((counted.synchronizations, on_host, counted.collectives))
    return set(counts)


@pytest.mark.parametrize(
    ("settings", "waits", "on_device"),
    [({}, 0, 3), (BFLOAT16, 0, 3), ({"amp": True}, 1, 3), ({"sharding": True}, 0, 4)],
    ids=["plain", "bfloat16", "float16", "sharding"],
)
def test_the_waits_and_collectives_of_a_data_parallel_step(settings, waits, on_device):
    """On the device there is one bucket, and a broadcast for each type of buffer."""
    assert on_ranks(4, count_data_parallel, settings) == [{(waits, 1, on_device)}] * 4


def train_with_overflows(is_fused):
    job = join()
    model = convoy.DataParallel(Transformer().to(job.device))
    inner = torch.optim.AdamW(model.parameters(), fused=True)
    inner.param_groups[0]["fused"] = is_fused  # As the state of another AdamW would set it.
    scaling = {"incr_every_n_steps": 2, "decr_every_n_nan_or_inf": 1, "init_loss_scaling": 64}
    optimizer = convoy.DistributedOptimizer(inner, convoy.Strategy(amp=True, amp_configs=scaling))
    norms = []
    with torch.sim.counting() as counted:
        for index, text in enumerate(windows()[job.rank :][:21].split(3)):
            optimizer.backward(model(text) * (torch.inf if (index, job.rank) == (3, 1) else 1))
            norms.append(optimizer.clip_gradients(1.0))
            optimizer.step()
            optimizer.zero_grad()
    skipped = [index for index, norm in enumerate(norms) if norm.isnan().item()]
    return counted.synchronizations, skipped, optimizer.loss_scale, model.module.head.bias.tolist()


def test_a_fused_optimizer_skips_an_overflow_without_a_wait():
    (fused, _), (plain, _) = (on_ranks(2, train_with_overflows, fused) for fused in (True, False))
    assert (fused[0], plain[0]) == (0, 7)
    assert fused[1:3] == plain[1:3] == ([3], pytest.approx(64 * 2 * 0.8 * 2))
    assert fused[3] == pytest.approx(plain[3], abs=1e-6)


def run_ahead(folder):
    job = join()
    model = Transformer().to(job.device)
    model.register_buffer("cache", torch.zeros(1, device=job.device))
    wrapped, caches, errors = convoy.DataParallel(model), [], []
    for index in range(5):
        if (index, job.rank) == (1, 1):
            wait_until((folder / "ahead").exists)
        model.cache = torch.full((1 + (index >= 2),), job.rank + 1.0, device=job.device)
        wrapped(windows()[:2]).backward()
        if index == 1:
            (folder / "ahead").touch()
        caches.append(model.cache.tolist()[0])
    for _ in range(2 - job.rank):
        loss = wrapped(windows()[:2])
        errors.append(error_of((model.head.bias.sum() if job.rank else loss).backward))
        if len(errors) == 1:
            torch.accelerator.synchronize()
    return caches, ["no gradient reached" in str(error) for error in errors]


def test_a_data_parallel_host_does_not_wait_for_its_peers(tmp_path):
    first, second = on_ranks(2, run_ahead, tmp_path)
    # The buffer that grew is sent again from the pass after.
    assert (first[0], second[0]) == ([1] * 5, [1, 1, 2, 1, 1])
    assert (first[1], second[1]) == ([False, True], [True])


def update_a_large_sharded_model():
    job = join()
    weight = torch.nn.Parameter(torch.zeros(67_201, 1000, device=job.device))
    inner = torch.optim.SGD([weight], lr=1.0)
    optimizer = convoy.DistributedOptimizer(inner, convoy.Strategy(sharding=True))
    rows = torch.arange(len(weight), dtype=torch.float32)[:, None]
    weight.grad = (-rows).to(job.device).repeat(1, 1000)
    optimizer.step()
    return bool((weight.cpu() == rows).all())


def test_sharding_gathers_a_weight_that_is_larger_than_one_round():
    assert on_ranks(2, update_a_large_sharded_model) == [True, True]


def count_steps(settings):
    job = join()
    model = Transformer().to(job.device)
    inner = torch.optim.AdamW(model.parameters())
    optimizer = convoy.DistributedOptimizer(inner, convoy.Strategy(**settings), model)
    job.track(model=model, optimizer=optimizer)
    waits, peaks = [], []
    for step in job.steps(windows()[:48], batch=8, shards=4):
        with torch.sim.counting() as counted:
            for text in step:
                with optimizer.autocast():
                    loss = model(text)
                step.backward(loss)
            with torch.sim.counting() as in_commit:
                step.commit(optimizer, clip_norm=1.0)
        waits.append(counted.synchronizations)
        peaks.append(in_commit.peak_bytes / sum(p.nbytes for p in model.parameters()))
    return set(waits[1:]), max(peaks[2:])  # The first step also connects the ranks.


@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize("settings", [{}, {"amp": True}], ids=["plain", "float16"])
def test_a_step_of_job_steps_waits_once(settings, size):
    for waits, peak in on_ranks(size, count_steps, settings):
        assert waits == {1}
        assert peak < 3.2  # Times the gradients: what is sent, what arrives, and the total.


def count_save(folder):
    job = join()
    torch.manual_seed(0)
    state = {f"t{index}": torch.randn(5000).to(job.device) for index in range(200)}
    with convoy.Checkpointer(folder) as checkpointer, torch.sim.counting() as counted:
        checkpointer.save(1, state)
    return counted, sum(tensor.nbytes for tensor in state.values())


def test_a_save_hashes_on_the_device_and_copies_on_a_side_stream(tmp_path):
    for counted, size in on_ranks(2, count_save, tmp_path):
        assert counted.synchronizations <= 2
        assert counted.bytes_to_host_on_default_stream == 200 * 8
        assert counted.bytes_to_host <= size + 200 * 8


def count_comparison():
    job = join()
    model = Transformer().to(job.device)
    job.track(model=model)
    steps = iter(job.steps(windows()[:2], batch=2, shards=2))
    step = next(steps)
    list(step)
    step.commit()
    with torch.sim.counting() as counted:
        assert list(steps) == []  # The loop ends with a comparison.
    return counted.bytes_to_host / sum(p.nbytes for p in model.parameters())


def test_replicas_are_compared_without_copying_them_to_the_host():
    assert 0 < max(on_ranks(2, count_comparison)) < 0.02


@pytest.mark.slow
def test_a_death_while_the_backend_connects_is_one_more_regrouping(launch, tmp_path):
    job = launch("--nproc-per-node=3", SCRIPT, -1)
    victim = team_of(tmp_path, 3, job)[2]
    (tmp_path / "connecting.1").touch()
    os.kill(victim, signal.SIGKILL)
    job.wait_for_event("failure", 2)
    team_of(tmp_path, 3, job)
    job.signal(signal.SIGTERM).finish(128 + signal.SIGTERM)
    assert not (tmp_path / "connecting.1").exists()
    assert_undisturbed_bits(tmp_path)


@pytest.mark.slow
def test_a_hang_in_a_collective_regroups_and_one_in_a_kernel_replaces_its_worker(launch, tmp_path):
    job = launch("--nproc-per-node=2", "--hang-timeout=8", SCRIPT, -1)
    first = team_of(tmp_path, 2, job)
    suffer(job, tmp_path, "lost_collective.1")
    job.wait_for("a collective of simccl on sim:0 made no progress for 8 s")
    assert team_of(tmp_path, 2, job) == first
    suffer(job, tmp_path, "endless_kernel.0")
    job.wait_for("replacing a worker")
    assert set(team_of(tmp_path, 2, job)) & set(first) == {first[1]}
    (tmp_path / "slow_to_connect.any").touch()
    os.kill(first[1], signal.SIGKILL)
    job.wait_for("device backend did not connect within 8 s")  # Either of the two may be first.
    team_of(tmp_path, 2, job)
    job.signal(signal.SIGTERM).finish(128 + signal.SIGTERM)
    assert_undisturbed_bits(tmp_path)


def train_through_the_host(folder):
    os.environ["CONVOY_DEVICE_BACKEND"] = "gloo"
    job = join()
    model = Transformer().to(job.device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.003)
    job.track(model=model, optimizer=optimizer)
    with torch.sim.counting() as counted:
        for step in job.steps(windows(), batch=8, shards=4):
            for text in step:
                step.backward(model(text))
            if step.commit(optimizer, clip_norm=1.0) and step.index == 2:
                break
    return digest(model), counted.collectives


def test_without_a_backend_the_sum_goes_through_the_host_with_the_same_bits(tmp_path):
    (expected,) = on_ranks(1, train_in, tmp_path, 3)
    assert on_ranks(2, train_through_the_host, tmp_path) == [(expected, 0)] * 2


def use_torch_distributed_in_the_loop():
    job = join()
    model = torch.nn.Linear(1, 1).to(job.device)
    job.track(model=model)
    for step in job.steps([0, 1], batch=2, shards=2):
        list(step)
        step.commit()
        gathered = torch.zeros(2, device=job.device)
        dist.all_gather_into_tensor(gathered, torch.full((1,), job.rank + 1.0, device=job.device))
        return gathered.tolist(), str(error_of(lambda: dist.send(model.bias, 1 - job.rank)))


def test_a_devices_tensors_go_to_its_own_backend_in_the_loop():
    """The simulated backend has no send, and says so. Gloo would crash on the pointer."""
    for gathered, error in on_ranks(2, use_torch_distributed_in_the_loop):
        assert gathered == [1, 2]
        assert "simccl does not support send" in error


def variables_at_the_first_backend():
    import simulated

    getenv = ctypes.CFUNCTYPE(ctypes.c_char_p, ctypes.c_char_p)(("getenv", ctypes.CDLL(None)))
    names, seen = [b"TORCH_NCCL_ENABLE_MONITORING", b"TORCH_NCCL_DUMP_ON_TIMEOUT"], []
    simulated.before_connecting.append(lambda: seen.append(list(map(getenv, names))))
    return convoy.init().device.type, seen


def test_the_accelerator_is_the_default_and_nccls_monitor_is_off_before_its_first_group():
    assert on_ranks(1, variables_at_the_first_backend) == [("sim", [[b"0", b"0"]])]


def name_an_unknown_backend():
    os.environ["CONVOY_DEVICE_BACKEND"] = "bkcl"
    return str(error_of(join))


def test_a_backend_that_torch_lacks_is_named():
    assert "no backend 'bkcl' for sim tensors" in on_ranks(1, name_an_unknown_backend)[0]


def run_out_of_batches():
    job = join()
    model = convoy.DataParallel(Transformer().to(job.device))
    return str(error_of(lambda: model(windows()[:2]).backward() if job.rank else job.barrier()))


def test_a_rank_that_runs_out_of_batches_is_an_error_on_both():
    first, second = on_ranks(2, run_out_of_batches)
    assert "barrier" in first
    assert "ran out of batches" in second


@pytest.mark.slow
@pytest.mark.parametrize(
    ("visible", "device", "is_refused"),
    [(None, None, True), ("", None, False), (None, "cpu", False)],
)
def test_a_gpu_that_torch_cannot_use_is_an_error(visible, device, is_refused):
    """In a mount namespace, /dev gets a file with a GPU's name and no driver behind it."""
    environment = clean_environment({"CUDA_VISIBLE_DEVICES": visible})
    if visible is None:
        del environment["CUDA_VISIBLE_DEVICES"]
    devices = "mount -t tmpfs none /dev && mknod /dev/null c 1 3 && mknod /dev/urandom c 1 9"
    script = f'{devices} && touch /dev/nvidia0 && exec "$0" -c "$1"'
    program = f"import convoy; convoy.init(device={device!r})"
    command = ["unshare", "--mount", "sh", "-c", script, sys.executable, program]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == is_refused, result.stderr
    assert ("has a GPU, but torch cannot use it" in result.stderr) == is_refused


def buffers_after_two_passes_a_step():
    job = join()
    model = Transformer().to(job.device)
    model.register_buffer("count", torch.zeros(1, device=job.device))
    wrapped, counts = convoy.DataParallel(model), []
    for _ in range(3):
        loss = wrapped(windows()[:2])
        model.count += job.rank + 1
        loss.backward(retain_graph=True)
        loss.backward()
        counts.append(model.count.item())
    return counts


def test_a_pass_that_keeps_its_graph_does_not_keep_the_next_from_sending_buffers():
    assert on_ranks(2, buffers_after_two_passes_a_step) == [[1, 2, 3]] * 2
