"""Real jobs with known troubles, and where their time is said to have gone."""

import re
import time

import pytest
from commit_log import team_of
from launching import SCRIPTS, events, repeats, wait_until
from live import PROGRAMS
from observing import Dashboard, figures, incidents

SLOWNESS = 0.1


@pytest.mark.slow
def test_a_pause_a_slow_rank_and_a_kill_are_each_put_down_to_their_rank(launch, tmp_path):
    start = time.monotonic()
    job = launch("--nproc=3", "--dashboard", 0, SCRIPTS / "troubled.py", SLOWNESS)
    board = Dashboard(job)
    board.wait_for(lambda now: (now["step"] or 0) >= 20)
    (tmp_path / "pause").touch()
    board.wait_for(lambda now: (tmp_path / "paused").exists())
    (tmp_path / "kill").touch()
    whole = board.wait_for(lambda now: now["regroupings"] and now["workers"] == 3)
    board.wait_for(lambda now: now["step"] >= 1.5 * whole["step"] + 10 and now["slow_ranks"])
    (tmp_path / "finish").touch()
    job.finish()
    elapsed = time.monotonic() - start

    report = figures(tmp_path / "log")
    ranks = [rank["seconds"] for rank in report["ranks"]]
    assert sum(report["seconds"].values()) == pytest.approx(report["wall_seconds"])
    assert report["step"] * SLOWNESS < report["wall_seconds"] < elapsed
    for rank in range(3):  # No moment is missed, or counted twice.
        samples = [each for each in events(tmp_path / "log", "sample") if each["rank"] == rank]
        assert sum(ranks[rank].values()) == pytest.approx(
            samples[-1]["time"] - report["begin"], abs=0.01
        )

    paused = float((tmp_path / "paused").read_text())
    assert any(
        (pause["rank"], pause["seconds"] > 0.7 * paused) == (0, True)
        and "for data" in pause["text"]
        for pause in incidents(report, "pause")
    )
    assert ranks[0]["data"] >= paused
    assert ranks[1]["communication"] > paused / 2

    slow = report["slow_ranks"][0]
    assert (slow["rank"], slow["in"]) == (1, "training")
    assert report["step"] * SLOWNESS / 5 < slow["cost_seconds"] < report["wall_seconds"]

    [failure] = incidents(report, "failure")
    assert (failure["rank"], failure["text"].endswith("was killed by SIGKILL")) == (2, True)
    assert min(rank["recovery"] for rank in ranks) > 0
    assert ranks[0]["redone"] > 0
    assert (report["state"], report["values"]["answer"]) == ("finished", 42)

    told = job.err[job.err.index("convoy: goodput") :]
    assert sum(map(float, re.findall(r"(\S+)%\n", told))) == pytest.approx(100, abs=0.4)
    assert re.search(r"rank 1 on \S+ was slow: .*, which cost \d", told)


FALLS_BACK = """
import os, signal, time, torch, convoy

def loader():
    for _ in range(30):
        time.sleep(0.02)
        yield

job = convoy.init(device="cpu", checkpoint_dir="saved")
model = torch.nn.Linear(1, 1)
optimizer = torch.optim.SGD(model.parameters())
job.track(model=model)
try:
    job.log(loss=torch.ones(2))
except ValueError as error:
    print(error)
for epoch in job.epochs(2, save_interval=0):
    for batch, _ in enumerate(job.batches(loader()) if epoch else range(7)):
        time.sleep(0.01)
        optimizer.step()
        if batch == 20 and os.environ["CONVOY_RESTART_COUNT"] == "0":
            while not any(name.startswith("step-") for name in os.listdir("saved")):
                time.sleep(0.01)
            os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.mark.slow
def test_the_steps_since_a_checkpoint_are_redone_work(run, tmp_path):
    (tmp_path / "train.py").write_text(FALLS_BACK)
    assert "job.log: loss must be one number" in run("--snapshot-budget=0", "train.py").out
    report = figures(tmp_path / "log")
    # The first epoch counts its 7 updates, and the second its 30 batches, 20 of them twice.
    assert (report["step"], report["ranks"][0]["steps"]) == (37, 57)
    assert (report["failures"], report["regroupings"], len(incidents(report, "restore"))) == (
        1,
        1,
        1,
    )
    seconds = report["seconds"]
    assert seconds["redone"] > 0.5
    assert seconds["data"] > 0.5
    assert min(seconds["startup"], seconds["recovery"], seconds["checkpoint"]) > 0


def test_the_cpp_front_records_the_same(launch, tmp_path):
    job = launch("--nproc=2", "--checkpoint-dir=saved", PROGRAMS["c++"], 100000, "slow")
    team_of(tmp_path, 2, job)
    (tmp_path / "forward.1").touch()
    job.wait_for_event("start", 3)
    team_of(tmp_path, 2, job)
    wait_until(lambda: events(tmp_path / "log", "values"))
    job.signal(15).finish(143)
    report = figures(tmp_path / "log")
    assert (report["state"], incidents(report, "failure")[0]["rank"]) == ("stopped", 1)
    assert min(seconds for use, seconds in report["seconds"].items() if use != "shutdown") > 0
    assert report["values"]["step.loss"] > 0


OWN_COLLECTIVE = """
import time, torch, convoy

job = convoy.init(device="cpu", checkpoint_dir="saved", save_interval=0)
optimizers = [torch.optim.SGD([torch.ones(1)]) for _ in range(2)]
for epoch in job.epochs(2):
    for batch in range(40):
        time.sleep(0.05 * job.rank)
        job.all_reduce(torch.ones(1))
        for optimizer in optimizers:
            optimizer.step()
"""


@pytest.mark.slow
def test_the_scripts_own_waits_optimizers_and_saves_are_counted_as_they_were(run, tmp_path):
    (tmp_path / "train.py").write_text(OWN_COLLECTIVE)
    run("--nproc=2", "train.py")
    report = figures(tmp_path / "log")
    waiter, sleeper = (rank["seconds"] for rank in report["ranks"])
    slept = 80 * 0.05  # A busy machine adds any amount to the rest of the training time.
    assert min(waiter["communication"], sleeper["training"]) > slept / 2
    assert report["step"] == 80
    assert [save["step"] for save in incidents(report, "save")] == [40, 80]


def test_a_script_that_fails_before_its_first_step_has_trained_nothing(run, tmp_path):
    (tmp_path / "train.py").write_text("import convoy; convoy.init(device='cpu'); 1 / 0")
    run("train.py", code=1)
    assert figures(tmp_path / "log")["goodput"] == 0


def test_each_push_to_the_servers_is_a_step(run, tmp_path):
    (tmp_path / "train.py").write_text(
        "import torch, convoy\n"
        "embed = convoy.ps.Embedding('rows', 1)\n"
        "for key in range(50): embed(torch.tensor([key])).backward()"
    )
    run("train.py")
    report = figures(tmp_path / "log")
    assert report["step"] == 50
    assert report["seconds"]["communication"] > 0


@pytest.mark.slow
@pytest.mark.parametrize("level", [1, 2, 3])
def test_redone_steps_a_crash_and_the_time_after_the_last_step_are_no_training(
    run, tmp_path, level
):
    flags = ["--checkpoint-dir=saves", "--snapshot-budget=0"] if level > 1 else []
    job = run("--max-restarts=1", *flags, SCRIPTS / "known_goodput.py", level)
    useful = sum(float(path.read_text()) for path in tmp_path.glob("step.*"))
    report = figures(tmp_path / "log")
    # A busy machine adds time to the steps, and so only the soak run demands 3 points.
    assert report["goodput"] == pytest.approx(
        useful / report["wall_seconds"], abs=repeats(0.08, 0.03)
    )
    assert report["step"] == 60
    assert min(report["seconds"][use] for use in ("redone", "recovery", "shutdown")) > 1
    assert ("includes the waits" in job.err) == report["goodput_includes_waits"] == (level == 1)


@pytest.mark.slow
def test_no_figure_is_given_where_no_step_was_seen(run, tmp_path):
    (tmp_path / "train.py").write_text(
        "import time, torch; torch.optim.SGD([torch.ones(1)]).step(); time.sleep(1); 1 / 0"
    )
    job = run("--max-restarts=1", "--disable-torch-hooks", "train.py", code=1)
    assert "no goodput, since no step was seen" in job.err
    assert "%" not in job.err
    assert figures(tmp_path / "log")["goodput"] is None


@pytest.mark.slow
def test_the_hooks_leave_a_compiled_update_whole(run, tmp_path):
    (tmp_path / "train.py").write_text(
        "import torch\n"
        "weight = torch.ones(1, requires_grad=True)\n"
        "optimizer = torch.optim.SGD([weight], 1)\n"
        "weight.grad = torch.ones(1)\n"
        "torch.compile(lambda: optimizer.step(), backend='eager')()\n"
        "print(weight.item(), sorted(torch._dynamo.utils.counters['graph_break'].values()))"
    )
    hooked, plain = (run(*flags, "train.py").out for flags in ([], ["--disable-torch-hooks"]))
    assert hooked == plain
    assert "0.0" in plain


ODD_OPTIMIZER = """
import os, time, torch

class Odd(torch.optim.Optimizer):
    def step(self):
        self.state["count"] = torch.ones(1)

optimizer = Odd([torch.ones(1)], {})
for step in range(5):
    optimizer.step()
    time.sleep(0.1)
if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
    os._exit(1)
print("waiting")
time.sleep(600)
"""


@pytest.mark.slow
def test_a_restart_at_an_unknown_step_gives_only_a_bound(launch, tmp_path):
    (tmp_path / "train.py").write_text(ODD_OPTIMIZER)
    job = launch("--max-restarts=1", "train.py").wait_for("waiting").signal(15).finish(143)
    assert "convoy: goodput at most " in job.err
    report = figures(tmp_path / "log")
    assert (report["goodput_includes_redone"], report["seconds"]["shutdown"] > 0) == (True, True)
