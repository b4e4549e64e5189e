"""`convoy doctor`."""

import re
import resource
import subprocess
import sys

import pytest
from launching import CONVOY, clean_environment, free_port
from observing import command

NO_PYTHON = {"PYTHON_EXEC": "/bin/false"}  # The other checks need not wait for an import.


def findings(text):
    """By the check's name: the mark, what was found, and the advice."""
    found = re.findall(r"^(\w+) +(.{16})(.*)\n(?: {24}(.*)\n)?", text, re.MULTILINE)
    assert all((mark == "ok") == (advice == "") for mark, _, _, advice in found)
    return {name.strip(): (mark, f"{what} {advice}") for mark, name, what, advice in found}


def check(name, *flags, env=None, **options):
    env = {**NO_PYTHON, **(env or {})}
    return findings(command("doctor", *flags, code=1, env=env, **options).stdout)[name]


def test_a_sound_set_up_passes_and_nothing_is_left_behind(tmp_path):
    done = command("doctor", "--checkpoint-dir", tmp_path / "a/b/c", code=None, cwd=tmp_path)
    marks = {name: mark for name, (mark, _) in findings(done.stdout).items()}
    assert done.returncode == (marks.pop("shared memory") == "FAILED")  # As in a small container.
    assert marks == dict.fromkeys(
        ["torch", "devices", "descriptors", "logs", "address", "store", "checkpoints"], "ok"
    )
    assert list(tmp_path.iterdir()) == []


def test_another_torch_than_the_builds_and_devices_that_torch_lacks(tmp_path):
    (tmp_path / "torch.py").write_text(
        "__version__ = '1.2.3'\nclass accelerator:\n    is_available = lambda: False"
    )
    env = {
        "PYTHON_EXEC": sys.executable,
        "PYTHONPATH": str(tmp_path),
        "CUDA_VISIBLE_DEVICES": "0,1",
    }
    found = findings(command("doctor", code=1, env=env).stdout)
    assert (found["torch"][0], found["devices"][0]) == ("FAILED", "FAILED")
    assert re.search(r"built for torch 2\.\d+, but torch 1.2.3 .* Install", found["torch"][1])
    assert "counts 2 cuda devices, but torch can use 0" in found["devices"][1]
    assert "cannot import torch" in check("torch")[1]


def test_limits_that_are_too_low():
    def lower():
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))

    assert "Raise `ulimit -Hn`" in check("descriptors", preexec_fn=lower)[1]


@pytest.mark.slow
def test_the_shared_memory_of_a_default_container():
    script = 'mount -t tmpfs -o size=64m none /dev/shm && exec "$0" doctor'
    words = ["unshare", "--mount", "sh", "-c", script, CONVOY]
    done = subprocess.run(words, env=clean_environment(NO_PYTHON), capture_output=True, text=True)
    assert "--shm-size" in findings(done.stdout)["shared memory"][1]


def test_an_address_that_is_not_this_machines():
    mark, text = check("address", "--host=192.0.2.1")  # Nothing is sent to it.
    assert (mark, "is not an address of this machine" in text) == ("FAILED", True)


def test_no_logs_need_no_directory():
    assert check("logs", "--log-dir=/dev/null")[0] == "ok"


def test_the_store(launch):
    flags = "--nnodes=2", f"--master=127.0.0.1:{free_port()}"
    assert "this node will host it" in check("store", *flags)[1]
    assert (
        check("store", f"--master=etcd://127.0.0.1:{free_port()}", "--join-timeout=0.3")[0]
        == "FAILED"
    )
    launch(*flags, "true", env={"CONVOY_TOKEN": "right"}).wait_for("waiting")
    flags = *flags, "--join-timeout=120"
    assert check("store", *flags, env={"CONVOY_TOKEN": "right"})[0] == "ok"
    assert "the same CONVOY_TOKEN" in check("store", *flags, env={"CONVOY_TOKEN": "wrong"})[1]


def test_a_checkpoint_directory_that_cannot_be_written():
    mark, text = check("checkpoints", "--checkpoint-dir=/proc/saved")
    assert (mark, "cannot use /proc/saved" in text) == ("FAILED", True)


@pytest.mark.slow
def test_collectives_and_a_regrouping_under_the_launcher(run, tmp_path):
    assert "under the launcher" in command("doctor", "--collectives", code=2).stderr
    flags = "--nproc=2", "--max-restarts=0", "--checkpoint-dir=saved"
    out = run(*flags, CONVOY, "doctor", "--collectives").out
    for name in "all-reduce", "broadcast", "all-gather":
        assert re.search(rf"ok +{name} +4 KiB in .* 32 MiB in \S+ ms", out)
    assert re.search(r"ok +regrouping +the others went on \d+ ms after", out)
    assert not (tmp_path / "saved").exists()
