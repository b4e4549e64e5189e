"""Modules and tables where a job saves, fails and goes on."""

import os
import shutil
import signal
import subprocess

import pytest
import torch
from launching import CONVOY, wait_until
from ps_servers import join_servers, listed, serving
from ranks import error_of, join, on_ranks
from torch import nn

import convoy

KEY, ONE = torch.tensor([0]), torch.ones(1)


def zero_layer():
    layer = nn.Linear(1, 1, bias=False)
    nn.init.zeros_(layer.weight)
    return layer


def train_dense(directory):
    job = join(checkpoint_dir=directory)
    dense = convoy.ps.Dense("head", zero_layer(), lr=1)
    for _ in job.epochs(3):
        dense(ONE).backward()
    return dense, dense.state_dict()["module.weight"].item()


def export_and_load_dense(directory):
    dense, exported = train_dense(directory)
    dense.load_state_dict({"module.weight": torch.tensor([[50.0]])})
    dense(ONE).backward()
    dense.eval()(ONE).backward()
    dense.train()(ONE).backward()
    return exported, convoy.ps.client().pull_dense("head").item()


def test_a_dense_modules_state_is_the_servers_and_evaluation_trains_nothing(tmp_path):
    for _ in ("trains", "finds all epochs done"):
        assert on_ranks(1, export_and_load_dense, tmp_path) == [(-3, 48)]


def share_freeze_and_assign():
    join()
    embed = convoy.ps.Embedding("rows", 1, lr=1, init_range=0)
    convoy.ps.Embedding("rows", 1, lr=1, init_range=0)
    assert not embed.requires_grad_(False)(KEY).requires_grad
    embed.requires_grad_().prefetch(KEY)
    convoy.ps.client().assign("rows", KEY, [[7]])
    assert embed(KEY).item() == 7
    mistakes = {"name": "rows"}, {"max_norm": 1}, {"optimizer": torch.optim.Adam}
    return [
        str(error_of(lambda more=more: convoy.ps.Embedding(**{"name": "new", "dim": 1, **more})))
        for more in mistakes
    ]


def test_modules_that_share_a_table_freeze_or_are_assigned_to():
    shared, unknown, kind = on_ranks(1, share_freeze_and_assign)[0]
    assert "so they need the same options" in shared
    assert "no option 'max_norm', only betas" in unknown
    assert "optimizer must be 'sgd'" in kind


def slow_down(directory, epochs, lr, name="rows"):
    job = join(checkpoint_dir=directory)
    embed = convoy.ps.Embedding(name, 1, lr=lr, init_range=0)
    for epoch in job.epochs(epochs):
        if epoch == 1:
            convoy.ps.client().set_lr(name, 0.25)
        embed(KEY).backward()
    return embed(KEY).item()


def test_a_resume_has_the_rate_that_was_set_unless_the_script_has_a_new_one(tmp_path):
    for epochs, lr, expected in (2, 1, -1.25), (3, 1, -1.5), (4, 2, -3.5):
        assert on_ranks(1, slow_down, tmp_path, epochs, lr) == [expected]


RENAMED = """
import sys, torch, convoy
job = convoy.init(device="cpu", checkpoint_dir="saved")
embed = convoy.ps.Embedding(sys.argv[1], 1)
for epoch in job.epochs(1):
    embed(torch.tensor([0])).backward()
"""


def test_a_resume_names_the_tables_that_differ(run, tmp_path):
    (tmp_path / "train.py").write_text(RENAMED)
    run("train.py", "old")
    job = run("train.py", "new")
    assert "so they are as new: new" in job.err
    assert "that the script has not made: old" in job.err


def shrink_each_epoch(addresses, directory, stop_at):
    job = join_servers(addresses, checkpoint_dir=directory)
    embed = convoy.ps.Embedding("rows", 64, lr=1, init_range=0)
    for _ in job.epochs(1):
        convoy.ps.client().shrink("rows")
        for batch in job.batches(range(3), save_every=1):
            if batch == stop_at:
                return None
            embed(torch.arange(20_000)).sum().backward()
    return embed(KEY)[0, 0].item()


def test_a_resume_in_mid_epoch_needs_room_for_the_rows_once(tmp_path):
    for stop_at, expected in (2, None), (None, -3):
        with serving(tmp_path, 1, "--memory-limit=8M") as servers:
            arguments = listed(servers), tmp_path / "saves", stop_at
            assert on_ranks(1, shrink_each_epoch, *arguments) == [expected]


def die_once(addresses, directory, save_interval, fatal_epoch):
    job = join_servers(addresses, checkpoint_dir=directory, save_interval=save_interval)
    embed = convoy.ps.Embedding("rows", 1, lr=1, init_range=0)
    for epoch in job.epochs(3):
        embed(KEY).backward()
        if epoch == fatal_epoch:
            raise KeyError(epoch)
    return embed(KEY).item()


def test_servers_that_stay_are_rolled_back_or_refused_but_never_trained_twice(tmp_path):
    with serving(tmp_path, 1, "--stay") as servers:
        for name, interval in ("saved", 0), ("unsaved", 3600):
            arguments = listed(servers), tmp_path / name, interval
            with pytest.raises(convoy.WorkerError, match="KeyError"):
                on_ranks(2, die_once, *arguments, 1)
            if interval == 0:
                assert on_ranks(2, die_once, *arguments, None) == [-3, -3]
        with pytest.raises(convoy.WorkerError, match="no checkpoint to go back to"):
            on_ranks(2, die_once, *arguments, None)
        servers[0].signal(signal.SIGTERM).finish(0)


def test_a_save_that_replaces_one_of_the_same_name_is_loaded(tmp_path):
    with serving(tmp_path, 2) as servers:
        writer, reader = (convoy.ps.Client([server.address]) for server in servers)
        writer.create_table("rows", 1)
        for value in (1, 2):
            shutil.rmtree(tmp_path / "saves", ignore_errors=True)
            writer.assign("rows", KEY, [[value]])
            writer.save(tmp_path / "saves", 0)
            reader.load(tmp_path / "saves")
            assert reader.pull("rows", KEY).item() == value


def touch_one_row_an_epoch(directory):
    job = join(checkpoint_dir=directory, save_interval=0)
    embed = convoy.ps.Embedding("rows", 1)
    embed(torch.arange(10))
    for _ in job.epochs(3):
        embed(KEY).backward()


def test_verify_follows_a_checkpoint_to_the_saves_that_it_needs(tmp_path):
    on_ranks(1, touch_one_row_an_epoch, tmp_path)
    verify = [CONVOY, "checkpoint", "verify", "--step=3"]
    subprocess.run([*verify, tmp_path], check=True)
    os.truncate(next(tmp_path.glob("tables/step-00000001.*/part-*")), 100)
    for directory in tmp_path, tmp_path / "tables":
        done = subprocess.run([*verify, directory], capture_output=True, text=True)
        assert done.returncode == 1
        assert "it needs the tables of step-00000001" in done.stdout


def train_a_table_and_a_layer(directory):
    job, embed = join(checkpoint_dir=directory), convoy.ps.Embedding("rows", 1)
    job.track(model=(layer := zero_layer()))
    for _ in job.epochs(1):
        layer(embed(KEY)).backward()


def test_export_says_that_it_leaves_the_tables_out(tmp_path):
    on_ranks(1, train_a_table_and_a_layer, tmp_path)
    export = [CONVOY, "checkpoint", "export", tmp_path, tmp_path / "exported"]
    done = subprocess.run(export, capture_output=True, text=True, check=True)
    assert "the file lacks the parameter servers' tables" in done.stderr


def turn_bad_after_one_epoch(directory):
    job = join(checkpoint_dir=directory, save_interval=0, keep=1)
    embed, weight = convoy.ps.Embedding("rows", 1), torch.zeros(2)
    job.track(weight=weight)
    for epoch in job.epochs(12):
        embed(KEY).backward()
        weight.fill_(torch.nan if epoch else 1)
        if epoch:  # A save that storage has not begun is passed over for a newer one.
            wait_until(lambda step=epoch: any(directory.glob(f"step-{step:08}.*/manifest.json")))


def test_an_old_checkpoint_that_stays_keeps_its_own_tables_and_no_others(tmp_path):
    on_ranks(1, turn_bad_after_one_epoch, tmp_path)
    assert sorted(int(path.name[5:13]) for path in tmp_path.glob("tables/step-*")) == [1, 11, 12]
    subprocess.run([CONVOY, "checkpoint", "verify", tmp_path, "--step=1"], check=True)


def test_a_geo_exchange_may_be_larger_than_a_frame(tmp_path):
    with serving(tmp_path, 1) as servers, convoy.ps.Client(listed(servers), trainers=1) as client:
        client.set_mode("geo", geo_steps=9)
        client.create_table("rows", 2**16, lr=1, init_range=0)
        for keys in torch.arange(9 * 120).split(120):
            client.push("rows", keys, torch.ones(120, 2**16))
        assert client.pull("rows", [0, 9 * 120 - 1], create=False).unique().tolist() == [-1]
