"""convoy.spawn and convoy.init."""

import os
import signal
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from launching import clean_environment, is_alive, wait_until
from ranks import join, on_ranks

import convoy


def place(factor):
    job = join()
    total = job.all_reduce(torch.full((500000,), float(job.rank * factor)))
    return job.rank, job.local_rank, job.world_size, os.environ["PADDLE_TRAINER_ID"], total


def test_results_come_back_by_rank():
    results = convoy.spawn(place, (10,), 2)
    assert [result[:4] for result in results] == [(0, 0, 2, "0"), (1, 1, 2, "1")]
    assert all((result[4] == 10).all() for result in results)


def fail(how):
    job = join()
    if job.rank == 2 and how == "raise":
        try:
            raise KeyError("bad batch")
        finally:
            dist.destroy_process_group()  # The peers fail on this, before the error is reported.
    if job.rank == 2:
        os.kill(os.getpid(), signal.SIGKILL) if how == "kill" else sys.exit(7)
    signal.pause() if job.rank == 0 else job.barrier()


@pytest.mark.parametrize(
    ("how", "text", "code"),
    [
        ("raise", "KeyError: 'bad batch'", None),
        ("kill", "killed by SIGKILL", -9),
        ("exit", "code 7", 7),
    ],
)
def test_the_first_failure_is_raised_and_the_others_are_ended(how, text, code):
    context = convoy.spawn(fail, (how,), 3, join=False, start_method="forkserver")
    with pytest.raises(convoy.WorkerError, match=text) as caught:
        context.join()
    assert (caught.value.rank, caught.value.exit_code) == (2, code)
    assert ("in fail" in caught.value.traceback) == (how == "raise")
    assert not any(map(is_alive, context.pids))


def test_a_result_that_cannot_travel_is_that_ranks_failure():
    with pytest.raises(convoy.WorkerError, match="pickle"):
        on_ranks(1, open, os.devnull)


def test_bad_options_are_refused():
    with pytest.raises(ValueError, match="no option 'gpu'"):
        convoy.spawn(print, gpu="0")
    with pytest.raises(ValueError, match="at least 1"):
        convoy.spawn(print, nprocs=0)


def python(code, **variables):
    command = [sys.executable, "-c", "import convoy\n" + code]
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.Popen(command, env=clean_environment(variables), **options)


def test_workers_end_when_their_parent_is_killed():
    code = "import signal; c = convoy.spawn(signal.pause, (), 2, False, start_method='fork')\n"
    with python(code + "print(*c.pids, flush=True); c.join()") as parent:
        pids = parent.stdout.readline().split()
        assert len(pids) == 2
        parent.kill()
    wait_until(lambda: not any(map(is_alive, pids)))


def test_without_a_launcher_a_process_is_rank_0_of_1():
    output = python("print(convoy.init(), convoy.init() is convoy.init())").communicate()[0]
    assert output.endswith("Job(rank=0, world_size=1, device='cpu') True\n")


def test_half_a_launchers_variables_are_an_error_and_no_reason_to_run_alone():
    output = python("convoy.init()", RANK="1", WORLD_SIZE="2").communicate()[0]
    assert "ValueError: WORLD_SIZE is 2, but MASTER_ADDR or MASTER_PORT is not set" in output


def test_spawning_after_init_is_refused_and_trains_nobody_alone():
    output = python("convoy.init(); convoy.spawn(print, (), 2, start_method='fork')").communicate()[
        0
    ]
    assert "would train alone" in output
