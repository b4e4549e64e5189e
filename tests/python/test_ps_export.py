"""Tables that leave the servers: as safetensors, and into the next day's run."""

import subprocess

import pytest
import torch
from launching import CONVOY, ROOT
from ps_servers import listed, serving
from safetensors.torch import load_file

import convoy


@pytest.fixture
def export(tmp_path):
    def run(directory, *flags, error=None):
        command = [CONVOY, "checkpoint", "export", directory, "out.safetensors", *flags]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert (done.returncode == 0) == (error is None), done.stderr
        assert (error or "") in done.stderr
        return None if error else load_file(tmp_path / "out.safetensors")

    return run


def test_a_table_is_exported_whole_or_as_its_changes(tmp_path, export):
    keys = torch.arange(1000) * 0x3E3779B97F4A7C15
    rising = keys.sort().values
    with serving(tmp_path, 2) as servers, convoy.ps.Client(listed(servers)) as client:
        client.create_table("rows", 3, "adam")
        client.create_table("empty", 2)
        client.create_dense("dense", torch.arange(700.0))
        weights = {}
        for step, pushed in {1: keys[:900], 2: keys[:40], 3: keys[20:60], 4: keys[890:]}.items():
            client.push("rows", pushed, torch.randn(len(pushed), 3))
            if step == 4:
                assert client.shrink("rows", min_count=2) == 930
            client.save(tmp_path / "saves", step, keep=9)
            weights[step] = client.pull("rows", rising, create=False)

    def check(exported, step, expected_keys):
        assert exported["keys"].tolist() == sorted(expected_keys.tolist())
        assert torch.equal(exported["weights"], weights[step][torch.isin(rising, expected_keys)])

    check(export("saves", "--table=rows", "--step=3"), 3, keys[:900])
    check(export("saves", "--table=rows"), 4, torch.cat([keys[:60], keys[890:900]]))
    check(changes := export("saves", "--table=rows", "--step=3", "--since=1"), 3, keys[:60])
    assert changes["removed"].tolist() == []
    check(changes := export("saves", "--table=rows", "--since=3"), 4, keys[890:900])
    assert changes["removed"].tolist() == sorted(keys[60:890].tolist())
    assert export("saves", "--table=dense")["weights"].tolist() == list(range(700))
    assert export("saves", "--table=empty")["weights"].shape == (0, 2)

    export("saves", "--table=row", error="no table 'row', only: dense, empty, rows")
    export("saves", "--table=rows", "--since=0", error="only of the steps 1, 2, 3, 4")
    export("saves", "--table=rows", "--step=1", "--since=2", error="is after the exported step")
    export("saves", "--since=1", error="--table NAME")
    with next((tmp_path / "saves").glob("step-00000001*/part-00000*")).open("r+b") as part:
        part.truncate(100)
    export("saves", "--table=rows", "--step=3", error="part-00000")


def test_a_table_of_format_1_is_exported(export):
    exported = export(ROOT / "tests/fixtures/tables-format-1", "--table=t")
    rows = dict(zip(exported["keys"].tolist(), exported["weights"].tolist(), strict=True))
    assert (len(rows), rows[-1], rows[3]) == (8, [-1, 1], [5, 6])


DAILY = """
import sys, torch, convoy
job, day = convoy.init(device="cpu"), int(sys.argv[1])
tables = [convoy.ps.Embedding(name, 1, lr=1, init_range=0) for name in sys.argv[2:]]
for epoch in job.epochs(2):
    sum(table(torch.tensor([0, day])).sum() for table in tables).backward()
    convoy.ps.client().set_lr("old", 0.25)
convoy.ps.client().shrink("old", max_idle=1)
"""


@pytest.mark.slow
def test_each_day_begins_from_the_day_before_with_new_tables_and_its_own_rates(
    run, tmp_path, export
):
    (tmp_path / "train.py").write_text(DAILY)
    run("--checkpoint-dir=day1", "train.py", 1, "old")
    for _ in "trains", "is done":
        job = run("--checkpoint-dir=day2", "--resume-from=day1", "train.py", 2, "old", "new")
        assert "warning" not in job.err
    assert export("day2", "--table=old")["weights"].flatten().tolist() == [-2.5, -1.25, -1.25]
    assert export("day2", "--table=new")["weights"].flatten().tolist() == [-2, -2]
    run("--checkpoint-dir=day3", "--resume-from=day2", "train.py", 3, "old", "new")
    changes = export("day3", "--table=old", "--since=day2")
    assert (changes["keys"].tolist(), changes["removed"].tolist()) == ([0, 3], [1])
