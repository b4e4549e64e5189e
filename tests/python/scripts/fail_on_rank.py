"""fail_on_rank.py library|stock RANK: it fails slowly, and the others quickly because of it."""

import atexit
import os
import signal
import sys
import time

import torch
import torch.distributed as dist

if sys.argv[1] == "library":
    import convoy

    convoy.init(device="cpu")
else:
    dist.init_process_group("gloo")
dist.barrier()
if dist.get_rank() == int(sys.argv[2]):
    signal.signal(signal.SIGTERM, lambda *_: os._exit(99))
    dist.destroy_process_group()
    atexit.register(os._exit, 42)
    time.sleep(0.3)
    raise KeyError("the true cause")
try:
    dist.all_reduce(torch.ones(1))
except RuntimeError as error:
    print(error, file=sys.stderr, flush=True)
    os._exit(1)
