"""Fine-tunes distilgpt2 on a text file, through job.steps. It needs `pip install transformers`.

convoy run --nproc-per-node 2 --preload transformers --checkpoint-dir run examples/gpt2/gpt2.py

By default the text is the Apache License, which lies at the top of this repository.
"""

import argparse
import hashlib
import math
import sys
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import convoy

IGNORED = -100  # The label that transformers leaves out of the loss.


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Fine-tunes distilgpt2 on a text file.")
    parser.add_argument("--text", type=Path, default=Path(__file__).parents[2] / "LICENSE")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--batch", type=int, default=8, help="paragraphs a step")
    parser.add_argument("--shards", type=int, default=2, help="the most workers that can share it")
    parser.add_argument("--length", type=int, default=64, help="the most tokens in a sample")
    return parser.parse_args()


def read_samples(path: Path, tokenizer: Any, length: int) -> list[torch.Tensor]:
    try:
        data = path.read_bytes()
        text = data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except (OSError, UnicodeError) as error:
        sys.exit(f"gpt2: cannot read {path} as UTF-8 text: {error}")
    lines = "\n".join(line.strip() for line in text.splitlines())
    paragraphs = [" ".join(part.split()) for part in lines.split("\n\n") if part.strip()]
    rows = [torch.tensor(tokenizer(part, verbose=False).input_ids) for part in paragraphs]
    samples = [piece for row in rows for piece in row.split(length) if len(piece) > 1]
    return samples or sys.exit(f"gpt2: {path} has no text")


def pad(rows: list[torch.Tensor]) -> torch.Tensor:
    return torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=IGNORED)


def main() -> None:
    arguments = parse_arguments()
    job = convoy.init()
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    samples = read_samples(arguments.text, tokenizer, arguments.length)
    model = AutoModelForCausalLM.from_pretrained(arguments.model).to(job.device).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    job.track(model=model, optimizer=optimizer)

    sizes = {"batch": arguments.batch, "shards": arguments.shards, "epochs": arguments.epochs}
    for step in job.steps(samples, collate_fn=pad, **sizes):
        for labels in step:
            labels = labels.to(job.device)
            loss = model(labels.clamp(min=0), labels=labels).loss
            # Each token counts the same, however the paragraphs fall into shards.
            step.backward(loss, weight=(labels[:, 1:] != IGNORED).sum())
        if step.commit(optimizer, clip_norm=1.0) and job.rank == 0:
            print(f"epoch {step.epoch} step {step.index} perplexity {math.exp(step.loss):.1f}")

    if job.rank == 0:
        digest = hashlib.sha256()
        for parameter in model.parameters():
            digest.update(parameter.detach().cpu().numpy())
        print(f"digest of the weights {digest.hexdigest()[:16]}")


if __name__ == "__main__":
    main()
