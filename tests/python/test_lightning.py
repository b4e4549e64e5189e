"""Lightning, with a script that knows nothing of Convoy."""

import os
import subprocess
import sys

import frameworks
import pytest
from frameworks import SAVES, assert_same_as_under_torchrun, assert_same_with_stops, run_forked
from launching import ROOT, clean_environment
from observing import figures
from ranks import on_ranks

SCRIPT = ROOT / "tests/python/with_lightning.py"


def test_the_entry_points_load_nothing_unless_the_job_asks_for_checkpoints():
    probe = (
        "import importlib.metadata as m, sys\n"
        "groups = 'lightning.pytorch', 'pytorch_lightning'\n"
        "points = [p for g in groups for p in m.entry_points(group=g + '.callbacks_factory')]\n"
        "print([p.load()() for p in points], 'convoy' in sys.modules)"
    )
    under_convoy = {"CONVOY_RUN_ID": "run", **SAVES}
    for variables in (SAVES, {"CONVOY_RUN_ID": "run"}, {**under_convoy, "CONVOY_LIGHTNING": "0"}):
        output = subprocess.check_output(
            [sys.executable, "-c", probe], env=clean_environment(variables)
        )
        assert output == b"[[], []] False\n"


@pytest.mark.slow
@pytest.mark.parametrize("words", ["often decay", pytest.param("fsdp", marks=pytest.mark.soak)])
def test_kills_and_a_stop_leave_the_bits_and_the_callbacks_of_torchrun(run, tmp_path, words):
    _, first = assert_same_as_under_torchrun(run, tmp_path, SCRIPT, "long", *words.split())
    assert "CONVOY_LIGHTNING=0 turns that off" in first.err
    assert {"loss_step", "held_out"} <= figures(tmp_path / "log")["values"].keys()


VARIANTS = [
    *((1, 20, words) for words in ("decay often early bar", "stateful", "two", "manual")),
    *((1, 20, words) for words in ("one_cycle", "swa", "finetuning", "averaging", "growing")),
    (1, 20, "drawn copied"),
    (1, 20, "drawn reloading"),
    (1, 25, "workers"),
    (1, 50, "stream"),
    (1, 50, "datasets"),
    (1, 12, "27"),
    (1, 45, "twice"),
]


def check_variants(folder):
    import datasets  # noqa: F401
    import with_lightning

    for ranks, ticks, words in VARIANTS:
        assert_same_with_stops(with_lightning.train, words, folder, ranks, ticks)


@pytest.mark.slow
def test_loaders_schedulers_and_lightnings_own_callbacks_resume_exactly(tmp_path):
    on_ranks(1, check_variants, tmp_path)


def fit(words):
    import lightning
    import with_lightning
    from lightning.pytorch.tuner import Tuner

    lightning.seed_everything(0)
    model, data = with_lightning.Model(words), with_lightning.Data(words)
    trainer = with_lightning.make_trainer(words, with_lightning.History())
    if "tuned" in words:
        Tuner(trainer).lr_find(model, datamodule=data, num_training=3, update_attr=False)
    trainer.fit(model, data, ckpt_path=os.environ.get("FROM"))
    if "exported" in words:
        trainer.save_checkpoint("own.ckpt")
    return frameworks.digest(model), trainer.global_step


def refused(words):
    import lightning
    import with_lightning

    options = {
        "one_device": {"devices": 1},
        "spawn": {"devices": 2, "strategy": "ddp_spawn"},
        "finder": {"devices": 2, "callbacks": lightning.pytorch.callbacks.LearningRateFinder()},
    }[next(iter(words))]
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=1, **options)
    with pytest.raises(ValueError, match=r"convoy run") as error:
        trainer.fit(with_lightning.Model(set()), with_lightning.Data(set()))
    return str(error.value)


def changed_in_training(words):
    import torch
    import with_lightning

    class Changing(with_lightning.Model):
        def on_train_start(self):
            if "parameter" in words:
                self.more = torch.nn.Linear(1, 1)

        def on_train_epoch_end(self):
            self.trainer.strategy.setup_optimizers(self.trainer)

    trainer = with_lightning.make_trainer(words, with_lightning.History())
    with pytest.raises(ValueError, match="CONVOY_LIGHTNING=0") as error:
        trainer.fit(Changing(words), with_lightning.Data(words))
    return str(error.value), trainer.global_step


def with_the_older_name(_):
    import pytorch_lightning
    import torch

    class Model(pytorch_lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.ones(()))

        def training_step(self, batch):
            frameworks.tick()
            return (self.weight - batch.float().mean()) ** 2

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    trainer = pytorch_lightning.Trainer(accelerator="cpu", max_epochs=2, enable_progress_bar=False)
    trainer.fit(model := Model(), torch.utils.data.DataLoader(frameworks.rows(20)))
    return model.weight.item()


def check_special_starts(folder):
    import with_lightning  # noqa: F401

    assert run_forked(fit, "stream 7", folder / "raised", 1, **SAVES)[0][1] == 7
    raised = run_forked(fit, "stream 30", folder / "raised", 1, **SAVES)
    assert raised == run_forked(fit, "stream 30", folder / "at once", 1)

    run_forked(fit, "exported 10", folder / "own", 1)
    given = {"FROM": str(folder / "own/own.ckpt")}
    expected = run_forked(fit, "plain", folder / "from calm", 1, **given)
    assert run_forked(fit, "plain", folder / "from", 1, STOP_AT="9", **given, **SAVES) is None
    os.truncate(folder / "own/own.ckpt", 10)
    assert run_forked(fit, "plain", folder / "from", 1, **given, **SAVES) == expected

    # 10 batches an epoch on 2 ranks, and 19 on one, with an update after every second.
    assert run_forked(fit, "plain", folder / "fewer", 2, STOP_AT="4", **SAVES) is None
    assert run_forked(fit, "plain", folder / "fewer", 1, **SAVES)[0][1] == 2 + 6 + 3 * 10

    for train, words, ticks in ((fit, "tuned", 30), (with_the_older_name, "older", 13)):
        assert_same_with_stops(train, words, folder, 1, ticks)

    ((text, steps),) = run_forked(changed_in_training, "parameter", folder / "added", 1, **SAVES)
    assert ("'more.bias' was added" in text, steps) == (True, 0)
    ((text, _),) = run_forked(changed_in_training, "optimizer", folder / "replaced", 1, **SAVES)
    assert "was replaced during training" in text

    causes = {"one_device": "as many devices", "spawn": "of its own", "finder": "RateFinder"}
    for word, cause in causes.items():
        assert all(cause in text for text in run_forked(refused, word, folder / word, 2, **SAVES))


@pytest.mark.slow
def test_more_steps_own_checkpoints_fewer_ranks_the_tuner_and_refusals(tmp_path):
    on_ranks(1, check_special_starts, tmp_path)
