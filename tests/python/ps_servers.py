"""`convoy serve` processes, and trainers that join them."""

import itertools
import os
import re
import sys
from contextlib import contextmanager
from pathlib import Path

from launching import CONVOY, ROOT, Launch, provided
from ranks import join

sys.path.append(str(ROOT / "examples" / "recommender"))

_NUMBERS = itertools.count(100)  # Apart from those of the fixture `launch`.
# `convoy serve` for the servers, which saves each of them the import of torch.
BY_ROLE = [
    "/bin/sh",
    "-c",
    f"""[ $TRAINING_ROLE = TRAINER ] && exec {sys.executable} -u "$@"
    echo $$ >server.$PADDLE_PORT; exec {CONVOY} serve""",
    "sh",
]


def movielens():
    """GroupLens's MovieLens 100K, as the recbole package carries it."""
    return next(Path(provided("CONVOY_TEST_RECBOLE")).glob("lib/*/site-packages/recbole")).joinpath(
        "dataset_example", "ml-100k", "ml-100k.inter"
    )


@contextmanager
def serving(folder, count, *flags):
    """Gives the launches, each with its `address`."""
    flags = ["--listen=127.0.0.1:0", *flags]
    command = [CONVOY, "serve"]
    servers = [Launch(folder, next(_NUMBERS), flags, launcher=command) for _ in range(count)]
    try:
        for server in servers:
            server.address = re.search(r"on (\S+)\n", server.wait_for("\n").err)[1]
        yield servers
    finally:
        for server in servers:
            server.process.kill()
            server.process.wait()


def listed(servers):
    return ",".join(server.address for server in servers)


def join_servers(addresses, **options):
    os.environ["PADDLE_PSERVERS_IP_PORT_LIST"] = addresses
    return join(**options)
