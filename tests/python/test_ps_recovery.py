"""Jobs that replace one lost server or trainer while the others go on."""

import random
import re

import pytest
from launching import SCRIPTS, events, repeats
from ps_servers import BY_ROLE

FLAGS = ["--server_num=2", "--trainer_num=2", "--checkpoint-dir=saves", "--save-interval=0"]
EACH_BATCH_ONCE = "seen 96, pushes [1.0, 48.0]"
REPLACING = "replacing it, while the others go on"


@pytest.fixture
def train(launch):
    def start(*faults, flags=(), mode="sync", loop="batches", code=0):
        script = SCRIPTS / "tables_with_faults.py"
        env = {"MODE": mode, "LOOP": loop}
        job = launch(*FLAGS, *flags, *BY_ROLE, script, *faults, env=env).finish(code)
        return job.out + job.err

    return start


def digest_in(text):
    assert EACH_BATCH_ONCE in text
    return re.search(r"digest (\w+)", text)[1]


@pytest.mark.parametrize("seed", range(repeats(1, 10)))
def test_20_kills_of_servers_leave_the_bits_of_an_unbroken_run(train, tmp_path, seed):
    unbroken = digest_in(train(flags=["--checkpoint-dir=calm", "--log-dir=calm-log"]))
    choose = random.Random(seed)
    # In each four batches between two saves, a kill in a step, and in most a kill in the save.
    faults = [
        f"{epoch}:{first + batch}:{kind}{choose.randrange(2)}"
        for epoch in range(4)
        for first in (0, 4, 8)
        for kind, batch in [("s", choose.choice([1, 2])), ("w", 3)][: 1 + (first < 8)]
    ]
    text = train(*faults)
    assert digest_in(text) == unbroken
    assert text.count(" starts\n") == 2
    # Two kills may hit the same process.
    assert 18 <= text.count(REPLACING) == len(events(tmp_path / "log", "failure")) <= 20
    assert "They are saved again" in text


@pytest.mark.slow
def test_a_log_that_does_not_reach_back_restarts_all_and_says_so(train):
    text = train("1:11:s1", flags=["--replay-limit-mb=1", "--max-restarts=1"], loop="epochs")
    assert "so until the next save a lost server restarts the whole job" in text
    assert re.search(r"lost a peer: server 1 .* have passed the limit", text)
    assert text.count(" starts\n") == 4
    assert EACH_BATCH_ONCE in text


@pytest.mark.slow
def test_a_change_that_no_trainer_could_send_again_restarts_all(train):
    text = train("1:11:o0", loop="epochs")
    assert REPLACING not in text
    assert EACH_BATCH_ONCE in text


def test_a_replacement_costs_a_restart(train):
    text = train("0:2:s0", "1:2:s1", flags=["--max-restarts=1"], code=137)
    assert text.count(REPLACING) == 1
    assert "the job failed after 1 restart" in text


@pytest.mark.slow
@pytest.mark.parametrize(("mode", "interval"), [("async", 0), ("geo", 3600)])
def test_a_lost_trainer_is_replaced_and_no_batch_applies_twice(train, mode, interval):
    flags = [f"--save-interval={interval}"]
    text = train("1:8:1", "2:7:0", flags=flags, mode=mode, loop="epochs")
    assert text.count(REPLACING) == 2
    assert text.count(" starts\n") == 4
    assert "rolled back" not in text
    assert EACH_BATCH_ONCE in text


@pytest.mark.slow
def test_a_replacement_that_would_repeat_a_save_restarts_all(train):
    text = train("1:8:v", mode="async", loop="epochs")
    assert "cannot repeat a save" in text
    assert "rolled back" in text
    assert EACH_BATCH_ONCE in text


def test_a_save_of_the_tables_that_fails_names_its_cause(train):
    text = train("0:1:f", flags=["--max-restarts=0"], code=1)
    assert "saves/tables: it is a file" in text


BOTH_ROLES = """
import os, signal, sys, torch, convoy
job = convoy.init(device="cpu")
if job.is_server:
    open("server", "w").write(str(os.getpid()))
    sys.exit(job.run_server())
rows = convoy.ps.Embedding("rows", 1, lr=1, init_range=0)
for epoch in job.epochs(4):
    rows(torch.tensor([0])).backward()
    if epoch == 1:
        os.kill(int(open("server").read()), signal.SIGKILL)
print("row", convoy.ps.client().pull("rows", [0]).item())
"""


@pytest.mark.slow
def test_a_server_in_python_is_replaced_warm(run, tmp_path):
    (tmp_path / "train.py").write_text(BOTH_ROLES)
    job = run("--server_num=1", "--checkpoint-dir=saves", "--log-level=debug", "train.py")
    assert "row -4.0" in job.out
    assert job.err.count(REPLACING) == 1
    assert "the fork server has imported" in job.err
    assert "starts cold" not in job.err
