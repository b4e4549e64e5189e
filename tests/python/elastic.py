"""An elastic job whose workers say where they stand, and stay until they are told to succeed."""

import json
import re
import subprocess

from launching import CONVOY, clean_environment, wait_until

WORKER = [
    "/bin/sh",
    "-c",
    """nodes="$PADDLE_TRAINERS $DISTRIBUTED_TRAINER_ENDPOINTS"
    echo "start $CONVOY_GENERATION $RANK/$WORLD_SIZE $CONVOY_RESTART_COUNT $nodes"
    until [ -f finish -o -f finish.$RANK ]; do
      [ -f fail.$RANK ] && exit $(cat fail.$RANK; rm fail.$RANK)
      sleep 0.05
    done""",
]


def starts(launcher):
    return [line.split() for line in re.findall(r"\] start (.*)\n", launcher.out)]


class ElasticJob:
    def __init__(self, launch, folder, store_flags, *flags):
        self._launch = launch
        self._folder = folder
        self._store_flags = list(store_flags)
        self._flags = flags
        self._count = 0

    def add(self, *flags, **options):
        self._count += 1
        return self._launch(
            *self._store_flags,
            *self._flags,
            f"--log-dir=log{self._count}",
            *flags,
            *WORKER,
            **options,
        )

    def call(self, *arguments, prefix=()):
        command = [*prefix, CONVOY, *arguments, *self._store_flags]
        return subprocess.run(command, capture_output=True, text=True, env=clean_environment())

    def status(self, **options):
        result = self.call("status", "--json", **options)
        assert result.returncode == 0, result.stderr
        return json.loads(result.stdout)

    def runs_on(self, *launchers, after=0):
        """Waits until one generation, later than `after`, has exactly these nodes. Returns its
        number and their ranks."""

        def latest():
            last = [(starts(launcher) or [["0", "0/0"]])[-1] for launcher in launchers]
            generations = {int(entry[0]) for entry in last}
            whole = all(entry[1].endswith(f"/{len(launchers)}") for entry in last)
            if whole and len(generations) == 1 and min(generations) > after:
                return min(generations), [int(entry[1].split("/")[0]) for entry in last]
            return None

        return wait_until(latest, lambda: "\n".join(each.out + each.err for each in launchers))

    def fail(self, rank, code):
        (self._folder / "failure").write_text(str(code))
        (self._folder / "failure").rename(self._folder / f"fail.{rank}")

    def finish(self, *launchers):
        (self._folder / "finish").touch()
        for launcher in launchers:
            launcher.finish()
        (self._folder / "finish").unlink()
