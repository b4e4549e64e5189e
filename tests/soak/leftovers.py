"""What a job has left behind on its nodes, in etcd and in S3."""

import contextlib
import re
from collections import defaultdict

from launching import wait_until

# A launcher that was killed with its reaper leaves its lease to expire.
LEASE_SECONDS = 20


def leftovers(cluster):
    """Call it once all launchers have exited."""
    found = []
    for node in cluster.nodes:
        found += [f"{role} {pid} on {node}" for pid, role in node.processes().items()]
        files = [path for top in (node.shm, node.tmp, node.home) for path in top.rglob("*")]
        files += node.log.rglob("*.tmp")
        # Torch makes this empty folder when it is imported.
        found += [str(path) for path in files if not path.name.startswith("torchinductor_")]
    found += leftovers_in_etcd(cluster.etcd) + leftovers_in_s3(cluster.s3)
    return [f"left behind: {thing}" for thing in found]


def leftovers_in_etcd(etcd):
    def leases():
        return etcd.control("lease", "list").stdout.splitlines()[1:]

    keys = etcd.keys()
    with contextlib.suppress(AssertionError):
        wait_until(lambda: not leases(), seconds=LEASE_SECONDS, pause=0.5)
    return [f"etcd's key {key}" for key in keys] + [f"etcd's lease {lease}" for lease in leases()]


def keys_in(s3, query):
    listing = s3.request("GET", query)
    assert listing is not None, f"S3 did not answer {query}"
    assert b"<IsTruncated>true" not in listing, "S3 has more than a page of objects"
    return re.findall("<Key>(.*?)</Key>", listing.decode())


def leftovers_in_s3(s3):
    found = [f"an unfinished upload of {key}" for key in keys_in(s3, "?uploads=")]
    folders = defaultdict(list)
    for key in keys_in(s3, "?list-type=2&prefix=run"):
        folder, _, name = key.removeprefix("run/").partition("/")
        folders[folder] += [name] if name else []
    claims = folders.pop(".convoy", [])
    if len({name.partition(".")[0] for name in claims}) != 1:
        found.append(f"other claims than the last: {claims}")
    whole = [folder for folder, names in folders.items() if "manifest.json" in names]
    if not 1 <= len(whole) <= 4:  # Retention keeps the newest 3, and the best.
        found.append(f"{len(whole)} checkpoints: {whole}")
    for folder, names in folders.items():
        if folder not in whole:
            found.append(f"the unfinished checkpoint {folder}, with {names}")
    return found
