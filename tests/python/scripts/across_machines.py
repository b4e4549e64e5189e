"""Every collective, and a rank that runs out of batches, for ranks on several hosts."""

import collectives
import pytest
import torch

import convoy

job = convoy.init(device="cpu")
collectives.check_all()
model = convoy.DataParallel(torch.nn.Linear(1, 1))
if job.rank == job.world_size - 1:
    with pytest.raises(ValueError, match="called barrier"):
        job.barrier()
else:
    with pytest.raises(RuntimeError, match=f"rank {job.world_size - 1} called barrier"):
        model(torch.ones(1)).backward()
