"""Three nodes, etcd and S3, each in a network namespace, and the job that runs on them."""

import contextlib
import os
import re
import secrets
import shutil
import signal
import subprocess
import time
from pathlib import Path

from etcd import Etcd
from launching import CONVOY, ROOT, Launch, events, is_alive, wait_until
from namespaces import Network, as_machine
from storage_servers import NO_METADATA, S3

NODES = 3
RECOVERY_SECONDS = 300
# A job id, a range and times as a user would choose them. The restart policy is the default one.
FLAGS = (
    *("--job-id=soak", f"--nnodes=1:{NODES}", "--nproc-per-node=1"),
    *("--elastic-timeout=2", "--lease-time=6", "--save-interval=5"),
)


def send(pid, number):
    with contextlib.suppress(ProcessLookupError):
        os.kill(pid, number)


def steps_in(output):
    """The steps that the example has printed, each with its perplexity."""
    return [
        (int(step), value) for step, value in re.findall(r"step (\d+) perplexity (\S+)\n", output)
    ]


class Node:
    """A machine with a host name, a /dev/shm, and a small disk for its logs and temporary files."""

    def __init__(self, folder, host):
        self.name, self.folder, self.host = folder.name, folder, host
        self.disk, self.shm, self.home = folder / "disk", folder / "shm", folder / "home"
        self.tmp, self.log = self.disk / "tmp", self.disk / "log"
        self.launches = []
        self.is_down = True  # The soak has not started its launcher, or has ended it.

    def __enter__(self):
        for path in (self.disk, self.shm, self.home):
            path.mkdir(parents=True)
        subprocess.run(["mount", "-t", "tmpfs", "-o", "size=64m", "soak", self.disk], check=True)
        self.tmp.mkdir()
        self.log.mkdir()
        return self

    def __exit__(self, *_):
        self.crash()
        shutil.copytree(self.log, self.folder / "log")
        subprocess.run(["umount", "--lazy", self.disk], check=True)

    def __str__(self):
        return self.name

    @property
    def launcher(self):
        return self.launches[-1]

    def start(self, arguments, env):
        mounts = {"/dev/shm": self.shm, "/var/tmp": self.tmp, "/tmp": self.tmp}
        # A mount must not hide the checkout.
        mounts = {path: mounts[path] for path in mounts if not ROOT.is_relative_to(path)}
        self.launches.append(
            Launch(
                self.folder,
                len(self.launches),
                [f"--log-dir={self.log}", *arguments],
                env={**env, "TMPDIR": str(self.tmp)},
                prefix=as_machine(self.host, self.name, mounts),
                cwd=self.home,
            )
        )
        self.is_down = False

    def pids(self):
        """Every process in the node's namespace, also those that have lost their parents."""
        listed = subprocess.check_output(["ip", "netns", "pids", self.host.name], timeout=60)
        return [pid for pid in map(int, listed.split()) if is_alive(pid)]

    def processes(self):
        """The role of each process, by its id."""
        found = {}
        for pid in self.pids():
            with contextlib.suppress(FileNotFoundError, ProcessLookupError):
                found[pid] = self._role_of(pid)
        return found

    def _role_of(self, pid):
        if pid == self.launcher.process.pid:
            return "launcher"
        name = Path(f"/proc/{pid}/comm").read_text().strip()
        command = Path(f"/proc/{pid}/cmdline").read_text()
        if "_convoy_warm" in command:
            return "fork server"
        return "worker" if "gpt2.py" in command and "--job-id" not in command else name

    def worker(self):
        return next((pid for pid, role in self.processes().items() if role == "worker"), None)

    def crash(self):
        """Stops all processes before it kills them, so that none acts on the end of another."""

        def is_empty():
            pids = self.pids()
            for number in (signal.SIGSTOP, signal.SIGKILL):
                for pid in pids:
                    send(pid, number)
            return not pids

        self.is_down = True
        wait_until(is_empty, f"the end of all processes of {self}")
        for launch in self.launches:
            launch.process.wait(60)


class Cluster:
    def __init__(self, folder):
        self.folder = folder

    def __enter__(self):
        with contextlib.ExitStack() as stack:
            self.network = stack.enter_context(Network())
            self.etcd_host, self.s3_host = self.network.add_host(), self.network.add_host()
            (self.folder / "s3").mkdir()
            self.s3 = stack.enter_context(S3(self.folder / "s3", self.s3_host))
            self.etcd = stack.enter_context(Etcd(self.folder, hosts=[self.etcd_host]))
            self.nodes = [
                stack.enter_context(Node(self.folder / f"node{i}", self.network.add_host()))
                for i in range(NODES)
            ]
            self._stack = stack.pop_all()
        self.env = {
            **self.s3.env,
            **NO_METADATA,
            "CONVOY_TOKEN": secrets.token_hex(),
            "no_proxy": "*",
        }
        self.env |= {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
        return self

    def __exit__(self, *_):
        self._stack.close()

    def start_job(self, script, *flags):
        directory = f"--checkpoint-dir={self.s3.url('run')}"
        self._arguments = [self.etcd.master, *FLAGS, *flags, directory, *script]
        for node in self.nodes:
            self.start(node)

    def start(self, node):
        node.start(self._arguments, self.env)

    def command(self, *words):
        """Runs a command of `convoy` on a machine that is no node, and returns its output."""
        number = len(list(self.folder.glob("launcher*.out")))
        options = {"env": self.env, "prefix": self.etcd_host.prefix, "launcher": [CONVOY]}
        return Launch(self.folder, number, words, **options).finish().out

    def printed_steps(self):
        return [step for n in self.nodes for each in n.launches for step in steps_in(each.out)]

    def step(self):
        """The highest step that any worker has printed."""
        tails = (each.out[-2000:] for node in self.nodes for each in node.launches)
        return max((step for tail in tails for step, _ in steps_in(tail)), default=-1)

    def check_launchers(self):
        """A launcher may end only when the soak has ended it."""
        for node in self.nodes:
            code = node.launcher.process.poll()
            assert node.is_down or code is None, (
                f"the launcher of {node} exited with {code}:\n{node.launcher.err[-4000:]}"
            )

    def pass_time(self, seconds):
        end = time.monotonic() + seconds
        while time.monotonic() < end:
            self.check_launchers()
            time.sleep(0.1)

    def wait_until_whole(self, steps=10):
        """Waits until the same workers, one on each node, have done that many new steps."""
        team, first_step = None, None

        def is_whole():
            nonlocal team, first_step
            self.check_launchers()
            present = [node.worker() if self._trains(node) else None for node in self.nodes]
            if present != team:
                team, first_step = present, self.step()
            return all(team) and self.step() >= first_step + steps

        def what():
            errors = (f"--- {node}\n{node.launcher.err[-2000:]}" for node in self.nodes)
            return "new steps on all nodes:\n" + "\n".join(errors)

        wait_until(is_whole, what, RECOVERY_SECONDS, pause=0.3)

    def _trains(self, node):
        generations = events(node.log, "generation")
        return generations and max(generations, key=lambda e: e["time"])["nodes"] == NODES
