"""What Accelerate has prepared, under job.track and job.batches."""

import pytest
import torch
from frameworks import assert_same_as_under_torchrun, assert_same_with_stops
from launching import ROOT
from ranks import join, on_ranks, printed_by

pytestmark = pytest.mark.slow


def test_kills_and_a_stop_leave_the_batches_and_the_bits_of_torchrun(run, tmp_path):
    assert_same_as_under_torchrun(run, tmp_path, ROOT / "tests/python/with_accelerate.py", "long")


VARIANTS = [
    (1, 25, "workers"),
    (1, 45, "stream"),
    (2, 23, "stream"),
    (2, 45, "stream split"),
    *((2, 17, words) for words in ("dispatched", "seedable", "stateful", "by_epoch")),
]


def plain_batches(words):
    """What the prepared loader gives when Convoy has no part in reading it."""
    import with_accelerate

    return with_accelerate.train(words | {"by_epoch"})


def check_variants(folder):
    import with_accelerate
    from frameworks import run_forked

    for ranks, ticks, words in VARIANTS:
        place = folder / str(ranks)
        place.mkdir(exist_ok=True)
        calm = assert_same_with_stops(with_accelerate.train, words, place, ranks, ticks)
        assert calm == run_forked(plain_batches, words, place, ranks), words


def scale_after(directory, batches):
    import accelerate

    accelerator = accelerate.Accelerator(cpu=True)
    # Accelerate makes a loss scale only on an accelerator.
    accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=2, growth_interval=2)
    model = torch.nn.Linear(1, 1)
    model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters()))
    job = join(checkpoint_dir=directory)
    job.track(model=model, optimizer=optimizer)
    for _ in job.batches(range(9), max_steps=batches):
        accelerator.backward(model(torch.ones(1)).sum())
        optimizer.step()
        optimizer.zero_grad()
    return accelerator.scaler.get_scale()


def test_the_optimizer_brings_its_loss_scale_along(tmp_path):
    assert [on_ranks(1, scale_after, tmp_path, batches) for batches in (3, 4)] == [[4], [8]]


def track_beside_an_accelerator(cpu):
    import accelerate

    accelerate.Accelerator(cpu=cpu)
    return printed_by(lambda: join().track(model=torch.nn.Linear(1, 1)))


def test_an_accelerator_that_ignores_the_other_workers_gets_a_warning(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert "averages no gradients" in on_ranks(2, track_beside_an_accelerator, False)[0]
    assert on_ranks(2, track_beside_an_accelerator, True) == ["", ""]


def test_every_kind_of_prepared_loader_resumes_with_the_same_batches(tmp_path):
    on_ranks(1, check_variants, tmp_path)
