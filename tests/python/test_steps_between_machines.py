"""The sum, the saves and the joiners of job.steps on several nodes, which here share loopback."""

import json
import os
import signal
import subprocess

import pytest
import torch
from commit_log import commits
from elastic_nodes import ElasticNodes
from launching import CONVOY, events, wait_until
from live import PROGRAMS, STEPS_PER_EPOCH, assert_same_bits
from ranks import on_ranks
from states import digest
from torch import nn

import convoy

SHARDS, STEPS = 7, 22
STEADY = PROGRAMS["c++"]


def make_model():
    """Its weights are sent in place, cut into chunks, or packed with others."""
    torch.manual_seed(0)
    sizes = [(4, 600), (600, 600), (600, 1900), (1900, 149), (149, 3)]
    model = nn.Sequential(*(nn.Linear(*size) for size in sizes))
    model[1].weight.data = model[1].weight.data.t()
    model.register_parameter("late", nn.Parameter(torch.ones(3)))
    model.register_parameter("wide", nn.Parameter(torch.ones(3, dtype=torch.float64)))
    return model


def run_shard(model, x, index, backward):
    """Most steps are plain. The others change a gradient after it may have been sent."""
    output = model(x) * model.wide * (model.late if index >= 2 else 1)
    backward(output.square().mean())
    if index == 6:
        model[2].weight.grad.data.clamp_(-1e-4, 1e-4)
    if index == 12:
        model[4].bias.grad.numpy()[0] = 0
    if index == 21:
        backward(model(x).mean())


def samples():
    return torch.arange(SHARDS * 4.0).view(SHARDS, 4).sin()


def train():
    job, model = convoy.init(device="cpu"), make_model()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    job.track(model=model, optimizer=optimizer)
    for step in job.steps(samples(), batch=SHARDS, shards=SHARDS, epochs=STEPS, shuffle=False):
        for x in step:
            run_shard(model, x, step.index, step.backward)
        step.commit(optimizer)
    print("digest", digest(model))


def tree_sum(terms):
    half = 1 << (len(terms) - 1).bit_length() - 1 if len(terms) > 1 else 0
    return tree_sum(terms[:half]) + tree_sum(terms[half:]) if half else terms[0]


def train_in_plain_torch():
    torch.set_num_threads(1)
    model = make_model()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for index in range(STEPS):
        terms = {parameter: [] for parameter in model.parameters()}
        for x in samples().split(1):
            optimizer.zero_grad()
            run_shard(
                model, x, index, lambda loss: loss.backward(torch.full_like(loss, 1 / SHARDS))
            )
            for parameter, own in terms.items():
                own += [] if parameter.grad is None else [parameter.grad]
        for parameter, own in terms.items():
            parameter.grad = tree_sum(own) if own else None
        optimizer.step()
    return digest(model)


@pytest.mark.slow
@pytest.mark.parametrize("workers", [(1, 1), (3, 2)], ids=str)
def test_the_overlapped_sum_has_the_bits_of_the_tree_in_plain_torch(launch, tmp_path, workers):
    nodes = ElasticNodes(launch, tmp_path, __file__, flags=["--nnodes=2"])
    printed = "".join(node.finish().out for node in [nodes.add(count) for count in workers])
    assert printed.count("digest " + on_ranks(1, train_in_plain_torch)[0]) == sum(workers)


DIES_WHILE_STORING = """
import os, signal, time, torch, convoy
job = convoy.init(save_interval=0, snapshot_budget=0)
job.track(model=torch.nn.Linear(1, 1), ballast=[torch.ones(4 << 20) for _ in range(3)])
for step in job.steps(range(9), batch=1, shards=1):
    if step.index == 1:
        job.barrier()
        os.kill(os.getpid(), signal.SIGKILL) if job.rank == 1 else time.sleep(999)
    list(step)
    step.commit()
"""


def manifests(folder):
    return [json.loads(path.read_text()) for path in sorted(folder.glob("step-*/manifest.json"))]


def test_workers_share_a_save_and_a_resume_and_a_joiner_has_a_shard_in_its_first_step(
    launch, tmp_path
):
    nodes = ElasticNodes(launch, tmp_path, STEADY, -1, "wide", "slow")
    for size in (1, 2, 3):
        if size == 3:
            (tmp_path / "forward.2").touch()
        nodes.add()
        if size == 3:
            wait_until(lambda: not (tmp_path / "forward.2").exists())
        team = nodes.team()
    # The third worker died in its first shard. It can have committed only an epoch's short last
    # batch, in which its shard has no samples.
    early = [c.step for c in commits(tmp_path) if c.rank == 2 and c.pid != team[2]]
    assert [step % STEPS_PER_EPOCH for step in early] in ([], [STEPS_PER_EPOCH - 1])
    nodes.stop()
    assert manifests(tmp_path / "saved")[-1]["world_size"] == 3
    sizes = [path.stat().st_size for path in max(tmp_path.glob("saved/step-*")).glob("*.safe*")]
    assert max(sizes) < 0.4 * sum(sizes)
    again = ElasticNodes(
        launch, tmp_path, STEADY, -1, "wide", flags=["--checkpoint-dir=saved", "--nnodes=2"]
    )
    again.add()
    again.add()
    again.team()
    again.stop()
    assert "resuming at step" in again.nodes[0].err + again.nodes[1].err
    assert_same_bits(tmp_path, STEADY, "wide")


@pytest.mark.slow
def test_nodes_with_directories_of_their_own_still_save_and_resume(launch, tmp_path):
    """Each node has a mount namespace, in which `saved` is another folder."""
    for name in ("saved", "0", "1"):
        (tmp_path / name).mkdir()
    for _ in range(2):
        flags = ["--checkpoint-dir=saved", "--nnodes=2"]
        nodes = ElasticNodes(launch, tmp_path, STEADY, -1, "wide", flags=flags)
        for index in range(2):
            mount = f'mount --bind {index} saved && exec "$@"'
            nodes.add(prefix=["unshare", "--mount", "sh", "-c", mount, "-"])
        nodes.team()
        nodes.stop()
    assert "resuming at step" in nodes.nodes[0].err
    assert [manifest["world_size"] for manifest in manifests(tmp_path / "0")] == [1, 1]
    assert_same_bits(tmp_path, STEADY, "wide")


@pytest.mark.slow
def test_a_save_survives_the_loss_of_a_worker_that_has_not_stored_its_part(launch, tmp_path):
    (tmp_path / "train.py").write_text(DIES_WHILE_STORING)
    launch("--nproc=3", "--checkpoint-dir=saved", "--max-restarts=0", "train.py").finish(137)
    subprocess.run([CONVOY, "checkpoint", "verify", tmp_path / "saved"], check=True)
    assert [(m["step"], m["world_size"]) for m in manifests(tmp_path / "saved")] == [(1, 3)]


def test_after_a_nodes_loss_and_all_other_workers_a_mirror_has_the_state(launch, tmp_path):
    flags = ["--checkpoint-dir=saved", "--log-level=debug"]
    nodes = ElasticNodes(launch, tmp_path, STEADY, -1, "wide", "slow", flags=flags)
    first, second = nodes.add(), nodes.add()
    survivor, _ = nodes.team()
    second.wait_for("mirrored step", second.err.count("mirrored step") + 3)
    os.kill(survivor, signal.SIGSTOP)
    nodes.nodes.pop().kill_with_reaper()
    os.kill(survivor, signal.SIGKILL)
    nodes.team()
    assert [event["from"] for event in events(tmp_path / "log", "restore")][-1:] == ["mirror"]
    first.signal(signal.SIGTERM).finish(128 + signal.SIGTERM)
    assert_same_bits(tmp_path, STEADY, "wide")


def test_after_the_loss_of_all_workers_the_first_back_waits_for_the_others_snapshots(
    launch, tmp_path
):
    """The first node has its own part and one mirror, which is not all of three."""
    flags = ["--checkpoint-dir=saved", "--log-level=debug"]
    nodes = ElasticNodes(launch, tmp_path, STEADY, -1, "wide", "slow", flags=flags)
    for index in range(3):
        (tmp_path / f"gate.{index}").touch()
        nodes.add(env={"GATE": f"gate.{index}"})
        team = nodes.team()
    first = nodes.nodes[0]
    first.wait_for("mirrored step", first.err.count("mirrored step") + 3)
    for index in (1, 2):
        (tmp_path / f"gate.{index}").unlink()
    surveys = first.err.count("want_snapshots")
    for number in signal.SIGSTOP, signal.SIGKILL:
        for pid in team:
            os.kill(pid, number)
    first.wait_for("want_snapshots", surveys + 1)
    for index in (1, 2):
        (tmp_path / f"gate.{index}").touch()
    nodes.team()
    nodes.stop()
    steps = [commit.step for commit in commits(tmp_path)]
    after = next(i for i, commit in enumerate(commits(tmp_path)) if commit.pid not in team)
    assert steps[after] > min(c.step for c in commits(tmp_path) if c.size == 3)
    assert_same_bits(tmp_path, STEADY, "wide")


if __name__ == "__main__":
    train()
