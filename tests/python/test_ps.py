"""Modules on parameter servers, against torch's own in one process."""

import os
import signal
import subprocess
import threading

import pytest
import torch
from launching import CONVOY, ROOT
from ps_servers import join_servers, listed, serving
from ranks import error_of, join, on_ranks
from storage_places import on
from torch import nn

import convoy

ROWS, DIM, BATCH, STEPS, LR = 40, 11, 16, 12, 0.05
SPARSE = {"sgd": torch.optim.SGD, "adagrad": torch.optim.Adagrad, "adam": torch.optim.SparseAdam}
DENSE = {**SPARSE, "adam": torch.optim.Adam}
KEYS = torch.arange(ROWS) * 0x3E3779B97F4A7C15  # All over the 64 bits.


def batch_of(step):
    random = torch.Generator().manual_seed(step)
    rows = torch.randint(ROWS, (BATCH, 5), generator=random)
    return rows, torch.randn(BATCH, 1, generator=random)


def loss_of(embed, bag, head, keys, targets):
    features = embed(keys[:, 0]) * embed(keys[:, 1]).add_(1) + bag(keys[:, 2:])
    return (head(features) - targets).square().mean()


def train_beside_torch(job, name, data_parallel):
    """Returns the largest difference from one process on whole batches, and the largest move."""
    embed = convoy.ps.Embedding(f"embed.{name}", DIM, name, LR, init_range=1)
    bag = convoy.ps.EmbeddingBag(f"bag.{name}", DIM, name, LR, init_range=1)
    torch.manual_seed(job.rank)
    layer = nn.Linear(DIM, 1)
    if data_parallel:
        head = convoy.DataParallel(layer)
        optimizers = [DENSE[name](layer.parameters(), LR)]
    else:
        head, optimizers = convoy.ps.Dense(f"head.{name}", layer, name, LR), []

    client = convoy.ps.client()
    first = client.pull(embed.name, KEYS, create=False)
    own = [
        nn.Embedding.from_pretrained(first.clone(), freeze=False, sparse=True),
        nn.EmbeddingBag.from_pretrained(client.pull(bag.name, KEYS), freeze=False, sparse=True),
        nn.Linear(DIM, 1),
    ]
    own[2].load_state_dict(layer.state_dict())
    optimizers.append(SPARSE[name]([own[0].weight, own[1].weight], LR))
    optimizers.append(DENSE[name](own[2].parameters(), LR))
    share = slice(job.rank, None, job.world_size)
    for step in range(STEPS):
        rows, targets = batch_of(step)
        loss = loss_of(embed, bag, head, KEYS[rows[share]], targets[share])
        embed.prefetch(KEYS[batch_of(step + 1)[0][share, 0]])
        bag.prefetch(KEYS[batch_of(step + 1)[0][share, 2:]])
        loss.backward()
        loss_of(*own, rows, targets).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()

    with torch.no_grad():
        pairs = [(embed(KEYS), own[0].weight), (bag(KEYS[:, None]), own[1].weight)]
        pairs.append((head(first), own[2](first)))
        return max((a - b).abs().max().item() for a, b in pairs), (pairs[0][0] - first).abs().max()


def each_optimizer(addresses, data_parallel):
    job = join_servers(addresses)
    results = {name: train_beside_torch(job, name, data_parallel) for name in SPARSE}
    convoy.ps.client().close()
    return {name: (gap, move.item()) for name, (gap, move) in results.items()}


@pytest.mark.parametrize("data_parallel", [False, True], ids=["dense_table", "data_parallel"])
def test_two_servers_and_two_trainers_match_one_process(tmp_path, data_parallel):
    with serving(tmp_path, 2) as servers:
        results = on_ranks(2, each_optimizer, listed(servers), data_parallel)
        print(results)
        for gap, move in [*results[0].values(), *results[1].values()]:
            assert gap < 1e-5
            assert move > 0.005
        for server in servers:
            server.finish(0)


def use_modules_alone():
    join()
    client = convoy.ps.client()
    keys, offsets, weights = torch.tensor([3, 1, 3, 7]), torch.tensor([0, 1, 1]), torch.rand(4)
    for mode in ("sum", "mean", "max"):
        bag = convoy.ps.EmbeddingBag(mode, 3, lr=1, mode=mode, init_range=1)
        own = nn.EmbeddingBag.from_pretrained(client.pull(mode, range(8)), freeze=False, mode=mode)
        for module in (bag, own):
            module(keys.int(), offsets.int(), weights if mode == "sum" else None).sum().backward()
        torch.testing.assert_close(client.pull(mode, range(8)), own.weight - own.weight.grad)

    embed = convoy.ps.Embedding("rows", 3)
    with torch.no_grad():
        unseen = embed(keys)
    assert not embed.eval()(keys).requires_grad
    assert client.info("rows").rows == 0
    assert torch.equal(embed.train()(keys), unseen)
    assert client.info("rows").rows == 3

    with pytest.raises(RuntimeError, match="table 'rows' is not finite"):
        (embed(keys) / 0).sum().backward()
    with pytest.raises(ValueError, match="keys must be integers"):
        embed(weights)
    with pytest.raises(ValueError, match="has 3 floats in a row"):
        client.push("rows", keys, torch.ones(3, 4))
    assert torch.equal(embed(keys), unseen)

    embed(keys[:0]).sum().backward()
    torch.utils.checkpoint.checkpoint(
        lambda x: x * embed(keys), embed(keys) * 0 + 1, use_reentrant=True
    ).sum().backward()
    assert client.info("rows").steps == 2
    client.assign("rows", [2**64 - 1], [[1, 2, 3]])
    return client.pull("rows", torch.tensor([-1]).numpy()).tolist()


def test_a_process_alone_has_a_server_of_its_own():
    assert on_ranks(1, use_modules_alone) == [[[1, 2, 3]]]


def without_servers():
    join()
    return error_of(lambda: convoy.ps.Embedding("rows", 3))


def test_several_workers_without_servers_are_told_how_to_get_them():
    assert "--server_num" in str(on_ranks(2, without_servers)[0])


def count_in_batches(addresses, directory, mode, stop_at):
    """Each batch takes 1 from its own key, so a row shows how often its batch has applied."""
    job = join_servers(addresses, checkpoint_dir=directory, keep=2)
    client = convoy.ps.client()
    client.set_mode(mode, geo_steps=4)
    embed = convoy.ps.Embedding("rows", 1, lr=1 if mode == "async" else 2, init_range=0)
    ran = []
    for epoch in job.epochs(3):
        for batch in job.batches(range(5), save_every=3):
            if (epoch, batch) == stop_at:
                return ran
            embed(torch.tensor([2 * (5 * epoch + batch) + job.rank])).sum().backward()
            ran.append((epoch, batch))
    return ran, client.pull("rows", range(30)).flatten().tolist()


@pytest.mark.parametrize(("mode", "count"), [("sync", 3), ("geo", 1), ("async", None)])
def test_the_tables_resume_where_the_trainers_do(tmp_path, mode, count):
    """On other servers, or with a count of None on the same ones, which are a batch ahead."""
    directory = tmp_path / "saves"
    with serving(tmp_path, 2) as servers:
        # A connected trainer keeps the servers from ending.
        keeper = None if count else convoy.ps.Client(listed(servers), trainers=2, rank=0)
        on_ranks(2, count_in_batches, listed(servers), directory, mode, (1, 4))
        with serving(tmp_path, count or 0) as others:
            addresses = listed(others or servers)
            for ran, rows in on_ranks(2, count_in_batches, addresses, directory, mode, None):
                assert ran[0] == (1, 3)
                assert rows == [-1] * 30
        del keeper
    subprocess.run([CONVOY, "checkpoint", "verify", directory / "tables"], check=True)
    pruned = subprocess.run([CONVOY, "checkpoint", "prune", "--keep=1", directory / "tables"])
    assert pruned.returncode == 2


def unequal_epochs(addresses, directory):
    job = join_servers(addresses, checkpoint_dir=directory)
    embed = convoy.ps.Embedding("rows", 1, lr=1, init_range=0)
    for _ in job.epochs(2):
        for _ in range(1 + 2 * job.rank):
            embed(torch.tensor([0])).sum().backward()
        job.all_reduce(torch.ones(1))
        for _ in range(job.rank):
            embed(torch.tensor([0])).sum().backward()
    return embed(torch.tensor([0])).item()


def test_trainers_may_have_unequal_numbers_of_batches(tmp_path):
    with serving(tmp_path, 2) as servers:
        assert on_ranks(2, unequal_epochs, listed(servers), tmp_path / "saves") == [-8, -8]


def interrupt_a_wait(addresses):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    client = convoy.ps.Client(addresses, trainers=2)
    with pytest.raises(KeyboardInterrupt):  # noqa: PT012
        threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
        client.barrier()
    client.close()


def test_ctrl_c_ends_a_wait_for_another_trainer(tmp_path):
    with serving(tmp_path, 1) as servers:
        on_ranks(1, interrupt_a_wait, listed(servers))
        convoy.ps.Client(listed(servers), trainers=2, rank=1).close()
        servers[0].finish(0)


def test_a_program_without_torch_uses_a_server_without_it(tmp_path):
    program = ROOT / "build" / "dev" / "bin" / "plain_client"
    assert "torch" not in subprocess.check_output(["ldd", program, CONVOY], text=True)
    (tmp_path / "token").write_text("secret\n")
    with serving(tmp_path, 2, "--token-file=token", "--memory-limit=1M") as servers:
        addresses = [server.address for server in servers]
        printed = subprocess.check_output([program, *addresses], env={"CONVOY_TOKEN": "secret"})
        assert printed == b"-1 2\n"
        with convoy.ps.Client(addresses, token="secret") as client:
            with pytest.raises(OSError, match=r"the memory limit is 1\.0 MiB"):
                client.pull("plain", torch.arange(200_000))
            servers[1].signal(signal.SIGTERM).finish(0)
            with pytest.raises(ConnectionError, match="lost a peer: server 1"):
                client.info("plain")


@on("s3", "webhdfs")
def test_tables_move_to_more_servers_through_remote_storage(place, tmp_path, monkeypatch):
    for name, value in place.env.items():
        monkeypatch.setenv(name, value)
    with serving(tmp_path, 2) as two, serving(tmp_path, 3) as three:
        before, after = convoy.ps.Client(listed(two)), convoy.ps.Client(listed(three))
        before.create_table("rows", DIM, "adam")
        for step, keys in enumerate([KEYS, KEYS[:5]]):
            before.push("rows", keys, torch.randn(len(keys), DIM))
            assert before.save(place.url, step) == len(keys)
        assert after.load(place.url) == 1
        assert torch.equal(after.pull("rows", KEYS), before.pull("rows", KEYS))
        assert torch.equal(after.pull_state("rows", KEYS), before.pull_state("rows", KEYS))
