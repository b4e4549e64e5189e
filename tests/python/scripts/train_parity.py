"""train_parity.py library|BACKEND BATCH: convoy.DataParallel, or stock DDP on that backend."""

import json
import sys
from pathlib import Path

import parity
import torch
import torch.distributed as dist

kind, batch = sys.argv[1], int(sys.argv[2])
if kind == "library":
    import convoy

    convoy.init(device="cpu")
    wrap = convoy.DataParallel
else:
    if kind == "convoy" and torch.__version__ < "2.14":
        import convoy  # Later versions find the backend by its entry point.
    dist.init_process_group(kind)
    wrap = torch.nn.parallel.DistributedDataParallel


rank, size = dist.get_rank(), dist.get_world_size()
model = wrap(parity.make_net(rank))
losses = parity.train(model, parity.adam(model), batch, rank, size)
Path(f"losses.{rank}").write_text(json.dumps(losses))
dist.destroy_process_group()
