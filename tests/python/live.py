"""Running steady.py or its C++ twin, and checking each commit against an undisturbed run."""

import os
import re
import subprocess
import sys
import tempfile
from collections import namedtuple
from pathlib import Path

import pytest
import steady
from launching import ROOT, clean_environment, is_alive, wait_until
from ranks import on_ranks

PROGRAMS = {"python": Path(steady.__file__), "c++": ROOT / "build/dev/bin/steady"}
each_language = pytest.mark.parametrize("program", PROGRAMS.values(), ids=PROGRAMS)
STEPS_PER_EPOCH = 5

Commit = namedtuple("Commit", "step digest rank size pid")
_undisturbed = {}


def commits(folder):
    path = Path(folder) / "commits"
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return [Commit(int(s), d, int(r), int(n), int(p)) for s, d, r, n, p in map(str.split, lines)]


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


def assert_no_step_lost(folder):
    """The team never went back: a worker that is one step behind may still finish that one."""
    highest = 0
    for commit in commits(folder):
        assert commit.step >= highest - 1, f"{commit} came after step {highest}"
        highest = max(highest, commit.step)


def final_digests(*launchers):
    return set(re.findall(r"\] digest (\w+)", "".join(launcher.out for launcher in launchers)))


def team_of(folder, size, *launchers):
    """Waits for a new step that `size` living workers have committed. Returns their ids by rank."""
    seen = len(commits(folder))

    def find():
        recent = commits(folder)[seen:]
        for step in sorted({commit.step for commit in recent}, reverse=True):
            team = {c.rank: c.pid for c in recent if (c.step, c.size) == (step, size)}
            if len(team) == size and all(map(is_alive, team.values())):
                return [team[rank] for rank in range(size)]
        return None

    return wait_until(
        find, lambda: f"a team of {size}:\n" + "\n".join(each.err for each in launchers)
    )
