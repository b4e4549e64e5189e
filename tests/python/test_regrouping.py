"""Nodes that join a job in job.steps, and the limit on how fast it regroups."""

import contextlib
import re
import signal

import pytest
from commit_log import assert_no_step_lost, team_of
from etcd import Etcd
from launching import events, free_port
from live import PROGRAMS, assert_same_bits


@pytest.fixture(params=["embedded", "etcd"])
def master(request, tmp_path):
    with contextlib.ExitStack() as stack:
        if request.param == "etcd":
            yield stack.enter_context(Etcd(tmp_path)).master
        else:
            yield f"--master=127.0.0.1:{free_port()}"


@pytest.mark.slow
def test_a_node_that_was_frozen_past_its_lease_rejoins(launch, tmp_path, master):
    def add_node(name):
        flags = "--nnodes=1:2", "--lease-time=3", "--elastic-timeout=0", f"--log-dir={name}"
        # With a health check a newcomer is always ready later than the members are.
        return launch(master, *flags, "--health-check=sleep 0.1", PROGRAMS["c++"], -1, "slow")

    first = add_node("first")
    [survivor] = team_of(tmp_path, 1, first)
    second = add_node("second")
    team_of(tmp_path, 2, first, second)
    second.signal(signal.SIGSTOP)
    assert team_of(tmp_path, 1, first) == [survivor]
    second.signal(signal.SIGCONT)
    assert team_of(tmp_path, 2, first, second)[0] == survivor
    assert len(re.findall("regrouping: 1 node joined", first.err)) == 2, first.err
    for node in (second, first):
        node.signal(signal.SIGTERM).finish(143)
    assert_same_bits(tmp_path, PROGRAMS["c++"])
    assert_no_step_lost(tmp_path)


def test_a_worker_that_keeps_asking_for_a_relaunch_gets_one_a_second(launch, tmp_path):
    job = launch("/bin/sh", "-c", '"$0" -1 error:0; exit 102', PROGRAMS["c++"])
    job.wait_for_event("start", 3).signal(signal.SIGTERM).finish(143)
    first, second = [start["time"] for start in events(tmp_path / "log", "start")[1:3]]
    assert second - first > 0.9
