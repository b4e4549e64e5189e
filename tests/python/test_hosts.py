"""Jobs across network namespaces, and under a real Slurm."""

import fcntl
import json
import os
import re
import shlex
import socket
import struct
import subprocess
import termios

import parity
import pytest
from commit_log import commits
from launching import CONVOY, DUMP, ROOT, SCRIPTS, column, dumps, free_port, sh, wait_until
from live import PROGRAMS
from test_example import EXAMPLES, digest_in

pytestmark = pytest.mark.slow


@pytest.fixture
def on_hosts(launch, network):
    """Runs one launcher on each of some new hosts, with that many workers."""

    def run(sizes, *arguments, **options):
        hosts = [network.add_host() for _ in sizes]
        flags = [f"--nnodes={len(sizes)}", f"--master={hosts[0].address}:29400"]
        launchers = [
            launch(
                *flags,
                f"--nproc={size}",
                f"--log-dir=log{rank}",
                f"--rank={rank}",
                *arguments,
                prefix=host.prefix,
                **options,
            )
            for rank, (host, size) in enumerate(zip(hosts, sizes, strict=True))
        ]
        return [launcher.finish() for launcher in launchers]

    return run


@pytest.mark.parametrize("example", EXAMPLES.values(), ids=EXAMPLES)
def test_two_hosts_train_the_example_like_one_process(on_hosts, run, example):
    first, _ = on_hosts([1, 1], example, "--steps", 5, env={"CONVOY_TOKEN": "a token"})
    assert digest_in(first.out) == digest_in(run(example, "--steps", 5).out)
    assert "warning" not in first.err


@pytest.mark.parametrize("kind", ["library", pytest.param("gloo", marks=pytest.mark.soak)])
def test_parity_on_hosts_of_different_sizes(on_hosts, tmp_path, kind):
    on_hosts([2, 1], SCRIPTS / "train_parity.py", kind, 12)
    parity.assert_parity([json.loads((tmp_path / f"losses.{r}").read_text()) for r in range(3)], 12)


def test_every_collective_works_between_machines(on_hosts):
    assert len(on_hosts([2, 1], SCRIPTS / "across_machines.py")) == 2


def test_each_node_advertises_a_reachable_address_and_warns_once_without_a_token(
    on_hosts, tmp_path
):
    launchers = on_hosts([1, 1], *DUMP)
    assert column(dumps(tmp_path), "PADDLE_TRAINERS") == ["10.77.0.1,10.77.0.2"] * 2
    assert [launcher.err.count("without a token") for launcher in launchers] == [1, 1]


@pytest.fixture
def slurm(tmp_path):
    """A cluster of this machine alone, on loopback. Yields the variables that its clients need."""
    name = socket.gethostname().split(".")[0]
    key, munge = tmp_path / "munge.key", tmp_path / "munge.socket"
    key.write_bytes(os.urandom(64))
    key.chmod(0o600)
    settings = {
        "ClusterName": "test",
        "SlurmctldHost": f"{name}(127.0.0.1)",
        "SlurmctldPort": free_port(),
        "SlurmdPort": free_port(),
        "SlurmUser": "root",
        "AuthInfo": f"socket={munge}",
        "StateSaveLocation": tmp_path / "state",
        "SlurmdSpoolDir": tmp_path / "spool",
        "SlurmctldPidFile": tmp_path / "slurmctld.pid",
        "SlurmdPidFile": tmp_path / "slurmd.pid",
        "SlurmdParameters": "config_overrides",
        "ProctrackType": "proctrack/linuxproc",
        "TaskPlugin": "task/none",
        "MpiDefault": "none",
        "MailProg": "/bin/true",
        "NodeName": f"{name} NodeAddr=127.0.0.1 CPUs=2 RealMemory=1000",
        "SelectType": "select/cons_tres",
        "SelectTypeParameters": "CR_CPU_Memory",
        "DefMemPerCPU": 100,
        "PartitionName": "all Nodes=ALL Default=YES",
    }
    (tmp_path / "slurm.conf").write_text("".join(f"{k}={v}\n" for k, v in settings.items()))
    variables = {"SLURM_CONF": str(tmp_path / "slurm.conf")}
    environment = {**os.environ, **variables}
    files = [f"--{kind}-file={tmp_path}/munge.{kind}" for kind in ("key", "pid", "seed", "log")]
    daemons = [subprocess.Popen(["munged", "--foreground", "--force", f"--socket={munge}", *files])]
    try:
        wait_until(munge.exists)
        daemons += [
            subprocess.Popen([daemon, "-D"], env=environment) for daemon in ("slurmctld", "slurmd")
        ]
        ask = {"env": environment, "capture_output": True, "text": True}
        wait_until(lambda: subprocess.run(["sinfo", "-h", "-o%t"], **ask).stdout.strip() == "idle")
        yield variables
    finally:
        for daemon in reversed(daemons):
            daemon.terminate()
            daemon.wait(60)


def test_under_srun_the_job_comes_from_the_allocation(run, slurm, tmp_path):
    run("--nproc=2", *DUMP, launcher=["srun", "--ntasks=2", CONVOY, "run"], env=slurm)
    workers = dumps(tmp_path)
    assert column(workers, "RANK") == list("0123")
    assert column(workers, "GROUP_RANK") == column(workers, "SLURM_PROCID") == list("0011")


def test_from_an_interactive_shell_srun_starts_one_job(run, slurm, tmp_path):
    typed, step = (
        shlex.join([CONVOY, "run", f"--role={role}", *DUMP]) for role in ("typed", "step")
    )
    controller, terminal = os.openpty()
    with open(controller), open(terminal):
        fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", 24, 80, 0, 0))
        os.write(controller, f"{typed}; srun --overlap --ntasks=2 {step}; exit\n".encode())
        shell = ["srun", "--ntasks=2", "--pty", "bash", "--norc"]
        run(launcher=shell, env={**slurm, "HISTFILE": ""}, stdin=terminal, stdout=terminal)
    workers = dumps(tmp_path)
    assert all(column(workers, "SLURM_PTY_PORT"))
    places = sorted((each["ROLE_NAME"], each["RANK"], each["WORLD_SIZE"]) for each in workers)
    assert places == [("step", "0", "2"), ("step", "1", "2"), ("typed", "0", "1")]


def test_the_batch_script_of_deploy_runs(run, slurm, tmp_path):
    sbatch = [
        "sbatch",
        "--wait",
        "--nodes=1",
        "--output=slurm.out",
        ROOT / "deploy" / "slurm.sbatch",
    ]
    path = f"{os.path.dirname(CONVOY)}:{os.environ['PATH']}"
    run("--nproc=2", *DUMP, launcher=sbatch, env={**slurm, "PATH": path})
    assert column(dumps(tmp_path), "RANK") == ["0", "1"]
    assert len(dumps(tmp_path)[0]["CONVOY_TOKEN"]) == 64


BATCH_SCRIPT = ROOT / "deploy" / "slurm.sbatch"
WARNING = re.search(r"--signal=(\w+)@", BATCH_SCRIPT.read_text())[1]
# A child of the worker that has no handler for the warning.
DECODER = '(trap "touch outlived; exit" TERM; while :; do sleep 0.1; done) & exec "$0" "$@"'


@pytest.mark.parametrize("warning", [WARNING, "USR1", None], ids=["warning", "USR1", "cancel"])
def test_the_batch_script_saves_on_slurms_signals(slurm, tmp_path, warning):
    def call(*command):
        environment = {
            **os.environ,
            **slurm,
            "PATH": f"{os.path.dirname(CONVOY)}:{os.environ['PATH']}",
        }
        return subprocess.check_output(command, cwd=tmp_path, env=environment, text=True).strip()

    script = [BATCH_SCRIPT, *sh(DECODER), PROGRAMS["c++"], "-1", "slow", "loaders"]
    job = call("sbatch", "--parsable", "--nodes=1", "--output=slurm.out", *script)
    try:
        wait_until(lambda: commits(tmp_path))
        assert "mem=1000M" in call("scontrol", "show", "job", job)
        call("scancel", *[f"--signal={warning}"] * bool(warning), job)
        end = "Restarts=1" if warning else "JobState=CANCELLED"
        wait_until(lambda: end in call("scontrol", "show", "job", job))
    finally:
        call("scancel", job)
    assert (tmp_path / "outlived").exists() == (warning != "USR1")
    steps = commits(tmp_path)[-1].step + 1
    assert f"  step {steps}  " in call(CONVOY, "checkpoint", "list", f"checkpoints/{job}")
