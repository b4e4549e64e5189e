"""examples/recommender on MovieLens 100K, and jobs that lose servers and trainers."""

import re
import signal
import subprocess
import sys

import pytest
import torch
from launching import CONVOY, ROOT, SCRIPTS
from ps_servers import BY_ROLE, join_servers, listed, movielens, serving
from ranks import join, on_ranks
from torch import nn

import convoy

# isort: split
import clicks
import predict
import recommender

FOLDER = ROOT / "examples" / "recommender"
TWO_AND_TWO = ["--server_num=2", "--trainer_num=2"]
EPOCHS, BATCH = 15, 1024


def figures_in(output):
    found = re.findall(r"  (embeddings|each movie's mean|the overall mean) +(\S+)", output)
    return [float(value) for _, value in found]


def train_in_one_process(addresses):
    """Torch's own embeddings and optimizer, from the same first rows. Returns each epoch's RMSE."""
    client = convoy.ps.Client(addresses)

    def own(name):
        client.create_table(name, recommender.DIM + 1, init_range=recommender.INIT_RANGE)
        return nn.Embedding.from_pretrained(client.pull(name, range(2000)), freeze=False)

    train, held_out = recommender.load(movielens())
    model = recommender.Recommender(train.stars.mean().item(), own)
    optimizer = torch.optim.Adagrad(model.parameters(), recommender.LR)
    results = []
    for epoch in range(EPOCHS):
        for batch in recommender.batches(train, epoch, BATCH, 0, 1):
            optimizer.zero_grad()
            model.loss(batch).backward()
            optimizer.step()
        results.append(recommender.evaluate(model, held_out))
    return results


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    with serving(tmp_path_factory.mktemp("reference"), 1) as servers:
        return on_ranks(1, train_in_one_process, listed(servers))[0]


@pytest.mark.slow
def test_one_script_serves_both_roles_and_beats_the_baselines(run, reference, tmp_path):
    (tmp_path / "token").write_text("secret")
    flags = [*TWO_AND_TWO, "--token-file=token", "--checkpoint-dir=saves"]
    launcher = run(*flags, FOLDER / "recommender.py", movielens(), "--epochs=4")
    ours, by_movie, overall = figures_in(launcher.out)
    assert ours == pytest.approx(reference[3], abs=1e-5)
    assert ours < by_movie - 0.05 < overall

    for name in "users", "items", "mean":
        export = ["export", "saves", f"served/{name}.safetensors", f"--table={name}"]
        subprocess.run([CONVOY, "checkpoint", *export], cwd=tmp_path, check=True)
    held_out = recommender.load(movielens())[1]
    served = predict.Predictor(tmp_path / "served")
    stars = served.stars(held_out.users.numpy(), held_out.items.numpy())
    # Movies that training has never seen read as zeros here, and as new rows on the servers.
    assert recommender.rmse(torch.from_numpy(stars) - held_out.stars) == pytest.approx(
        ours, abs=1e-3
    )
    command = [sys.executable, FOLDER / "predict.py", tmp_path / "served", "196", "242"]
    assert 1 < float(subprocess.check_output(command).split()[-2]) < 5


@pytest.mark.slow
def test_the_click_model_has_the_auc_of_all_trainers_samples(run):
    launcher = run(*TWO_AND_TWO, *BY_ROLE, FOLDER / "clicks.py", "--rows=30000", "--epochs=1")
    assert 0.65 < float(re.search(r"held-out AUC (\S+)", launcher.out)[1]) < 1


@pytest.mark.slow
def test_the_click_model_refuses_rows_that_have_no_auc(launch):
    arguments = [FOLDER / "clicks.py", "--rows=10", "--batch=2"]
    launcher = launch("--server_num=1", "--trainer_num=1", "--max-restarts=0", *arguments).finish(1)
    assert "an AUC needs rows with and without a click" in launcher.err


def auc_of_shares(scores, labels):
    job = join()
    return clicks.auc_over_trainers(job, scores[job.rank :: 2], labels[job.rank :: 2])


def test_the_auc_is_the_share_of_pairs_in_the_right_order():
    scores = torch.rand(400, generator=torch.Generator().manual_seed(0))
    labels = (scores + torch.linspace(-0.6, 0.6, 400) > 0.5).float()
    pairs = (scores[labels == 1, None] > scores[labels == 0]).float().mean().item()
    assert on_ranks(2, auc_of_shares, scores, labels) == [pytest.approx(pairs, abs=1e-4)] * 2


def test_criteo_lines_are_read_or_refused(tmp_path):
    line = "\t".join(["1", "", "-1", "3.0", *["3"] * 10, "0a1b2c3d", "", *["12e45678"] * 24])
    (tmp_path / "train.txt").write_text(f"{line}\r\n \n{line}\n\t\t\n")
    read = clicks.read_criteo(tmp_path / "train.txt", 10)
    assert read.labels.tolist() == [1, 1]
    assert read.numbers[0, :3].tolist() == pytest.approx([0, 0, 1.386294])
    assert read.keys[0, :3].tolist() == [0x0A1B2C3D, clicks.MISSING, 0x12E45678]
    for wrong, message in [
        ("1,2,3", "needs 40 fields between tabs, and has 1"),
        (line.replace("3.0", "3.000"), "field 4 is '3.000'"),
        (line.replace("0a1b2c3d", "-1"), "field 15 is '-1'"),
        (line.replace("0a1b2c3d", "f" * 16), "field 15 is 'f"),
    ]:
        (tmp_path / "train.txt").write_text(f"{line}\n{wrong}\n")
        with pytest.raises(ValueError, match=f"line 2: {message}"):
            clicks.read_criteo(tmp_path / "train.txt", 10)


def train_in_mode(addresses, mode):
    job = join_servers(addresses)
    convoy.ps.client().set_mode(mode)
    train, held_out = recommender.load(movielens())
    model = recommender.Recommender(train.stars.mean().item())
    for epoch in range(EPOCHS):
        recommender.train_epoch(model, recommender.batches(train, epoch, BATCH, job.rank, 2))
    job.barrier()
    return recommender.evaluate(model, held_out)


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["async", "geo"])
def test_the_other_modes_end_within_2_percent(tmp_path, reference, mode):
    with serving(tmp_path, 2) as servers:
        results = on_ranks(2, train_in_mode, listed(servers), mode)
    print(mode, results, reference[-1])
    assert results == [pytest.approx(reference[-1], rel=0.02)] * 2


def check_survival(launchers, reference):
    text = "".join(launcher.finish().out + launcher.err for launcher in launchers)
    assert re.search("replacing it, .*server 1 on .* was killed by SIGKILL", text)
    assert re.search("rank 1 on .* was killed by SIGKILL", text)
    assert re.search(r"rolls back the \d+ steps since this server's last save", text)
    assert re.findall(r"tables are rolled back to step (\d+)", text) in (["1"], ["2"])
    assert figures_in(text)[0] == pytest.approx(reference[3], abs=1e-5)


FAULTY = ["--checkpoint-dir=saves", "--save-interval=0", *BY_ROLE]
FAULTY.append(SCRIPTS / "recommender_with_faults.py")


@pytest.mark.slow
def test_the_example_outlives_a_server_and_a_trainer(launch, reference):
    arguments = [*TWO_AND_TWO, *FAULTY, movielens(), "--epochs=4"]
    check_survival([launch(*arguments, env={"PYTHONPATH": str(FOLDER)})], reference)


@pytest.mark.slow
def test_it_does_so_across_hosts(launch, network, reference):
    """The servers have a host to themselves, and each trainer has one."""
    hosts = [network.add_host() for _ in range(3)]
    flags = ["--nnodes=3", f"--master={hosts[0].address}:29400", "--lease-time=120"]
    roles = [["--server_num=0", "--trainer_num=1"]] * 2 + [["--server_num=2", "--trainer_num=0"]]
    launchers = [
        launch(
            *[*flags, *roles[rank], f"--rank={rank}", f"--log-dir=log{rank}", *FAULTY],
            *[movielens(), "--epochs=4"],
            prefix=host.prefix,
            env={"PYTHONPATH": str(FOLDER), "CONVOY_TOKEN": "a token"},
        )
        for rank, host in enumerate(hosts)
    ]
    check_survival(launchers, reference)


ENDLESS = """
import torch, convoy
job = convoy.init(device="cpu")
embed = convoy.ps.Embedding("rows", 1, lr=1, init_range=0)
for epoch in job.epochs(-1):
    embed(torch.tensor([0])).sum().backward()
    if epoch == 3:
        print("under way")
"""


def test_servers_stay_for_the_save_on_sigterm(launch, tmp_path):
    flags = ["--server_num=2", "--checkpoint-dir=saves", "--shutdown-timeout=300"]
    launcher = launch(*flags, *BY_ROLE, "-c", ENDLESS)
    launcher.wait_for("under way").signal(signal.SIGTERM).finish(128 + signal.SIGTERM)
    epochs = int(re.search(r"saved at epoch (\d+) on SIGTERM", launcher.out + launcher.err)[1])
    with serving(tmp_path, 1) as servers, convoy.ps.Client(listed(servers)) as client:
        assert client.load(tmp_path / "saves" / "tables") == epochs
        assert client.pull("rows", [0]).item() == -epochs
