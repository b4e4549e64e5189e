"""Checks of every collective, for ranks on one machine or on several."""

import torch
import torch.distributed as dist

FLOATS = [torch.float32, torch.float64, torch.float16, torch.bfloat16]
INTEGERS = [torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64]
Op = dist.ReduceOp
REDUCTIONS = [
    (Op.SUM, lambda all: all.sum(0)),
    (Op.MIN, lambda all: all.amin(0)),
    (Op.MAX, lambda all: all.amax(0)),
    (Op.PRODUCT, lambda all: all.prod(0)),
    (Op.AVG, lambda all: all.mean(0)),
]


def values(rank, count, dtype):
    """Small numbers, whose sums and products every type holds."""
    return ((torch.arange(count) * (rank + 1) + rank) % 4).to(dtype)


def check_reductions(rank, size):
    for dtype in FLOATS + INTEGERS:
        for count in (0, 5, 70001):
            everyone = torch.stack([values(r, count, torch.float64) for r in range(size)])
            for op, expected in REDUCTIONS[: 5 if dtype in FLOATS else 4]:
                tensor = values(rank, count + 1, dtype)[1:].copy_(everyone[rank])
                dist.all_reduce(tensor, op)
                exact = size in (1, 2, 4) or op != Op.AVG or dtype != torch.float64
                tolerance = 0 if exact else 1e-15
                torch.testing.assert_close(
                    tensor, expected(everyone).to(dtype), rtol=tolerance, atol=0
                )

    halves = torch.tensor([2048.0 if rank == 0 else 1.0], dtype=torch.float16)
    dist.all_reduce(halves)
    assert halves == torch.tensor(2047.0 + size).half()
    flags = torch.tensor([True, rank == 1, False])
    dist.all_reduce(flags)
    assert flags.view(torch.uint8).tolist() == [1, 1, 0]
    number = torch.tensor([1 + 1j * rank])
    dist.all_reduce(number)
    assert number.item() == size + 1j * sum(range(size))
    for dtype in (torch.uint16, torch.uint32, torch.uint64):
        largest = torch.tensor([torch.iinfo(dtype).max if rank == 1 else 7], dtype=dtype)
        dist.all_reduce(largest, Op.MAX)
        assert largest.item() == torch.iinfo(dtype).max
    grid = torch.ones(3, 4)
    dist.all_reduce(grid.t()[::2])
    assert grid[0].tolist() == [size, 1, size, 1]


def check_movements(rank, size):
    for dtype in (torch.float32, torch.int16, torch.float8_e4m3fn):
        parts = [values(r, 40000, dtype) for r in range(size)]
        tensor = parts[rank].clone()
        dist.broadcast(tensor, size - 1)
        assert tensor.float().equal(parts[-1].float())
        whole = torch.empty(size, 40000, dtype=dtype)
        dist.all_gather_into_tensor(whole, parts[rank][None])
        assert whole.float().equal(torch.stack([part.float() for part in parts]))

    listed = [torch.empty(2) for _ in range(size)]
    dist.all_gather(listed, torch.full((2,), float(rank)))
    assert [part.tolist() for part in listed] == [[r, r] for r in range(size)]
    part = torch.empty(3)
    dist.reduce_scatter_tensor(part, torch.arange(3.0 * size) + rank, Op.AVG)
    assert part.tolist() == [3 * rank + i + (size - 1) / 2 for i in range(3)]
    dist.reduce_scatter(part, [torch.full((3,), float(r)) for r in range(size)])
    assert part.tolist() == [rank * size] * 3
    objects = [None] * size
    dist.all_gather_object(objects, {"rank": rank})
    assert objects == [{"rank": r} for r in range(size)]


def check_the_rest(rank, size):
    """These go to Gloo."""
    mask = torch.tensor([1 << rank])
    dist.all_reduce(mask, Op.BOR)
    assert mask.item() == 2**size - 1
    total = torch.ones(1)
    dist.reduce(total, 0)
    assert rank != 0 or total.item() == size
    gathered = [torch.zeros(1) for _ in range(size)] if rank == 0 else None
    dist.gather(torch.tensor([float(rank)]), gathered, 0)
    dist.scatter(total, gathered, 0)
    assert total.item() == rank
    exchanged = torch.empty(size)
    dist.all_to_all_single(exchanged, torch.full((size,), float(rank)))
    assert exchanged.tolist() == list(range(size))
    sent = dist.isend(torch.tensor([rank]), (rank + 1) % size)
    dist.recv(mask, (rank - 1) % size)
    sent.wait()
    assert mask.item() == (rank - 1) % size
    dist.barrier()


def check_order_and_subgroups(rank, size):
    tensor = torch.ones(100000)
    works = [dist.all_reduce(tensor, async_op=True) for _ in range(3)]
    dist.all_reduce(tensor)
    assert works[0].get_future().wait()[0].equal(torch.full((100000,), float(size**4)))
    members = [0, size - 1]
    group = dist.new_group(members)
    if rank in members:
        tensor = torch.tensor([rank + 1])
        dist.all_reduce(tensor, group=group)
        assert tensor.item() == size + 1


def check_all():
    for check in (check_reductions, check_movements, check_the_rest, check_order_and_subgroups):
        check(dist.get_rank(), dist.get_world_size())
    noise = torch.randn(50000, generator=torch.Generator().manual_seed(dist.get_rank()))
    dist.all_reduce(noise)
    first = noise.clone()
    dist.broadcast(first, 0)
    assert noise.equal(first)
