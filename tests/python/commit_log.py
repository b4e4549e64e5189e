"""The file `commits`, to which the tests' programs append each step that they commit."""

from collections import namedtuple
from pathlib import Path

from launching import is_alive, wait_until

Commit = namedtuple("Commit", "step digest rank size pid")


def commits(folder, name="commits"):
    path = Path(folder) / name
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return [Commit(int(s), d, int(r), int(n), int(p)) for s, d, r, n, p in map(str.split, lines)]


def assert_no_step_lost(folder):
    """The team never went back: a worker that is one step behind may still finish that one."""
    highest = 0
    for commit in commits(folder):
        assert commit.step >= highest - 1, f"{commit} came after step {highest}"
        highest = max(highest, commit.step)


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
