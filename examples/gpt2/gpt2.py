"""Fine-tunes distilgpt2 on a packed stream of text, whole or sharded. It needs transformers.

convoy run --nproc-per-node 2 --checkpoint-dir run examples/gpt2/gpt2.py [--sharded]

Add --chaos before the script's name, or change the number of workers: the digest stays the same.
By default the text is the Apache License, which lies at the top of this repository.
"""

import argparse
import hashlib
import math
import random
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import convoy


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Fine-tunes distilgpt2 on a text file.")
    parser.add_argument("--text", type=Path, default=Path(__file__).parents[2] / "LICENSE")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
    parser.add_argument("--sharded", action="store_true", help="shard the model with FSDP2")
    parser.add_argument("--epochs", type=int, default=2, help="-1: no limit")
    parser.add_argument("--max-steps", type=int)
    parser.add_argument("--batch", type=int, default=8, help="samples a step, after a warm-up")
    parser.add_argument("--shards", type=int, default=2, help="the most workers that can share it")
    parser.add_argument("--length", type=int, default=64, help="the tokens in a sample")
    parser.add_argument("--evaluate-every", type=int, default=4, help="steps")
    parser.add_argument("--patience", type=int, default=3, help="evaluations without a new best")
    return parser.parse_args()


def read_paragraphs(path: Path) -> list[str]:
    try:
        data = path.read_bytes()
        text = data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except (OSError, UnicodeError) as error:
        sys.exit(f"gpt2: cannot read {path} as UTF-8 text: {error}")
    lines = "\n".join(line.strip() for line in text.splitlines())
    paragraphs = [" ".join(part.split()) for part in lines.split("\n\n") if part.strip()]
    return paragraphs if len(paragraphs) > 1 else sys.exit(f"gpt2: {path} needs two paragraphs")


class Packed:
    """Shuffles paragraphs, and cuts their tokens into samples. Its state makes a recovery quick."""

    def __init__(self, paragraphs: list[str], tokenizer: Any, length: int) -> None:
        self.paragraphs, self.tokenizer, self.length = paragraphs, tokenizer, length
        self.epoch, self.done = 0, 0
        self.tokens: list[int] = []

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __iter__(self) -> Iterator[torch.Tensor]:
        order = random.Random(self.epoch).sample(self.paragraphs, len(self.paragraphs))
        while len(self.tokens) >= self.length or self.done < len(order):
            if len(self.tokens) >= self.length:
                sample, self.tokens = self.tokens[: self.length], self.tokens[self.length :]
                yield torch.tensor(sample)
            else:
                self.tokens += self.tokenizer(order[self.done] + "\n", verbose=False).input_ids
                self.done += 1

    def state_dict(self) -> dict[str, Any]:
        return {"done": self.done, "tokens": self.tokens}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.done, self.tokens = state["done"], state["tokens"]


def make_model(name: str, is_sharded: bool, device: torch.device) -> Any:
    # Transformers 5 only maps the file of the weights, so no worker has to hold them whole.
    model = AutoModelForCausalLM.from_pretrained(name).train()
    if not is_sharded:
        return model.to(device)
    from torch.distributed.fsdp import fully_shard

    for part in (*model.transformer.h, model):  # Only this worker's pieces stay on the device.
        fully_shard(part)
    return model


def digest_of(model: Any) -> str:
    digest = hashlib.sha256()
    for tensor in model.state_dict().values():
        whole = tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor
        digest.update(whole.cpu().numpy())
    return digest.hexdigest()[:16]


def main() -> None:
    arguments = parse_arguments()
    job = convoy.init(keep_best="held_out_loss")
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    paragraphs = read_paragraphs(arguments.text)
    held_out = list(Packed(paragraphs[::8], tokenizer, arguments.length))
    del paragraphs[::8]
    data = convoy.Streams(lambda i, n: Packed(paragraphs[i::n], tokenizer, arguments.length))
    model = make_model(arguments.model, arguments.sharded, job.device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    best = {"loss": math.inf, "step": 0}
    job.track(model=model, optimizer=optimizer, best=best)

    def loss_of(tokens: torch.Tensor) -> Any:
        tokens = tokens.to(job.device)
        return model(tokens, labels=tokens, use_cache=False).loss

    batch = {0: max(arguments.batch // 2, arguments.shards), 2: arguments.batch}
    limits = {"epochs": arguments.epochs, "max_steps": arguments.max_steps}
    for step in job.steps(data, batch=batch, shards=arguments.shards, **limits):
        for tokens in step:
            step.backward(loss_of(tokens))
        # A step that is not finite is skipped anyway. This rule also skips a sudden spike.
        if not step.commit(optimizer, clip_norm=1.0, skip_if=lambda s: (s.grad_norm or 0) > 1000):
            continue
        if job.rank == 0:
            print(f"epoch {step.epoch} step {step.index} perplexity {math.exp(step.loss or 0):.1f}")
        if (step.index + 1) % arguments.evaluate_every or not held_out:
            continue
        loss = step.evaluate(held_out, loss_of, batch=4)
        job.log(held_out_loss=loss)
        if loss < best["loss"]:
            best.update(loss=loss, step=step.index)
        elif loss > 2 * best["loss"] and job.checkpoint_dir:
            step.roll_back("best")
        elif step.index >= best["step"] + arguments.patience * arguments.evaluate_every:
            job.stop()

    digest = digest_of(model)
    if job.rank == 0:
        print(f"best held-out loss {best['loss']:.3f}; digest of the weights {digest}")


if __name__ == "__main__":
    main()
