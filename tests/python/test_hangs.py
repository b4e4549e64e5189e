"""Hangs of unchanged scripts on two nodes, and what the launchers say of them."""

import json
import os
import re
import signal

import pytest
from launching import SCRIPTS, events, free_port, sh, wait_until
from observing import command, figures

pytestmark = pytest.mark.slow

SCRIPT = SCRIPTS / "hanging.py"


def place_of(mark):
    lines = SCRIPT.read_text().splitlines()
    (number,) = [n for n, line in enumerate(lines, 1) if line.endswith(f"  # {mark}")]
    return re.escape(f"{SCRIPT}:{number} in ")


def start(launch, wrapper, *flags):
    """Ranks 0 and 1 on the first node, and rank 2 on the second."""
    flags += "--nnodes=2", f"--master=127.0.0.1:{free_port()}", "--on-event=cat >>events.jsonl"
    nodes = [
        launch(*flags, f"--node-rank={rank}", f"--nproc-per-node={2 - rank}", SCRIPT, wrapper)
        for rank in (0, 1)
    ]
    nodes[1].wait_for("training")
    return nodes


def wait_for_finding(nodes, pattern):
    for node in nodes:
        wait_until(lambda node=node: re.search(pattern, node.err), lambda node=node: node.err)


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp"])
def test_each_hang_is_put_down_to_its_rank_and_line_and_nothing_ends(launch, tmp_path, wrapper):
    nodes = start(launch, wrapper, "--report-hang-after=3")
    others = rf".*; ranks 0-1 wait in \w+ of \[\d+\], collective \d+ .*, at {place_of('step')}"
    absent = r"no progress for 3 s: rank 2 on \S+ never came, and is at "
    findings = {
        "sleep": place_of("sleep"),
        "loader": rf".*, waiting for its loader process \d+ at {place_of('loader')}",
        "stop": rf"{place_of('stop')}suffer \(stopped by a signal\)",
        "deadlock": place_of("deadlock"),
    }
    for fault, place in findings.items():
        (tmp_path / fault).touch()
        wait_for_finding(nodes, absent + place + others)
        if fault == "deadlock":
            break
        moves = [node.err.count("the job moves again") for node in nodes]
        (tmp_path / fault).unlink(missing_ok=True)
        if fault == "stop":
            os.kill(int(next(tmp_path.glob("stopped.*")).suffix[1:]), signal.SIGCONT)
        wait_until(lambda moves=moves: [n.err.count("the job moves again") for n in nodes] > moves)

    stacks = command("stacks", "--log-dir", tmp_path / "log", "--join-timeout=60").stdout
    assert re.match(rf"rank 2 on .*\n.*\n +{place_of('deadlock')}suffer\n", stacks)
    assert "\n\nranks 0-1 (2 in all)\n" in stacks
    assert not events(tmp_path / "log", "exit")
    report = figures(tmp_path / "log")
    assert any(re.match(absent + place_of("deadlock"), i["text"]) for i in report["incidents"])

    def deadlocks():
        told = [json.loads(line) for line in (tmp_path / "events.jsonl").read_text().splitlines()]
        return [event["event"] for event in told if re.search(place_of("deadlock"), event["text"])]

    assert wait_until(deadlocks) == ["hang"]
    assert '"event":"recovery"' in (tmp_path / "events.jsonl").read_text()
    assert report["seconds"]["recovery"] > 2


@pytest.mark.parametrize("wrapper", ["ddp", pytest.param("fsdp", marks=pytest.mark.soak)])
def test_the_final_error_names_the_rank_that_skipped_a_collective(launch, tmp_path, wrapper):
    nodes = start(launch, wrapper, "--hang-timeout=10")
    (tmp_path / "skip").touch()
    for node in nodes:
        assert re.search(
            r"the job failed: rank 2 on .* made no progress for 10 s .* different collectives: "
            rf"rank 2 on \S+ waits in .*{place_of('step')}.*; "
            rf"ranks 0-1 wait in barrier.*{place_of('barrier')}",
            node.finish(128 + signal.SIGABRT).err,
        ), node.err


def test_a_node_that_waits_for_a_working_node_is_no_hang(launch, tmp_path):
    flags = "--nnodes=2", f"--master=127.0.0.1:{free_port()}", "--report-hang-after=4"
    script = sh("while [ $RANK = 0 ] && [ ! -f hang ]; do echo busy; sleep 0.1; done; sleep 600")
    nodes = [launch(*flags, f"--node-rank={rank}", *script) for rank in (0, 1)]
    nodes[0].wait_for("busy", 60)
    assert "no progress" not in nodes[1].err
    (tmp_path / "hang").touch()
    nodes[1].wait_for("no progress for ")


def test_a_stopped_server_is_named(launch, tmp_path):
    script = sh(
        '[ "$TRAINING_ROLE" = PSERVER ] && touch stopping && kill -STOP $$; '
        "until [ -f stopping ]; do echo busy; sleep 0.1; done; sleep 600"
    )
    job = launch("--server_num=1", "--trainer_num=1", "--report-hang-after=2", *script)
    job.wait_for("no answer came from server 0 on ")
