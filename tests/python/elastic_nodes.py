"""A job of 1 to 4 launchers on loopback, whose workers and nodes are killed and added."""

import os
import signal

from commit_log import team_of
from launching import free_port


class ElasticNodes:
    """Each node has one worker. The first hosts the store, and stays."""

    # Faults may come faster than snapshots. The job then goes back, and would give up by default.
    OUTLASTING = "--checkpoint-dir=saved", "--max-restarts=99"

    def __init__(self, launch, folder, *script, flags=("--checkpoint-dir=saved",)):
        self._launch, self._folder, self._script = launch, folder, script
        self._flags = [f"--master=127.0.0.1:{free_port()}", "--nnodes=1:4", "--elastic-timeout=0"]
        self._flags += ["--snapshot-budget=0.5", *flags]
        self.nodes, self._started = [], 0

    def add(self, workers=1, env=(), **options):
        self._started += 1
        own = [f"--rdzv-conf=is_host={int(not self.nodes)}", f"--host=127.0.0.{self._started}"]
        env = {"CONVOY_TOKEN": "secret", "GLOO_SOCKET_IFNAME": "lo", **dict(env)}
        arguments = *self._flags, *own, f"--nproc={workers}", *self._script
        self.nodes.append(self._launch(*arguments, env=env, **options))
        return self.nodes[-1]

    def team(self, size=None):
        return team_of(self._folder, size or len(self.nodes), *self.nodes)

    def suffer(self, random, faults):
        """Grows to 2 nodes, goes through that many kills and resizes, and stops."""
        self.add()
        self.add()
        kinds = []
        for _ in range(faults):
            team = self.team()
            kinds = kinds or random.sample(["kill", "add", "kill", "lose"], 4)
            kind = kinds.pop()
            if kind != "kill" and len(team) in (1, 4):
                kind = "add" if len(team) == 1 else "lose"
            elif kind != "kill" and faults > 4:
                kind = random.choice(["add", "lose"])
            if kind == "kill":
                os.kill(random.choice(team), signal.SIGKILL)
            elif kind == "add":
                self.add()
            else:
                self.nodes.pop(random.randrange(1, len(team))).kill_with_reaper()
        self.team()
        self.stop()

    def stop(self):
        for node in self.nodes:
            node.signal(signal.SIGTERM)
        for node in self.nodes:
            node.finish(128 + signal.SIGTERM)
