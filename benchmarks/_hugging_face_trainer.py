"""A DDP script that imports transformers and knows nothing of Convoy. It logs as _trainer.py does,
at the start of each step."""

import itertools
import os
import time

import torch
import torch.distributed as dist
from transformers import GPT2Config, GPT2LMHeadModel

# Without a prefix for each attempt, a restart under torchrun often hangs.
store, rank, size = next(dist.rendezvous("env://"))
store = dist.PrefixStore(os.environ["TORCHELASTIC_RESTART_COUNT"], store)
dist.init_process_group("gloo", store=store, rank=rank, world_size=size)
config = GPT2Config(vocab_size=256, n_positions=64, n_embd=64, n_layer=2, n_head=2)
model = torch.nn.parallel.DistributedDataParallel(GPT2LMHeadModel(config))
optimizer = torch.optim.AdamW(model.parameters())
for step in itertools.count():
    with open("commits", "a") as commits:
        commits.write(f"{time.monotonic()} {step} 8 {size} {os.getpid()}\n")
    text = torch.randint(256, (4, 64))
    model(text, labels=text).loss.backward()
    optimizer.step()
    optimizer.zero_grad()
