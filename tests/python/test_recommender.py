"""examples/recommender on MovieLens 100K, and jobs that lose servers and trainers."""

import re
import signal
import sys

import pytest
import torch
from launching import CONVOY, ROOT, SCRIPTS
from ps_servers import join_servers, listed, movielens, serving
from ranks import on_ranks
from torch import nn

import convoy

# isort: split
import recommender
from ratings import RatingsError, read_ratings

FOLDER = ROOT / "examples" / "recommender"
TWO_AND_TWO = ["--server_num=2", "--trainer_num=2"]
EPOCHS, BATCH = 15, 1024
# `convoy serve` for the servers, which saves each of them the import of torch.
BY_ROLE = [
    "/bin/sh",
    "-c",
    f"""[ $TRAINING_ROLE = TRAINER ] && exec {sys.executable} -u "$@"
    echo $$ >server.$PADDLE_PORT; exec {CONVOY} serve""",
    "sh",
]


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
    flags = [*TWO_AND_TWO, "--token-file=token"]
    launcher = run(*flags, FOLDER / "recommender.py", movielens(), "--epochs=4")
    ours, by_movie, overall = figures_in(launcher.out)
    assert ours == pytest.approx(reference[3], abs=1e-5)
    assert ours < by_movie - 0.05 < overall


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
    assert re.search("server 1 on .* was killed by SIGKILL", text)
    assert re.search("rank 1 on .* was killed by SIGKILL", text)
    assert re.search(r"rolls back the \d+ steps since this server's last save", text)
    assert re.findall(r"tables are rolled back to step (\d+)", text) == ["1", "2"]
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


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("u.data", "1\t20\t3.5\t881250949\n2\t10\t5\t891717742\n"),
        ("ratings.dat", "1::20::3.5::978300760\n2::10::5::978302109"),
        ("ratings.csv", "userId,movieId,rating,timestamp\r\n1,20,3.5,9\r\n\r\n2,10,5.0,9\r\n"),
        ("ratings.csv", '\ufeff"movieId";"title";"userId";"rating"\n20;"A; B";1;3,5\n10;C;2;5\n'),
    ],
)
def test_each_layout_gives_the_same_ratings(tmp_path, name, text):
    (tmp_path / name).write_bytes(text.encode())
    for path in (tmp_path, tmp_path / name):
        assert [list(column) for column in read_ratings(path)] == [[1, 2], [20, 10], [3.5, 5]]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("movieId,title,genres\n1,Toy Story,Comedy\n", "line 1 is neither"),
        ("1\t2\t3\n1\t2\n", "line 2 is neither"),
        ("1,2,881250949\n", "line 1: the rating 881250949 is not"),
        ("1,2,nan\n", "the rating nan"),
        ("", "no ratings"),
    ],
)
def test_other_files_are_refused_with_their_line(tmp_path, text, cause):
    (tmp_path / "file").write_text(text)
    with pytest.raises(RatingsError, match=cause):
        read_ratings(tmp_path / "file")
