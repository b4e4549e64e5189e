"""The faults, and a seeded schedule of them. Each fault lasts as long as its `with` block.

A fault yields whether it found something to hit: a node may be without a worker for a moment.
"""

import errno
import random
import signal
from contextlib import contextmanager
from dataclasses import dataclass

from cluster import NODES, send
from launching import wait_until


@contextmanager
def stopped(pids):
    for pid in pids:
        send(pid, signal.SIGSTOP)
    yield bool(pids)
    for pid in pids:
        send(pid, signal.SIGCONT)


@contextmanager
def cut_off(cluster, host):
    cluster.network.set_connected(host, False)
    yield True
    cluster.network.set_connected(host, True)


@contextmanager
def kill_worker(_, node):
    if worker := node.worker():
        send(worker, signal.SIGKILL)
    yield bool(worker)


@contextmanager
def kill_launcher(cluster, node):
    node.is_down = True
    node.launcher.signal(signal.SIGKILL).finish(-signal.SIGKILL)
    yield True
    wait_until(lambda: not node.pids(), lambda: f"the end of {node.processes()} on {node}")
    cluster.start(node)


@contextmanager
def crash_node(cluster, node):
    node.crash()
    yield True
    cluster.start(node)


def stop_worker(_, node):
    return stopped([worker] if (worker := node.worker()) else [])


def stop_launcher(_, node):
    return stopped([node.launcher.process.pid])


def stop_node(_, node):
    return stopped(node.pids())


def partition_node(cluster, node):
    return cut_off(cluster, node.host)


@contextmanager
def fill_disk(_, node):
    filler = node.disk / "filler"
    with filler.open("wb", buffering=0) as file:
        try:
            while True:
                file.write(bytes(1 << 20))
        except OSError as error:
            if error.errno != errno.ENOSPC:
                raise
    yield True
    filler.unlink()


def partition_s3(cluster, _):
    return cut_off(cluster, cluster.s3_host)


@contextmanager
def kill_s3(cluster, _):
    cluster.s3.kill()
    yield True
    cluster.s3.start()


def partition_etcd(cluster, _):
    return cut_off(cluster, cluster.etcd_host)


@contextmanager
def kill_etcd(cluster, _):
    cluster.etcd.kill(0)
    yield True
    cluster.etcd.start(0)


ENDING_A_LAUNCHER = [kill_launcher, crash_node]
ON_A_NODE = [kill_worker, stop_worker, stop_launcher, stop_node, partition_node, fill_disk]
ON_A_SERVER = [partition_s3, kill_s3, partition_etcd, kill_etcd]
KINDS = ENDING_A_LAUNCHER + ON_A_NODE + ON_A_SERVER


@dataclass
class Fault:
    kind: object
    node: int
    seconds: float  # Until the round's next fault begins, or until all its faults end.

    def __str__(self):
        return self.kind.__name__ + ("" if self.kind in ON_A_SERVER else f" node{self.node}")


def rounds(seed):
    """Yields lists of one fault, or of two that overlap. They depend on nothing but the seed.

    Kinds are dealt like cards, so that each comes equally often. The launcher of node 0 is never
    killed: a leak can show only in a process that lives through all the faults.
    """
    generator, deck = random.Random(seed), []

    def deal(seconds):
        deck[:] = deck or generator.sample(KINDS, len(KINDS))
        kind = deck.pop()
        return Fault(kind, generator.randrange(kind in ENDING_A_LAUNCHER, NODES), seconds)

    while True:
        # Some faults end before the lease and the watchdog's limit, and some after them.
        last = deal(generator.uniform(1, 20))
        if generator.random() < 0.5:
            yield [last]
            continue
        first = deal(generator.choice([0, generator.uniform(0, 8)]))
        # A node without a launcher has no process for a second fault, so that takes another node.
        if first.kind in ENDING_A_LAUNCHER and first.node == last.node:
            last.node = last.node % (NODES - 1) + 1
        yield [last] if first.kind is last.kind else [first, last]
