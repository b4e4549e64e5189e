"""`convoy stacks`, `save`, `status` and `stop`, for the jobs of this machine."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import uuid
from pathlib import Path

import pytest
from etcd import Etcd
from launching import CONVOY, ROOT, events, free_port, sh, wait_until
from observing import command

WAITS = """
import os, threading, time

def helper():
    time.sleep(600)

def wait_here():
    print("waiting")
    time.sleep(600)

threading.Thread(target=helper, daemon=True).start()
threading.Thread(target=threading.Event().wait, daemon=True).start()
if os.environ["RANK"] == "5":
    wait_here()
wait_here()
"""

TRAINS = """
import os, sys, time, torch, convoy

job = convoy.init(device="cpu")
torch.manual_seed(0)
model = torch.nn.Linear(4, 1)
optimizer = torch.optim.Adam(model.parameters())
job.track(model=model, optimizer=optimizer)
data = torch.utils.data.TensorDataset(torch.rand(10**5, 4))

def pace(step):
    print("step", step)
    while os.path.exists("hold"):
        time.sleep(0.01)
    time.sleep(0.02)

if sys.argv[1] == "steps":
    for number, step in enumerate(job.steps(data, batch=4, shards=2)):
        for (x,) in step:
            step.backward(model(x).sum())
        step.commit(optimizer)
        pace(number)
else:
    for epoch in job.epochs(1):
        for number, _ in enumerate(job.batches(range(10**5))):
            model(torch.ones(4)).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
            pace(number)
"""


@pytest.fixture
def ask(tmp_path):
    """Calls a command for the test's own job, among those of all tests."""

    def call(name, *flags, **options):
        return command(name, "--log-dir", tmp_path / "log", "--join-timeout=100", *flags, **options)

    return call


def test_equal_stacks_are_grouped_and_the_odd_ones_come_first(launch, ask, tmp_path):
    (tmp_path / "train.py").write_text(WAITS)
    job = launch("--nproc-per-node=8", "train.py").wait_for("waiting", 8)
    pids = {event["rank"]: event["pid"] for event in events(tmp_path / "log", "start")}
    os.kill(pids[2], signal.SIGSTOP)

    def paragraph(heading, line):
        return (
            rf"{heading}\n    \S*train.py:{line} in <module>\n    \S*train.py:9 in wait_here\n"
            r"  its thread Thread-1.*:\n    \S*train.py:5 in helper\n"
        )

    expected = "\n".join(
        [
            paragraph(rf"rank 2 on \S+, process {pids[2]}: stopped by a signal", 15),
            paragraph(rf"rank 5 on \S+, process {pids[5]}", 14),
            paragraph(r"ranks 0-1, 3-4, 6-7 \(6 in all\)", 15),
        ]
    )
    wait_until(lambda: re.fullmatch(expected, ask("stacks").stdout), lambda: ask("stacks").stdout)
    assert "threading.py" in ask("stacks", "--all").stdout
    assert "running, leader" in ask("status").stdout
    assert json.loads(ask("status", "--json").stdout)["nodes"][0]["workers"] == 8
    assert ask("stop").stderr == ""
    job.finish()
    assert "you run no job with logs in" in ask("stacks", code=2).stderr


def test_stacks_reach_behind_a_shell_and_into_other_programs(launch, ask, tmp_path):
    (tmp_path / "train.py").write_text(WAITS)
    script = f'if [ $RANK = 0 ]; then "{sys.executable}" -u train.py; else exec sleep 600; fi; :'
    launch("--nproc-per-node=2", *sh(script)).wait_for("waiting")
    wait_until(
        lambda: re.search(r"train.py:9 in wait_here\n(.|\n)*nanosleep", ask("stacks").stdout),
        lambda: ask("stacks").stdout,
    )


def test_a_missing_py_spy_is_named(launch, ask, tmp_path):
    (tmp_path / "train.py").write_text(WAITS)
    alone = [shutil.copy(CONVOY, tmp_path / "convoy"), "run"]
    env = {"PATH": "/nowhere", "PYTHON_EXEC": sys.executable}
    launch("train.py", launcher=alone, env=env).wait_for("waiting")
    assert "no stack: py-spy is missing on that node. Run `pip" in ask("stacks").stdout


def test_a_node_that_does_not_answer_is_named_beside_the_others_stacks(launch, tmp_path):
    (tmp_path / "train.py").write_text(WAITS)
    flags = "--nnodes=2", f"--master=127.0.0.1:{free_port()}", "--lease-time=600"
    nodes = [
        launch(*flags, f"--node-rank={rank}", f"--rdzv-conf=is_host={1 - rank}", "train.py")
        for rank in (0, 1)
    ]
    for node in nodes:
        node.wait_for("waiting")
    nodes[1].signal(signal.SIGSTOP)
    wait_until(
        lambda: re.match(
            r"no answer came from node .*\n\nrank 0 on ",
            command("stacks", flags[1], "--join-timeout=3", code=None).stdout,
        )
    )


@pytest.mark.slow
def test_stacks_change_no_bit_of_a_job(launch, run, ask):
    arguments = "--nproc-per-node=2", ROOT / "examples/mnist/mnist.py", "--steps=40"
    calm = re.search(r"digest .*", run("--log-dir=calm", *arguments).out)[0]
    job, seen = launch(*arguments), ""
    while job.process.poll() is None:
        seen += command("stacks", "--log-dir", job._log, "--join-timeout=5", code=None).stdout
    assert "backward" in seen or "commit" in seen
    assert calm in job.finish().out


def test_of_several_jobs_none_is_stopped_by_a_guess(launch, tmp_path):
    name = uuid.uuid4().hex
    jobs = [
        launch(f"--job-id={name}", f"--log-dir={log}", *sh("echo waiting; sleep 600"))
        for log in ("log", "other log")
    ]
    for job in jobs:
        job.wait_for("waiting")
    refusal = command("stop", "--job-id", name, code=2).stderr
    assert "you run 2 jobs" in refusal
    assert f"--log-dir '{tmp_path}/other log'" in refusal
    command("stop", "--log-dir=other log", cwd=tmp_path)
    jobs[1].finish()
    assert jobs[0].process.poll() is None


@pytest.mark.slow
def test_the_only_job_is_found_without_flags_by_its_own_user_alone(launch, network, tmp_path):
    inside = network.add_host().prefix
    job = launch(*sh("echo waiting; sleep 600"), prefix=inside).wait_for("waiting")

    def call(*words):
        return subprocess.run([*inside, *words], capture_output=True, text=True, cwd="/")

    assert "running, leader" in call(CONVOY, "status").stdout
    (name,) = set(re.findall(r"@(convoy-job-\S+)", call("cat", "/proc/net/unix").stdout))
    (port,) = re.findall(r"127.0.0.1:(\d+)", call("ss", "-Hltn").stdout)
    # The checkout may be out of that user's reach, so the programs are opened first.
    as_nobody = (
        "import os, socket, sys\n"
        "convoy = os.open(sys.argv[1], os.O_RDONLY)\n"
        "os.setuid(65534)\n"
        "caller = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)\n"
        "caller.connect('\\0' + sys.argv[2])\n"
        "print(caller.recv(1000), flush=True)\n"
        "os.execve(convoy, ['convoy', 'stop', *sys.argv[3:]], {})"
    )
    for flags, cause in ([], "you run no job"), ([f"--master=127.0.0.1:{port}"], "token"):
        refused = call(sys.executable, "-c", as_nobody, CONVOY, name, *flags)
        assert (refused.stdout, cause in refused.stderr) == ("b''\n", True), refused.stderr
    assert job.process.poll() is None
    assert call(CONVOY, "stop").returncode == 0
    job.finish()


def saved_steps(folder):
    return [event["checkpoint"] for event in events(folder / "log", "save")]


@pytest.mark.slow
@pytest.mark.parametrize(("loop", "on_etcd"), [("steps", True), ("batches", False)])
def test_save_stores_the_present_step_and_stop_saves_first(launch, ask, tmp_path, loop, on_etcd):
    (tmp_path / "train.py").write_text(TRAINS)
    with Etcd(tmp_path) as etcd:
        master = etcd.master if on_etcd else f"--master=127.0.0.1:{free_port()}"
        flags = "--nnodes=2", master, "--checkpoint-dir=saves"
        nodes = [launch(*flags, "train.py", loop) for _ in range(2)]
        nodes[0].wait_for("step 5\n")
        steps = []
        for name in "save", "save", "stop":
            reached = int(re.findall(r"step (\d+)\n", nodes[0].out)[-1])
            told = re.match(r"saved step (\d+) in (.*)\n", ask(name).stdout)
            assert (int(told[1]) >= reached, Path(told[2])) == (True, tmp_path / "saves")
            steps.append(int(told[1]))
            if name == "save":
                assert told[1] in command("checkpoint", "verify", tmp_path / "saves").stdout
                nodes[0].wait_for(f"step {steps[-1] + 5}\n")
        for node in nodes:
            node.finish()
    assert steps == sorted(set(steps))
    assert set(steps) <= set(saved_steps(tmp_path))


@pytest.mark.slow
def test_a_job_that_cannot_save_says_why_and_can_still_be_stopped(launch, ask, tmp_path):
    (tmp_path / "train.py").write_text(TRAINS)
    job = launch("train.py", "batches").wait_for("step 1\n")
    assert "with a checkpoint directory" in ask("save", code=1).stderr
    ask("stop")
    job.finish()

    (tmp_path / "hold").touch()
    job = launch("--checkpoint-dir=saves", "--shutdown-timeout=0", "train.py", "batches")
    job.wait_for("step 0\n")
    flags = "--log-dir", tmp_path / "log", "--join-timeout=3"
    assert "no save has begun within 3 s" in command("save", *flags, code=1).stderr
    assert "warning: no save has begun" in command("stop", *flags).stderr
    job.finish()


@pytest.mark.slow
@pytest.mark.parametrize("loop", ["steps", "batches"])
def test_a_save_that_fails_says_so_and_does_not_hold_up_a_stop(launch, ask, tmp_path, loop):
    (tmp_path / "train.py").write_text(TRAINS)
    job = launch("--checkpoint-dir=saves", "--max-restarts=100", "train.py", loop)
    job.wait_for("step 1\n")
    ask("save")
    (tmp_path / "saves").rename(tmp_path / "moved")
    (tmp_path / "saves").touch()
    assert "warning: the save has failed" in command("stop", "--log-dir", job._log).stderr
    assert "stopped by `convoy stop`" in job.finish(1).err
