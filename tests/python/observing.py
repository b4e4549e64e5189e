"""Reading what a job has recorded, as a user would."""

import json
import re
import subprocess
import urllib.error
import urllib.request

from launching import CONVOY, ROOT, clean_environment, wait_until

FIXTURE = ROOT / "tests/fixtures/events-format-1"
MARKUP = """</script><img src=x onerror="window.pwned=1"><!-- <b>&amp; {{script}} \\"'"""


def command(*arguments, code=0, env=None, **options):
    done = subprocess.run(
        [CONVOY, *map(str, arguments)],
        capture_output=True,
        text=True,
        env=clean_environment(env),
        timeout=400,
        **options,
    )
    assert code in (None, done.returncode), done.stdout + done.stderr
    return done


def figures(*logs):
    return json.loads(command("report", "--json", *logs).stdout)


def incidents(report, kind):
    return [incident for incident in report["incidents"] if incident["kind"] == kind]


class Dashboard:
    def __init__(self, launcher):
        self._launcher = launcher.wait_for("/\n")
        self.port = int(re.search(r"the dashboard is at http://.*:(\d+)/", launcher.err)[1])
        self.url = f"http://127.0.0.1:{self.port}/"

    def get(self, path="", method="GET", **headers):
        """The status and the body."""
        request = urllib.request.Request(self.url + path, headers=headers, method=method)
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            response = direct.open(request, timeout=120)
        except urllib.error.HTTPError as error:
            response = error
        with response:
            return response.status, response.read().decode()

    def wait_for(self, condition):
        """Returns the first figures that meet it."""

        def look():
            report = json.loads(self.get("report.json")[1])
            return condition(report) and report

        return wait_until(look, lambda: self._launcher.err, seconds=300, pause=0.1)
