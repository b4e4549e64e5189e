"""Rank 1 never comes to the last all-reduce."""

import sys
import time

import torch
import torch.distributed as dist


def hang_here():
    time.sleep(3600)


print("starting")
dist.init_process_group(sys.argv[1])
for step in range(4):
    if (step, dist.get_rank()) == (3, 1):
        hang_here()
    dist.all_reduce(torch.ones(1))
