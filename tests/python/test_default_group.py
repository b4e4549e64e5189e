"""Inside job.steps, torch.distributed's default group follows the workers."""

import re

import pytest
from launching import ROOT, free_port

SCRIPT = ROOT / "tests/python/scripts/following.py"


@pytest.mark.slow
@pytest.mark.parametrize("workers", [[3], [2, 2]], ids=["one node", "two nodes"])
def test_the_default_group_raises_on_a_loss_and_then_reaches_the_new_team(launch, workers):
    nodes = f"--nnodes={len(workers)}", f"--master=127.0.0.1:{free_port()}"
    launchers = [launch(*nodes, f"--nproc-per-node={count}", SCRIPT) for count in workers]
    for launcher in launchers:
        launcher.finish()
    out, size = "".join(launcher.out for launcher in launchers), sum(workers)
    assert out.count("the team changed, and the tensor is whole: True") == size - 1
    assert out.count(f"after the loop: {size}") == size
    assert out.count("no new process group") == size


@pytest.mark.slow
def test_a_step_may_be_skipped_on_a_loss_and_a_wrong_argument_is_no_loss(run):
    script = SCRIPT.with_name("skipping.py")
    calm, hit = (run("--nproc-per-node=2", script, mode) for mode in ("live", "die"))
    assert len(re.findall("refused: RuntimeError .*BAND", calm.out)) == 2
    assert "regrouping" not in calm.err
    assert re.findall(r"skipped step (\d)", calm.out + hit.out) == ["3"]
    assert len(re.findall("result .*", hit.out)) >= 1
    assert len(set(re.findall("result .*", calm.out + hit.out))) == 1
