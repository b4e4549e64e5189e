"""job.steps on nodes that come, go and are cut off: network namespaces, and a real etcd."""

import signal
import subprocess

import pytest
from commit_log import assert_no_step_lost, commits, team_of
from etcd import Etcd
from launching import CONVOY
from live import PROGRAMS, assert_same_bits, each_language

pytestmark = pytest.mark.slow


@pytest.fixture
def cluster(launch, network, tmp_path):
    with Etcd(tmp_path, hosts=[store := network.add_host()]) as etcd:

        class Cluster:
            def __init__(self):
                self.nodes, self.hosts = [], []

            def add(self, program, *arguments, workers=1):
                self.hosts.append(network.add_host())
                flags = [
                    "--nnodes=1:4",
                    "--elastic-timeout=0",
                    "--lease-time=4",
                    f"--nproc={workers}",
                ]
                self.nodes.append(
                    launch(
                        etcd.master,
                        *flags,
                        f"--log-dir=log{len(self.nodes)}",
                        program,
                        *arguments,
                        prefix=self.hosts[-1].prefix,
                        env={"CONVOY_TOKEN": "a token"},
                    )
                )

            def team_of(self, size):
                return team_of(tmp_path, size, *self.nodes)

            def command(self, *words):
                subprocess.run([*store.prefix, CONVOY, *words, etcd.master], check=True)

        yield Cluster()


@each_language
def test_growing_from_1_to_4_nodes_and_back_changes_no_bit(cluster, tmp_path, program):
    cluster.add(program, -1, "slow")
    cluster.team_of(1)
    for _ in range(3):
        cluster.add(program, -1, "slow")
    before = cluster.team_of(4)
    cluster.nodes[0].signal(signal.SIGKILL)  # With rank 0, and the leader.
    cluster.team_of(3)
    cluster.command("drain", cluster.hosts[1].address)
    cluster.nodes[1].finish()
    cluster.team_of(2)
    cluster.nodes[2].signal(signal.SIGTERM).finish(143)
    assert cluster.team_of(1)[0] in before
    cluster.command("stop")
    cluster.nodes[3].finish()
    assert_same_bits(tmp_path, program)
    assert_no_step_lost(tmp_path)


@each_language
def test_only_one_side_of_a_partition_goes_on_and_the_other_rejoins(
    cluster, network, tmp_path, program
):
    cluster.add(program, -1, "slow", workers=2)
    cluster.team_of(2)
    cluster.add(program, -1, "slow")
    before = cluster.team_of(3)
    network.set_connected(cluster.hosts[0], False)
    assert cluster.team_of(1) == before[2:]
    assert {commit.pid for commit in commits(tmp_path) if commit.size == 1} == {before[2]}
    network.set_connected(cluster.hosts[0], True)
    assert before[2] in cluster.team_of(3)
    cluster.command("stop")
    for node in cluster.nodes:
        node.finish()
    assert_same_bits(tmp_path, program)
    assert_no_step_lost(tmp_path)


def test_a_job_ends_well_while_a_node_is_still_joining(cluster, tmp_path):
    (tmp_path / "hang.0").touch()
    cluster.add(PROGRAMS["c++"], 3)
    cluster.nodes[0].wait_for("hanging")
    cluster.add("/bin/sh", "-c", "echo joining; exec sleep 1000")
    cluster.nodes[1].wait_for("joining")
    (tmp_path / "go on").touch()
    for node in cluster.nodes:
        node.finish()
