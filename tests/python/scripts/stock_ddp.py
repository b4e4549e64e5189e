"""A stock DDP job with a checkpoint. It knows nothing of Convoy. In its first attempt, the rank in
its first argument is killed at the step in its second."""

import os
import signal
import sys

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
rank = dist.get_rank()
torch.manual_seed(0)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
start = 0
if os.path.exists("checkpoint.pt"):
    start, weights = torch.load("checkpoint.pt")
    model.load_state_dict(weights)
for step in range(start, 10):
    if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0" and [str(rank), str(step)] == sys.argv[1:]:
        os.kill(os.getpid(), signal.SIGKILL)
    optimizer.zero_grad()
    x = torch.randn(4, 8, generator=torch.Generator().manual_seed(2 * step + rank))
    model(x).square().mean().backward()
    optimizer.step()
    if rank == 0:
        torch.save((step + 1, model.state_dict()), "checkpoint.new")
        os.replace("checkpoint.new", "checkpoint.pt")
print("weights", model.module.weight.tolist())
dist.destroy_process_group()
