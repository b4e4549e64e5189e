"""Trains examples/gpt2 on three nodes under random faults, and compares it with a calm run."""

import argparse
import contextlib
import json
import random
import re
import signal
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import faults
from cluster import NODES, Cluster, steps_in
from growth import Growth
from launching import ROOT, Launch
from leftovers import leftovers

CALM_SHARE = 0.1  # Faults restart all workers, so only a calm stretch can show that those leak.
LAST_STEPS = 20
STARTED = time.monotonic()


def say(text):
    minutes, seconds = divmod(int(time.monotonic() - STARTED), 60)
    print(f"[{minutes:2}:{seconds:02}] {text}")


def make_example(folder):
    """Writes a text, a tiny GPT-2 and its tokenizer, and returns the command that trains them."""
    import tokenizers
    import torch
    import transformers

    text, model = folder / "text.txt", folder / "model"
    text.write_text("\n".join(path.read_text() for path in sorted(ROOT.glob("docs/*.md"))))
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    tokenizer.train([str(text)], vocab_size=512, show_progress=False)
    model.mkdir()
    tokenizer.save_model(str(model))
    torch.manual_seed(0)
    shape = {"vocab_size": 512, "n_positions": 64, "n_embd": 32, "n_layer": 2, "n_head": 2}
    config = transformers.GPT2Config(**shape, bos_token_id=0, eos_token_id=0)
    transformers.logging.disable_progress_bar()
    transformers.GPT2LMHeadModel(config).save_pretrained(model)
    return [
        *(ROOT / "examples/gpt2/gpt2.py", f"--text={text}", f"--model={model}", "--epochs=-1"),
        *(f"--shards={NODES}", "--batch=12", "--evaluate-every=200", "--patience=1000000"),
    ]


def suffer(cluster, seed, seconds, growth):
    """Injects rounds of faults. After each, all nodes must be back and make new steps."""
    counts, pairs, end = Counter(), 0, time.monotonic() + seconds
    for number, together in enumerate(faults.rounds(seed), 1):
        hits = 0
        with contextlib.ExitStack() as active:
            for fault in together:
                has_hit = active.enter_context(fault.kind(cluster, cluster.nodes[fault.node]))
                say(f"round {number}: {fault}{'' if has_hit else ' found no process'}")
                counts[fault.kind.__name__] += has_hit
                hits += has_hit
                cluster.pass_time(fault.seconds)
        pairs += hits == 2
        say(f"round {number}: the faults are over")
        cluster.wait_until_whole()
        say(f"round {number}: all nodes train, at step {cluster.step()}")
        growth.sample()
        if time.monotonic() > end:
            break
    say(f"{counts.total()} faults in {number} rounds, {pairs} of which had two at once")
    print("\n".join(f"  {kind.__name__}: {counts[kind.__name__]}" for kind in faults.KINDS))


def rest(cluster, seconds, growth):
    for _ in range(16):
        cluster.pass_time(seconds / 16 - 1)
        growth.sample()
    cluster.wait_until_whole()


def finish(cluster):
    """Waits for the job's end, and returns what it has left behind."""
    for node in cluster.nodes:
        node.launcher.finish()
    cluster.command("checkpoint", "verify", cluster.s3.url("run"))
    return leftovers(cluster)


def digest_in(*launches):
    (digest,) = re.findall(r"digest of the weights (\w+)", "".join(each.out for each in launches))
    return digest


def compare_with_calm_run(cluster, example, steps):
    """The calm run has one worker and an unsharded model, which must make no difference."""
    folder = cluster.folder / "calm"
    folder.mkdir()
    arguments = ["--nproc-per-node=1", "--checkpoint-dir=run", *example, f"--max-steps={steps}"]
    calm = Launch(folder, 0, arguments, env=cluster.env)
    try:
        calm.finish(seconds=400 + 2 * (time.monotonic() - STARTED))
    finally:
        calm.process.kill()
    ours, theirs = digest_in(*(node.launcher for node in cluster.nodes)), digest_in(calm)
    say(f"the digest after {steps} steps is {ours}, and that of the calm run {theirs}")
    found = [] if ours == theirs else ["the digests differ"]
    if other := set(cluster.printed_steps()) - set(steps_in(calm.out)):
        found.append(f"the perplexity differs from the calm run's, first at step {min(other)[0]}")
    if not cluster.step() == steps_in(calm.out)[-1][0] == steps - 1:
        found.append(f"the two runs did not both end after {steps} steps")
    return found


def soak(folder, seed, seconds):
    """Yields each finding. A job that hangs or gives up raises an AssertionError."""
    example = make_example(folder)
    with Cluster(folder) as cluster:
        cluster.start_job([*example, "--sharded"])
        cluster.wait_until_whole()
        say("all nodes train")
        under_faults = Growth("under faults", cluster.nodes)
        at_rest = Growth("at rest", cluster.nodes)
        suffer(cluster, seed, seconds * (1 - CALM_SHARE), under_faults)
        rest(cluster, seconds * CALM_SHARE, at_rest)
        (folder / "samples.json").write_text(json.dumps([under_faults.samples, at_rest.samples]))
        yield from under_faults.findings() + at_rest.findings()

        # The number of steps is known only now, so the job is stopped and resumed with that limit.
        cluster.command("stop", cluster.etcd.master, "--job-id=soak")
        yield from finish(cluster)
        steps = cluster.step() + 1 + LAST_STEPS
        say(f"the job has stopped, and resumes until it has done {steps} steps")
        cluster.start_job([*example, "--sharded", f"--max-steps={steps}"], f"--nnodes={NODES}")
        yield from finish(cluster)
        resumed = steps_in("".join(node.launcher.out for node in cluster.nodes))
        if len(resumed) > LAST_STEPS:
            yield f"the stop lost steps: the job resumed at step {min(resumed)[0]}"
        say("the job has ended, and the calm run begins")
        yield from compare_with_calm_run(cluster, example, steps)


def main():
    parser = argparse.ArgumentParser("./dev soak", description=__doc__)
    parser.add_argument("--minutes", type=float, default=30, help="how long to train (30)")
    parser.add_argument("--seed", type=int, default=random.randrange(10**6), help="of the faults")
    arguments = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)
    for number in (signal.SIGTERM, signal.SIGHUP):  # So that the cluster is taken down.
        signal.signal(number, signal.default_int_handler)
    folder = Path(tempfile.mkdtemp(prefix=f"soak-{arguments.seed}-", dir=ROOT / "build"))
    say(
        f"./dev soak --minutes {arguments.minutes:g} --seed {arguments.seed}, with logs in {folder}"
    )
    failures = 0
    for finding in soak(folder, arguments.seed, 60 * arguments.minutes):
        say(f"FAILED: {finding}")
        failures += 1
    say(f"{failures} checks failed" if failures else "all checks passed")
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
