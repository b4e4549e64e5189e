"""Fine-tunes distilgpt2 under FSDP2, as far as the checkpoint says is still to do."""

import hashlib
import sys
from pathlib import Path

import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers import AutoModelForCausalLM, AutoTokenizer

import convoy

job = convoy.init(device="cpu", checkpoint_dir=sys.argv[1])
model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").train()
tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2")
mesh = init_device_mesh("cpu", (job.world_size,))
for block in [*model.transformer.h, model]:
    fully_shard(block, mesh=mesh)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
job.track(model=model, optimizer=optimizer)

text = (Path(__file__).parents[3] / "LICENSE").read_text()[:3000]
rows = torch.tensor(tokenizer(text).input_ids[:64]).view(-1, 1, 16)
steps = 0
for tokens in job.batches(rows[job.rank :: job.world_size]):
    model(tokens, labels=tokens).loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    steps += 1

weights, moments = hashlib.sha1(), hashlib.sha1()
for parameter in model.parameters():
    weights.update(parameter.full_tensor().detach().numpy())
    moments.update(optimizer.state[parameter]["exp_avg"].full_tensor().numpy())
if job.rank == 0:
    print(f"{steps} steps; weights {weights.hexdigest()} moments {moments.hexdigest()}")
