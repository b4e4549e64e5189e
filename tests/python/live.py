"""Running steady.py or its C++ twin, and checking each commit against an undisturbed run."""

import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import steady
from commit_log import commits
from launching import PROGRAMS_FOLDER, clean_environment
from ranks import on_ranks

PROGRAMS = {"python": Path(steady.__file__), "c++": PROGRAMS_FOLDER / "steady"}
each_language = pytest.mark.parametrize("program", PROGRAMS.values(), ids=PROGRAMS)
STEPS_PER_EPOCH = 5

_undisturbed = {}


def train_in(folder, *words):
    os.chdir(folder)
    steady.train(*words)


def undisturbed(program, steps, *words):
    """The digest after each step on one worker with no launcher, for at least that many."""
    if len(_undisturbed.get((program, words), ())) < steps:
        arguments = [str(max(steps // STEPS_PER_EPOCH + 1, 40)), *words]
        with tempfile.TemporaryDirectory() as folder:
            if program.suffix == ".py":
                on_ranks(1, train_in, folder, *arguments)
            else:
                subprocess.run(
                    [program, *arguments],
                    cwd=folder,
                    env=clean_environment(),
                    check=True,
                    stdout=sys.stderr,
                )
            _undisturbed[program, words] = [commit.digest for commit in commits(folder)]
    return _undisturbed[program, words]


def assert_same_bits(folder, program, *words):
    """Every commit of every worker is that of the undisturbed run, and no worker redid one."""
    done = commits(folder)
    expected = undisturbed(program, max(commit.step for commit in done) + 1, *words)
    assert [commit for commit in done if commit.digest != expected[commit.step]] == []
    assert len({(commit.step, commit.pid) for commit in done}) == len(done)


def final_digests(*launchers):
    return set(re.findall(r"\] digest (\w+)", "".join(launcher.out for launcher in launchers)))
