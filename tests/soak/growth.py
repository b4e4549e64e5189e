"""Whether the memory and the descriptors of the nodes' processes grow."""

import contextlib
import os
import re
import statistics
import time
from collections import Counter, defaultdict
from pathlib import Path

FEWEST_SAMPLES = 8
# What an allocator and a bounded history of events may add to a process's memory.
ALLOWED_MIB, ALLOWED_SHARE = 2, 0.02
# A launcher keeps up to 3 idle connections to etcd, and as the leader one more watch. It holds
# one or two snapshots of its worker, and as many mirrors. No other kind of descriptor may grow.
ALLOWED_DESCRIPTORS = {"socket": 4, "memfd:convoy-snapshot": 2}


def memory_of(pid):
    """The resident MiB, without the pages of files, which the kernel maps and drops as it likes."""
    status = Path(f"/proc/{pid}/status").read_text()
    return sum(map(int, re.findall(r"Rss(?:Anon|Shmem):\s*(\d+)", status))) / 1024


def descriptors_of(pid):
    """How many descriptors of each kind are open."""
    kinds = Counter()
    for link in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            kind = re.match(r"socket|pipe|/memfd:\S+|anon_inode:\S+", os.readlink(link))
            kinds[kind[0].lstrip("/") if kind else "file"] += 1
    return kinds


def start_time(pid):
    return int(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[19])


def settled_processes(node):
    """Leaves out a fork server that is still importing, as it may be until it forks a worker."""
    processes = node.processes()
    forked_at = max((start_time(p) for p, role in processes.items() if role == "worker"), default=0)
    for pid, role in processes.items():
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            if role != "fork server" or start_time(pid) < forked_at:
                # A launcher loads libcurl when it first stores a snapshot, which may be at any
                # time. That adds 1 to 2 MiB once, so its life before and after is judged apart.
                has_curl = role == "launcher" and "libcurl" in Path(f"/proc/{pid}/maps").read_text()
                yield pid, f"{role} {pid} on {node}" + (", with libcurl" if has_curl else "")


def typical(samples):
    """The median of the memory, and of each kind of descriptor."""
    kinds = {kind for _, descriptors in samples for kind in descriptors}
    return statistics.median(mib for mib, _ in samples), Counter(
        {kind: statistics.median_low(each[kind] for _, each in samples) for kind in kinds}
    )


class Growth:
    """Samples of the nodes' processes. Take them only while all nodes train."""

    def __init__(self, title, nodes):
        self._title, self._nodes = title, nodes
        self.samples = defaultdict(list)

    def sample(self):
        """Takes the least of several looks, since a save or a mirror holds more for a moment."""
        looks = defaultdict(list)
        processes = [process for node in self._nodes for process in settled_processes(node)]
        for _ in range(10):
            for pid, name in processes:
                with contextlib.suppress(FileNotFoundError, ProcessLookupError):
                    looks[name].append((memory_of(pid), descriptors_of(pid)))
            time.sleep(0.1)
        for name, seen in looks.items():
            mibs, descriptors = zip(*seen, strict=True)
            self.samples[name].append((min(mibs), min(descriptors, key=Counter.total)))

    def findings(self):
        """Compares the second quarter of each life with the last. The first is its warm-up."""
        found = []
        judged = {name: seen for name, seen in self.samples.items() if len(seen) >= FEWEST_SAMPLES}
        print(f"Growth {self._title}:" + ("" if judged else " the run was too short to judge it"))
        for name, seen in judged.items():
            quarter = len(seen) // 4
            mib, descriptors = typical(seen[quarter : 2 * quarter])
            later_mib, later_descriptors = typical(seen[-quarter:])
            print(
                f"  {name}: {mib:.1f} -> {later_mib:.1f} MiB, {descriptors.total()} -> "
                f"{later_descriptors.total()} descriptors, in {len(seen)} samples"
            )
            if later_mib > mib * (1 + ALLOWED_SHARE) + ALLOWED_MIB:
                found.append(f"{self._title}, {name} has grown by {later_mib - mib:.1f} MiB")
            for kind, more in (later_descriptors - descriptors).items():
                if more > ALLOWED_DESCRIPTORS.get(kind, 0):
                    found.append(f"{self._title}, {name} has {more} more descriptors: {kind}")
        return found
