"""What a worker that joins job.steps pulls, and that its state is then like its peers'."""

import os
import re
import signal
import time

import pytest
import torch
from commit_log import commits, team_of
from elastic_nodes import ElasticNodes
from launching import wait_until
from states import digest
from torch import nn

import convoy

WIDTH = 512  # Each weight has 1 MiB.


def make_model():
    torch.manual_seed(0)
    names = ["frozen", "twin", "tied", "turned", "edited", "unseeded", "outside", "trained"]
    model = nn.ModuleDict({name: nn.Linear(WIDTH, WIDTH, bias=False) for name in names})
    model.twin.weight.data.copy_(model.frozen.weight)
    model.tied.weight = model.frozen.weight
    model.turned.weight.data = model.turned.weight.data.t()
    model.unseeded.weight.data[1, 1] = os.getpid() / 1e9
    model.register_buffer("table", torch.rand(WIDTH, WIDTH))
    for name in names[:-2]:
        model[name].requires_grad_(False)
    return model


def train():
    """`edited` and `unseeded` differ from a new worker's in one element, which no sample reads."""
    job, model = convoy.init(device="cpu"), make_model()
    optimizer = torch.optim.SGD(model.trained.parameters(), 0.01)
    job.track(model=model, optimizer=optimizer)
    for step in job.steps(torch.rand(8, WIDTH), batch=4, shards=4, epochs=-1):
        for x in step:
            step.backward(nn.Sequential(*model.values())(x @ model.table).square().mean())
        if not step.commit(optimizer):
            continue
        if step.index == 0:
            model.edited.weight.data[1, 1] = 7
        with open("commits", "a") as log:
            log.write(f"{step.index} {digest(model)} {job.rank} {job.world_size} {os.getpid()}\n")
        time.sleep(0.01)


@pytest.mark.slow
@pytest.mark.parametrize("where", ["one machine", "two machines"])
def test_a_joiner_pulls_only_what_differs_and_ends_with_its_peers_bits(launch, tmp_path, where):
    if where == "one machine":
        launchers = [launch("--nproc=2", __file__)]
        os.kill(team_of(tmp_path, 2, *launchers)[1], signal.SIGKILL)
    else:
        nodes = ElasticNodes(launch, tmp_path, __file__, flags=[])
        launchers = nodes.nodes
        nodes.add()
        nodes.team()
        nodes.add()
    sizes = wait_until(
        lambda: re.findall(r"pulled (\S+) MiB .* other (\S+) MiB", launchers[-1].err)
    )
    team = team_of(tmp_path, 2, *launchers)
    # It had `frozen`, `twin`, `turned`, `outside` and `table`.
    assert [round(float(size)) for size in sizes[0]] == [3, 5]
    digests = [{c.step: c.digest for c in commits(tmp_path) if c.pid == pid} for pid in team]
    shared = digests[0].keys() & digests[1].keys()
    assert shared
    assert all(digests[0][step] == digests[1][step] for step in shared)
    assert "drifted" not in "".join(launcher.err for launcher in launchers)


UNFREEZES = """
import os, time, torch, convoy
job = convoy.init(device="cpu")
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 1))
optimizer = torch.optim.Adam(model.parameters())
job.track(model=model, optimizer=optimizer)
for step in job.steps(torch.rand(16, 4), batch=4, shards=2, epochs=-1):
    model[0].requires_grad_(step.index >= 3)
    for x in step:
        step.backward(model(x).square().mean())
    if step.commit(optimizer) and step.index > 3:
        with open("commits", "a") as log:
            log.write(f"{step.index} - {job.rank} {job.world_size} {os.getpid()}\\n")
    time.sleep(0.01)
"""


@pytest.mark.slow
def test_a_joiner_shares_saves_after_a_layer_was_unfrozen(launch, tmp_path):
    """That layer's optimizer state is the last in the dict, though its parameters are the first."""
    (tmp_path / "train.py").write_text(UNFREEZES)
    job = launch("--nproc=2", "--checkpoint-dir=saved", "train.py")
    os.kill(team_of(tmp_path, 2, job)[1], signal.SIGKILL)
    job.wait_for("joins")
    team_of(tmp_path, 2, job)
    job.signal(signal.SIGTERM).finish(128 + signal.SIGTERM)
    assert "saved at step" in job.err
    assert "warning" not in job.err


if __name__ == "__main__":
    train()
