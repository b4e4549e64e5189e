"""torch.distributed on the backend "convoy"."""

import os
import signal
import threading
from datetime import timedelta
from pathlib import Path

import collectives
import pytest
import torch
import torch.distributed as dist
from launching import SCRIPTS, is_alive, wait_until
from ranks import error_of, join, on_ranks


def every_collective():
    join()
    collectives.check_all()
    return dist.get_backend()


@pytest.mark.parametrize("size", [2, 3])
def test_every_collective_gives_the_right_values(size):
    assert on_ranks(size, every_collective) == ["convoy"] * size


def disagree():
    tensor = torch.zeros(4 + join().rank)
    return error_of(lambda: dist.all_reduce(tensor))


def test_ranks_that_disagree_see_both_sides():
    for error in on_ranks(2, disagree):
        assert isinstance(error, ValueError)
        assert "of 4 float32, but rank 1 called all_reduce(sum) of 5 float32" in str(error)


def stall():
    rank = join().rank
    group = dist.new_group()
    group.set_timeout(timedelta(seconds=0.3))
    error = error_of(lambda: dist.barrier(group)) if rank == 0 else None
    dist.barrier()
    return error


def test_a_stalled_rank_is_named_at_the_deadline():
    error = on_ranks(2, stall)[0]
    assert isinstance(error, TimeoutError)
    assert "rank 1 did not reach barrier within 0.3 s" in str(error)


def outlive_a_peer():
    if join().rank == 1:
        return None
    return error_of(lambda: dist.all_reduce(torch.ones(3), async_op=True).wait())


def test_a_rank_that_is_gone_is_named():
    error = on_ranks(2, outlive_a_peer)[0]
    assert isinstance(error, ConnectionError)
    assert "lost a peer: rank 1" in str(error)


def press_control_c(async_op):
    rank = join().rank
    group = dist.new_group()
    interrupted = False
    if rank == 0:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        # The timer's thread runs only if the wait lets go of Python's lock.
        threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
        try:
            dist.all_reduce(torch.ones(1), group=group, async_op=async_op).wait()
        except KeyboardInterrupt:
            interrupted = True
        group.abort()
    dist.barrier()
    return interrupted


@pytest.mark.parametrize("async_op", [False, True])
def test_control_c_ends_a_wait(async_op):
    assert on_ranks(2, press_control_c, async_op)[0]


def misuse():
    join()
    return [
        error_of(lambda: dist.all_reduce(torch.ones(2, dtype=torch.int32), dist.ReduceOp.AVG)),
        error_of(lambda: dist.all_gather_into_tensor(torch.ones(3), torch.ones(2))),
        error_of(lambda: dist.broadcast(torch.ones(3), 5)),
        error_of(dist.barrier),
    ]


def test_bad_arguments_are_named_and_leave_the_group_usable():
    average, gather, broadcast, barrier = on_ranks(2, misuse)[0]
    assert "needs a floating-point tensor" in str(average)
    assert "hold 2 parts of 2 elements" in str(gather)
    assert "5" in str(broadcast)
    assert barrier is None


def holders_of(inodes):
    for maps in Path("/proc").glob("[0-9]*/maps"):
        try:
            lines = maps.read_text().splitlines()
        except OSError:
            continue
        yield from (maps for line in lines if "memfd:convoy" in line and line.split()[4] in inodes)


def test_no_shared_memory_outlives_a_killed_job(launch):
    launcher = launch("--nproc-per-node=2", SCRIPTS / "large_model.py", "stay").wait_for("pid", 2)
    pids = [line.split()[-1] for line in launcher.out.splitlines()]
    lines = Path(f"/proc/{pids[0]}/maps").read_text().splitlines()
    inodes = {line.split()[4] for line in lines if "memfd:convoy " in line}
    assert [line for line in lines if "/dev/shm" in line] == []
    assert len(set(holders_of(inodes))) == 2
    launcher.signal(signal.SIGKILL)
    wait_until(lambda: not any(map(is_alive, pids)))
    wait_until(lambda: not any(holders_of(inodes)))


@pytest.mark.slow
def test_buckets_may_be_larger_than_dev_shm(run):
    mount = 'mount -t tmpfs -o size=64m shm /dev/shm && exec "$@"'
    prefix = ["unshare", "--mount", "sh", "-c", mount, "-"]
    assert (
        run("--nproc-per-node=2", SCRIPTS / "large_model.py", prefix=prefix).out.count("pid") == 2
    )


def wait_inside_a_callback():
    rank = join().rank
    gate = dist.new_group()

    def reduce_again(future):
        return dist.all_reduce(future.value()[0], async_op=True).get_future().wait()[0]

    # Rank 0 attaches its callback before the work can end, so the backend's thread runs it.
    if rank == 1:
        dist.barrier(gate)
    chained = dist.all_reduce(torch.ones(1), async_op=True).get_future().then(reduce_again)
    if rank == 0:
        dist.barrier(gate)
    return chained.wait().item()


def test_a_callback_may_wait_for_a_collective_as_communication_hooks_do():
    assert on_ranks(2, wait_inside_a_callback) == [4, 4]


def has_rank_1_come_again():
    return dist.group.WORLD.get_group_store().add("convoy/visits/1", 0) > 1


def make_the_group_again(by_convoy):
    """Rank 1 is in the next phase before rank 0 has closed the last one's store."""
    rank, sums, kept = int(os.environ["RANK"]), [], []
    for phase in range(4):
        if by_convoy:
            join(timeout=120)
        else:
            dist.init_process_group("convoy", timeout=timedelta(seconds=120))
        for group in dist.group.WORLD, dist.new_group():
            dist.all_reduce(total := torch.tensor(10 * phase + rank), group=group)
            sums.append(total.item())
        del group
        if phase == 2:  # This keeps the store open.
            kept.append(dist.group.WORLD)
        elif phase < 2 and rank == 0:
            wait_until(has_rank_1_come_again)
        dist.destroy_process_group()
    return sums


@pytest.mark.parametrize("by_convoy", [False, True], ids=["init_process_group", "init"])
def test_the_default_group_can_be_destroyed_and_made_again(by_convoy):
    assert on_ranks(2, make_the_group_again, by_convoy) == [[1, 1, 21, 21, 41, 41, 61, 61]] * 2
