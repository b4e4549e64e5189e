"""`--on-event` and `--log-tensorboard`: what leaves the job for other programs."""

import json
import math
import os
import signal

import pytest
from launching import free_port, is_alive, sh, wait_until

KEEPS = '--on-event=cat /dev/stdin >".event.$$" && mv ".event.$$" "event.$$.json"'
FAILS_ONCE = sh(
    r"""if [ $RANK = 1 ] && mkdir failed
    then echo "a '\$(echo text)' $CONVOY_TOKEN" >&2; exit 3; fi
    [ $TORCHELASTIC_RESTART_COUNT = 1 ] || sleep 600"""
)


def told(folder):
    found = [json.loads(path.read_text()) for path in folder.glob("event.*.json")]
    return sorted(found, key=lambda event: event["time"])


def test_a_job_on_two_nodes_tells_each_event_once(launch, tmp_path):
    flags = "--nnodes=2", f"--master=127.0.0.1:{free_port()}", "--max-restarts=1", "--job-id=bert"
    env = {"CONVOY_TOKEN": "the-token-of-this-job"}
    for node in [launch(*flags, KEEPS, *FAILS_ONCE, env=env) for _ in range(2)]:
        assert "--on-event" not in node.finish().err
    failure, recovery, end = told(tmp_path)
    assert [event["event"] for event in told(tmp_path)] == ["failure", "recovery", "end"]
    assert (failure["rank"], failure["code"], failure["job_id"]) == (1, 3, "bert")
    assert failure["text"].startswith("job bert: rank 1 on ")
    assert "a '$(echo text)'" in failure["log"]
    assert env["CONVOY_TOKEN"] not in failure["log"]
    assert "all ranks are back after" in recovery["text"]
    assert (end["code"], end["of"], end["log_dir"]) == (0, "job", str(tmp_path / "log"))


@pytest.mark.parametrize("lost", [0, 1])
@pytest.mark.parametrize("may_take_over", [False, True])
def test_a_lost_node_is_told_once_also_if_it_had_the_store(launch, tmp_path, lost, may_take_over):
    flags = "--nnodes=3", f"--master=127.0.0.1:{free_port()}", "--max-restarts=1", KEEPS
    script = sh("echo started; sleep 600")
    nodes = [launch(*flags, "--node-rank=0", *script).wait_for("waiting for 2 more nodes")]
    flags += () if may_take_over else ("--rdzv-conf=is_host=0",)
    nodes += [launch(*flags, f"--node-rank={rank}", *script) for rank in (1, 2)]
    for node in nodes:
        node.wait_for("started")
    nodes.pop(lost).signal(signal.SIGKILL)
    wait_until(lambda: told(tmp_path))
    for node in reversed(nodes):
        node.signal(signal.SIGTERM).process.wait()
    assert sum("was lost" in e["text"] for e in told(tmp_path) if e["event"] == "failure") == 1


def test_the_end_says_why_a_job_failed_or_stopped(launch, run, tmp_path):
    run(KEEPS, *sh("exit 7"), code=7)
    assert told(tmp_path)[-1]["text"].startswith("job default: failed with code 7: rank 0 on ")
    job = launch(KEEPS, *sh("echo waiting; sleep 600")).wait_for("waiting")
    job.signal(signal.SIGINT).finish(128 + signal.SIGINT)
    assert told(tmp_path)[-1]["signal"] == "SIGINT"


def test_a_command_that_hangs_holds_nothing_up_and_outlives_nobody(launch, tmp_path):
    hangs = "--on-event=sleep 600 & echo $! >>pids; wait"
    script = sh("if mkdir failed; then exit 1; fi; echo again; sleep 600")
    job = launch("--max-restarts=1", hangs, "--on-event-timeout=3600", *script).wait_for("again")
    pids = tmp_path / "pids"
    wait_until(lambda: pids.exists() and len(pids.read_text().split()) == 2)
    job.signal(signal.SIGKILL).process.wait()
    for pid in map(int, pids.read_text().split()):
        os.killpg(os.getpgid(pid), signal.SIGKILL)

    pids.unlink()
    job = launch(hangs, "--on-event-timeout=5", "/bin/true")
    pid = int(wait_until(lambda: pids.exists() and pids.read_text()))
    job.signal(signal.SIGKILL)
    wait_until(lambda: not is_alive(pid))


@pytest.mark.parametrize(
    ("flags", "warning"),
    [
        (["--on-event=sleep 600", "--on-event-timeout=0.5"], "was killed after 0.5 s"),
        (["--on-event=echo no such channel >&2; exit 22"], "exited with code 22: no such channel"),
        (["--on-event=kill -9 0"], ""),
    ],
)
def test_a_command_that_fails_is_only_a_warning(run, flags, warning):
    assert f"warning: --on-event for 'end' {warning}" in run(*flags, "/bin/true").err


LOGS = """
import convoy, time, torch

job = convoy.init(device="cpu")
optimizer = torch.optim.SGD([torch.ones(1)])
for step in range(5):
    optimizer.step()
    job.log(**{"it's a loss": 5e6, "scale": float("nan") if step else 1})
    time.sleep(0.3)
"""


@pytest.mark.slow
def test_only_the_first_nan_is_told(launch, tmp_path):
    (tmp_path / "train.py").write_text(LOGS)
    flags = "--nnodes=2", f"--master=127.0.0.1:{free_port()}"
    for node in [launch(*flags, KEEPS, "train.py") for _ in range(2)]:
        node.finish()
    assert [(e["event"], e.get("name")) for e in told(tmp_path)] == [
        ("nan", "scale"),
        ("end", None),
    ]


@pytest.mark.slow
def test_tensorboard_reads_the_logged_numbers(run, tmp_path):
    from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
    from tensorboard.util.tensor_util import make_ndarray

    (tmp_path / "train.py").write_text(LOGS)
    assert "warning" not in run("--log-tensorboard=run's $curves", "train.py").err
    board = EventAccumulator(str(tmp_path / "run's $curves")).Reload()
    last = board.Tensors("it's a loss")[-1]
    assert (last.step, make_ndarray(last.tensor_proto)) == (5, 5e6)
    assert math.isnan(make_ndarray(board.Tensors("scale")[-1].tensor_proto))
    assert "cannot write" in run("--log-tensorboard=train.py/curves", "train.py").err
