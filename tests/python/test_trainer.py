"""Hugging Face's Trainer, of the newest and the oldest transformers, and TRL's SFTTrainer."""

import os
import sys

import frameworks
import pytest
from frameworks import SAVES, assert_same_as_under_torchrun, assert_same_with_stops, run_forked
from launching import ROOT, provided
from observing import figures
from ranks import on_ranks

pytestmark = pytest.mark.slow
SCRIPT = ROOT / "tests/python/with_trainer.py"


def oldest():
    return {"PYTHONPATH": f"{provided('CONVOY_TEST_OLDEST_TRANSFORMERS')}:{SCRIPT.parent}"}


@pytest.mark.parametrize(
    "words",
    [
        "best oldest",
        "fsdp",
        *(pytest.param(words, marks=pytest.mark.soak) for words in ("best", "best sft")),
    ],
)
def test_kills_and_a_stop_leave_the_bits_and_the_best_model_of_torchrun(run, tmp_path, words):
    env = oldest() if "oldest" in words else None
    result, _ = assert_same_as_under_torchrun(
        run, tmp_path, SCRIPT, "long", *words.split(), env=env
    )
    (record,) = (
        path.read_text()
        for path in sorted(tmp_path.glob("log/default.*.log"), key=os.path.getmtime)[:1]
    )
    assert "fork server has imported" in record
    assert "pyarrow" not in record
    if "best" in words:
        assert os.path.basename(result["best"]) in result["kept"]
    assert {"loss", "learning_rate"} <= figures(tmp_path / "log")["values"].keys()


VARIANTS = [
    (1, 50, "best by_epoch decay"),
    (1, 40, "own_loader"),
    (1, 35, "workers persistent best"),
    (2, 90, "stream"),
    (2, 90, "stream undispatched"),
    (1, 90, "datasets"),
    (2, 90, "datasets shuffled undispatched"),
]


def check_variants(folder):
    import with_trainer

    for ranks, ticks, words in VARIANTS:
        calm = assert_same_with_stops(with_trainer.train, words, folder, ranks, ticks)
        if "best" in words:
            assert calm[0]["best"] is not None


@pytest.mark.parametrize("version", ["newest", pytest.param("oldest", marks=pytest.mark.soak)])
def test_loaders_streams_and_callbacks_resume_exactly(run, tmp_path, version):
    call = "import pathlib, test_trainer\ntest_trainer.check_variants(pathlib.Path.cwd())"
    (tmp_path / "check.py").write_text(f"{call}\nprint(__import__('transformers').__version__)")
    env = oldest() if version == "oldest" else None
    output = run("check.py", launcher=[sys.executable], env=env).out
    assert output.splitlines()[-1].startswith("4.") == (version == "oldest")


def count_reads(words):
    import with_trainer

    trainer = with_trainer.make_trainer(words)
    trainer.train_dataset.count, trainer.args.max_steps = 10_000, int(os.environ["STEPS"])
    trainer.train()
    return frameworks.Stream.reads


def from_own_checkpoint(words):
    import with_trainer

    trainer = with_trainer.make_trainer(words)
    trainer.args.load_best_model_at_end, trainer.args.save_total_limit = False, None
    output = trainer.train(resume_from_checkpoint=os.environ.get("FROM"))
    return frameworks.digest(trainer.model), round(output.training_loss, 4)


def two_trainers(words):
    import with_trainer

    first = with_trainer.train(words)
    return first, with_trainer.train(words | {"decay"})


def refused(words):
    import transformers
    import with_trainer

    trainer = with_trainer.make_trainer(set())
    trainer.is_deepspeed_enabled = "deepspeed" in words
    transformers.__version__ = "4.56.2" if "old" in words else transformers.__version__
    with pytest.raises(ValueError, match="still restarts it warm") as error:
        trainer.train(trial={} if "search" in words else None)
    return str(error.value), trainer.state.global_step


def check_special_starts(folder):
    import with_trainer

    (first,) = run_forked(count_reads, "stream", folder / "reads", 1, STEPS="150", **SAVES)
    (later,) = run_forked(count_reads, "stream", folder / "reads", 1, STEPS="151", **SAVES)
    assert first > 900 > 3 * later

    # The script's own checkpoint counts at the first start, and is not read again.
    run_forked(from_own_checkpoint, "workers best", folder / "own", 1)
    given = {"FROM": str(folder / "own/out/checkpoint-5")}
    (expected,) = run_forked(from_own_checkpoint, "workers best", folder / "stock", 1, **given)
    given |= SAVES
    arguments = from_own_checkpoint, "workers best", folder / "from", 1
    assert run_forked(*arguments, STOP_AT="20", **given) is None
    os.truncate(folder / "own/out/checkpoint-5/model.safetensors", 10)
    assert run_forked(*arguments, **given) == [expected]

    # A damaged checkpoint is passed over, before the Trainer is told where to go on.
    arguments = with_trainer.train, "plain", folder / "damaged", 1
    expected = run_forked(with_trainer.train, "plain", folder / "whole", 1)
    assert run_forked(*arguments, STOP_AT="40", **SAVES) is None
    assert run_forked(*arguments, STOP_AT="40", **SAVES) is None
    part = max((folder / "damaged/saved").glob("step-*/part-*.safetensors"))
    part.write_bytes(part.read_bytes()[:-9000] + bytes(9000))
    assert run_forked(*arguments, **SAVES) == expected

    assert_same_with_stops(two_trainers, "twice", folder, 1, 130)

    for word, cause in {"deepspeed": "DeepSpeed", "old": "4.56.2", "search": "search"}.items():
        ((message, steps),) = run_forked(refused, word, folder / word, 1, **SAVES)
        assert (cause in message, steps) == (True, 0)


def test_streams_own_checkpoints_damage_two_trainers_and_refusals(tmp_path):
    on_ranks(1, check_special_starts, tmp_path)
