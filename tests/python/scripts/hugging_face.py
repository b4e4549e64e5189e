"""A stock Hugging Face Trainer job, on a small GPT-2 and the text of the licence."""

import sys
from pathlib import Path

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

text = torch.tensor(list(Path(sys.argv[1]).read_bytes()[:8192])).view(-1, 32)
torch.manual_seed(0)
model = GPT2LMHeadModel(GPT2Config(vocab_size=256, n_positions=32, n_embd=32, n_layer=1, n_head=2))
arguments = TrainingArguments(
    "out",
    use_cpu=True,
    ddp_backend="gloo",
    max_steps=30,
    learning_rate=0.01,
    save_strategy="no",
    report_to=[],
)
trainer = Trainer(
    model, arguments, train_dataset=[{"input_ids": row, "labels": row} for row in text]
)
loss = trainer.train().training_loss
print("\nresult", arguments.world_size, loss, sum(p.sum().item() for p in model.parameters()))
