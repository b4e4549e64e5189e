"""Restarts from the snapshots that the launchers hold in memory."""

import contextlib
import json
import os
import signal
import subprocess
from pathlib import Path

import pytest
import snapshotted
from commit_log import commits, team_of
from launching import CONVOY, Launch, events, free_port, wait_until

SCRIPT = snapshotted.__file__
FLAGS = "--checkpoint-dir=saved", "--snapshot-budget=1"


def resumes(folder):
    """The last step and the digest with which rank 0 began, in each generation but the first."""
    return [(c.step, c.digest) for c in commits(folder, "resumed") if c.rank == 0][1:]


def assert_resumed_whole(folder):
    digests = {(commit.step, commit.digest) for commit in commits(folder)}
    assert resumes(folder)
    assert set(resumes(folder)) <= digests


def assert_unbroken_bits(folder, kind, size, *words):
    done = commits(folder)
    (folder / "unbroken").mkdir()
    arguments = f"--nproc={size}", SCRIPT, kind, max(commit.step for commit in done) + 1
    Launch(folder / "unbroken", 0, (*arguments, *words)).finish()
    expected = {commit.step: commit.digest for commit in commits(folder / "unbroken")}
    assert [commit for commit in done if commit.digest != expected[commit.step]] == []


def stored_steps(folder):
    return sorted(int(path.parent.name[5:13]) for path in folder.glob("saved/*/manifest.json"))


def slots_of(pid):
    """The first words of each snapshot that a process has used: its state, and its fillings."""
    found = []
    for path in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            if "convoy-snapshot" in os.readlink(path):
                with path.open("rb", buffering=0) as file:
                    found.append(tuple(memoryview(file.read(16).ljust(16, b"\0")).cast("Q")))
    return found


def fillings_of(pid):
    return [fillings for _, fillings in slots_of(pid)]


def is_copying(pid):
    return any(state == 0 and fillings > 0 for state, fillings in slots_of(pid))


def steady_team(folder, size, *launchers):
    """Waits until each worker has refilled both its snapshots."""
    team = team_of(folder, size, *launchers)
    wait_until(lambda: all(min(fillings_of(pid), default=0) > 1 for pid in team))
    return team


def stop_inside_a_copy(pid):
    def is_stopped_inside():
        os.kill(pid, signal.SIGSTOP)
        wait_until(lambda: Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] == "T")
        return is_copying(pid) or os.kill(pid, signal.SIGCONT)

    wait_until(is_stopped_inside, pause=0.002)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "size", "overlap"),
    [
        ("ddp", 2, "1"),
        ("fsdp", 2, "0"),
        pytest.param("fsdp_tp", 4, "1", marks=pytest.mark.soak),
    ],
)
def test_kills_at_every_phase_of_a_snapshot_change_no_bit(launch, tmp_path, kind, size, overlap):
    env = {"CONVOY_OVERLAP_SNAPSHOTS": overlap}
    job = launch(f"--nproc={size}", *FLAGS, SCRIPT, kind, 0, "ballast", env=env)
    for fault in ("backward.1", "capture.0"):
        steady_team(tmp_path, size, job)
        (tmp_path / fault).touch()
        wait_until(lambda fault=fault: not (tmp_path / fault).exists())
    for victim in (0, 1):  # The rank that is inside its copy, and then a peer that is past its own.
        team = steady_team(tmp_path, size, job)
        stop_inside_a_copy(team[0])
        if victim == 1:
            wait_until(lambda team=team: not is_copying(team[1]))
            (tmp_path / "load.1").touch()
        os.kill(team[victim], signal.SIGKILL)
    steady_team(tmp_path, size, job)
    assert not (tmp_path / "load.1").exists()
    assert stored_steps(tmp_path) == []
    job.signal(signal.SIGTERM).finish(128 + signal.SIGTERM)
    recoveries = events(tmp_path / "log", "recovery")
    assert {(event["from"], event["workers"]) for event in recoveries} == {("memory", "warm")}
    assert len(recoveries) in (4, 5)  # Rank 0 may begin a step before rank 1 dies in its load.
    assert_unbroken_bits(tmp_path, kind, size, "ballast")


@pytest.mark.slow
def test_the_report_says_where_a_recoverys_time_went_and_where_its_state_came_from(
    launch, tmp_path
):
    job = launch(*FLAGS, SCRIPT, "alone", 0)
    os.kill(steady_team(tmp_path, 1, job)[0], signal.SIGKILL)
    job.wait_for_event("recovery").signal(signal.SIGTERM).finish(128 + signal.SIGTERM)
    report = json.loads(subprocess.check_output([CONVOY, "report", "--json", tmp_path / "log"]))
    (found,) = [incident for incident in report["incidents"] if incident["kind"] == "recovery"]
    phases = [found[name] for name in ("stop", "start", "set_up", "load")]
    assert sum(phases) == pytest.approx(found["seconds"], abs=0.002)
    assert min(phases[1:]) > 0
    ((last_step, _),) = resumes(tmp_path)
    assert (found["from"], found["step"]) == ("memory", last_step + 1)
    assert f"to load step {last_step + 1} from memory" in found["text"]


@pytest.mark.slow
def test_a_budget_of_0_takes_no_snapshot(launch, tmp_path):
    job = launch("--checkpoint-dir=saved", "--snapshot-budget=0", SCRIPT, "alone", 0)
    wait_until(lambda: len(commits(tmp_path)) > 50)
    os.kill(commits(tmp_path)[-1].pid, signal.SIGKILL)
    job.wait_for_event("recovery", **{"from": "nothing"})


@pytest.mark.parametrize("budget", ["-0.1", "2", "2%", "nan"])
def test_a_budget_that_is_no_share_is_refused(run, budget):
    assert "from 0 to 1, such as 0.02" in run(f"--snapshot-budget={budget}", "true", code=2).err


@pytest.mark.slow
def test_a_job_that_gives_up_stores_its_newest_snapshot_and_a_break_stores_nothing(
    launch, run, tmp_path
):
    run(*FLAGS, SCRIPT, "alone", 0, "breaks")
    assert stored_steps(tmp_path) == []
    job = launch("--nproc=2", "--max-restarts=0", *FLAGS, SCRIPT, "fsdp", 0)
    os.kill(steady_team(tmp_path, 2, job)[1], signal.SIGKILL)
    job.finish(128 + signal.SIGKILL)
    (step,) = stored_steps(tmp_path)
    subprocess.run([CONVOY, "checkpoint", "verify", tmp_path / "saved"], check=True)
    run("--nproc=2", *FLAGS, SCRIPT, "fsdp", step + 1)
    assert resumes(tmp_path)[-1] in {
        (c.step, c.digest) for c in commits(tmp_path) if c.step == step - 1
    }


# The weights get a NaN once, after the first checkpoint. The script notices that when asked to.
POISONED = """
import os, torch, convoy
job = convoy.init()
state = {"weights": torch.zeros(4)}
job.track(state=state)
is_first = os.environ["CONVOY_GENERATION"] == "1"
for epoch in job.epochs(2, save_interval=0):
    state["weights"] += 1
    for step in job.batches(range(10**9 * epoch), save_interval=1000):
        if is_first and step == 0:
            state["weights"] += torch.nan
            print("pid", os.getpid(), "is poisoned")
        if os.path.exists("check"):
            assert state["weights"].isfinite().all()
            print("went on from step", step, "with", state["weights"].tolist())
            break
"""


def test_a_snapshot_that_makes_its_restart_fail_is_passed_over(launch, tmp_path):
    (tmp_path / "train.py").write_text(POISONED)
    job = launch(*FLAGS, "train.py")
    worker = int(job.wait_for("is poisoned").out.split()[-3])
    wait_until(lambda: len(fillings := fillings_of(worker)) == 2 and min(fillings) > 2)
    (tmp_path / "check").touch()
    assert "went on from step 0 with [2.0, 2.0, 2.0, 2.0]" in job.finish().out
    assert len(events(tmp_path / "log", "failure")) == 2
    assert "are passed over" in job.err


@pytest.mark.slow
def test_a_job_that_diverges_again_leaves_no_checkpoint_with_the_nan(run, tmp_path):
    (tmp_path / "train.py").write_text(
        "import torch, convoy\n"
        "job, weights = convoy.init(), torch.zeros(4)\n"
        "job.track(weights=weights)\n"
        "for step in job.batches(range(9999)):\n"
        "    assert step < 1000\n"
        "    weights += torch.nan"
    )
    assert "the last snapshot is not stored" in run(*FLAGS, "train.py", code=1).err
    assert stored_steps(tmp_path) == []
    job = run(*FLAGS, "--max-restarts=0", "train.py", code=1)
    assert "has a NaN or an infinity in 'weights'" in job.err


DIES_IN_EVALUATION = """
import os, signal, sys, torch, convoy
job = convoy.init(save_interval=float(sys.argv[1]))
job.track(weights=torch.zeros(4))
for epoch in job.epochs(2):
    seen = []
    for index in job.batches(range(500)):
        seen.append(index)
        torch.ones(400, 400).matmul(torch.ones(400, 400))
    if epoch == 1 and os.environ["CONVOY_GENERATION"] == "1":
        os.kill(os.getpid(), signal.SIGKILL)
print("the last epoch had", len(seen), "batches, up to", seen[-1])
"""


@pytest.mark.slow
def test_a_restart_never_resumes_at_the_very_end_of_a_pass(run, tmp_path):
    (tmp_path / "train.py").write_text(DIES_IN_EVALUATION)
    job = run(*FLAGS, "train.py", 300)
    assert "batches, up to 499" in job.out
    assert len(events(tmp_path / "log", "failure")) == 1
    assert "had 500" not in job.out


@pytest.mark.slow
def test_a_script_that_saves_only_between_epochs_resumes_only_there(run, tmp_path):
    (tmp_path / "train.py").write_text(DIES_IN_EVALUATION)
    assert "had 500 batches" in run(*FLAGS, "train.py", 0).out


def break_storage(folder):
    (folder / "saved").rename(folder / "away")
    (folder / "saved").symlink_to("saved")  # Every access fails, also for root.


def mend_storage(folder):
    (folder / "saved").unlink()
    (folder / "away").rename(folder / "saved")


@pytest.mark.slow
def test_a_restart_from_memory_goes_on_with_a_full_disk(launch, tmp_path):
    (tmp_path / "saved").mkdir()
    mount = 'mount -t tmpfs -o size=8m none saved && exec "$@"'
    job = launch(*FLAGS, SCRIPT, "alone", 0, prefix=["unshare", "--mount", "sh", "-c", mount, "-"])
    (worker,) = steady_team(tmp_path, 1, job)
    filler = Path(f"/proc/{job.process.pid}/cwd/saved/filler")
    with pytest.raises(OSError, match="No space"):
        filler.write_bytes(bytes(9 << 20))
    os.kill(worker, signal.SIGKILL)
    job.wait_for_event("recovery", **{"from": "memory"}).wait_for("No space left")
    filler.unlink()
    job.signal(signal.SIGTERM).finish(128 + signal.SIGTERM)
    assert "saved at epoch 0" in job.err
    assert_resumed_whole(tmp_path)


class Nodes:
    """Launchers on loopback, each with one worker. The first hosts the store."""

    def __init__(self, launch, folder, count, *script, flags=()):
        self._launch, self._folder, self._script = launch, folder, script
        self._flags = [f"--master=127.0.0.1:{free_port()}", *FLAGS, *flags, "--log-level=debug"]
        self._flags += [f"--nnodes=1:{count}", "--lease-time=2"]
        self.all = []
        for _ in range(count):
            self.add()
        team_of(folder, count, *self.all)

    def add(self, **env):
        index = len(self.all)
        own = f"--rdzv-conf=is_host={int(index == 0)}", f"--host=127.0.0.{index + 1}"
        env = {"CONVOY_TOKEN": "secret", "GLOO_SOCKET_IFNAME": "lo", **env}
        self.all.append(self._launch(*self._flags, *own, SCRIPT, *self._script, env=env))

    def wait_for_mirrors(self, nodes):
        for node in nodes:
            node.wait_for("mirrored step", node.err.count("mirrored step") + 3)

    def sources(self):
        """Where the first node's worker has loaded from, in each of its processes."""
        restores = [e for e in events(self._folder / "log", "restore") if e["rank"] == 0]
        restores.sort(key=lambda event: event["time"])
        return list({event["pid"]: event["from"] for event in restores}.values())

    def stop(self, nodes):
        for node in nodes:
            node.signal(signal.SIGTERM)
        for node in nodes:
            node.finish(128 + signal.SIGTERM)


@pytest.mark.slow
@pytest.mark.parametrize("kind", [pytest.param("ddp", marks=pytest.mark.soak), "fsdp"])
def test_a_lost_nodes_part_comes_from_its_mirror_with_storage_unreadable(launch, tmp_path, kind):
    nodes = Nodes(launch, tmp_path, 2, kind, 0, flags=["--elastic-timeout=9999"])
    nodes.wait_for_mirrors(nodes.all)
    break_storage(tmp_path)
    nodes.all[1].kill_with_reaper()
    nodes.add()
    living = [nodes.all[0], nodes.all[2]]
    nodes.wait_for_mirrors(living[1:])
    assert nodes.sources() == ["mirror"]
    mend_storage(tmp_path)
    nodes.stop(living)
    assert_resumed_whole(tmp_path)
    assert_unbroken_bits(tmp_path, kind, 2)


@pytest.mark.slow
def test_fewer_ranks_go_on_from_a_mirror_and_from_storage_if_that_is_lost_too(launch, tmp_path):
    first = launch(*FLAGS, SCRIPT, "alone", 0)
    team_of(tmp_path, 1, first)
    first.signal(signal.SIGTERM).finish(128 + signal.SIGTERM)
    (saved,) = stored_steps(tmp_path)
    nodes = Nodes(launch, tmp_path, 4, "fsdp", 0, flags=["--elastic-timeout=3"])
    nodes.wait_for_mirrors(nodes.all)
    break_storage(tmp_path)
    nodes.all.pop().kill_with_reaper()
    team_of(tmp_path, 3, *nodes.all)
    assert nodes.sources()[-1] == "mirror"
    mend_storage(tmp_path)
    nodes.wait_for_mirrors(nodes.all)
    for node in nodes.all[1:]:
        node.signal(signal.SIGSTOP)
    for node in nodes.all[1:]:
        node.kill_with_reaper()
    team_of(tmp_path, 1, nodes.all[0])
    assert (nodes.sources()[-1], resumes(tmp_path)[-1][0]) == ("storage", saved - 1)
    assert_resumed_whole(tmp_path)


@pytest.mark.slow
def test_a_job_that_ends_with_a_nodes_loss_stores_that_nodes_part_from_the_mirror(launch, tmp_path):
    nodes = Nodes(launch, tmp_path, 2, "fsdp", 0, flags=["--elastic-level=-1"])
    nodes.wait_for_mirrors(nodes.all)
    nodes.all[1].kill_with_reaper()
    nodes.all[0].finish(1)
    assert len(stored_steps(tmp_path)) == 1
    subprocess.run([CONVOY, "checkpoint", "verify", tmp_path / "saved"], check=True)


@pytest.mark.slow
def test_a_worker_of_job_steps_that_dies_alone_goes_on_from_its_snapshot(launch, tmp_path):
    job = launch(*FLAGS, Path(SCRIPT).with_name("steady.py"), -1, "slow")
    os.kill(steady_team(tmp_path, 1, job)[0], signal.SIGKILL)
    job.wait_for_event("recovery", **{"from": "memory", "workers": "warm"})
    assert stored_steps(tmp_path) == []
