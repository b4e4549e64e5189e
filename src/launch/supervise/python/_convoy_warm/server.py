"""The fork server: it imports the libraries that the workers have imported, and forks new workers.

`fork_server.h` lists its messages. It never imports the script or the user's own modules.
"""

from __future__ import annotations

import contextlib
import gc
import json
import os
import select
import signal
import socket
import sys
import time
from typing import Any

from . import forget_package
from .process_state import count_threads
from .records import Records
from .trial import HURRY, Trial
from .worker import ProcessSpec, Script, become_worker, fork_orphan

_LONGEST_MESSAGE = 1 << 16
_SECONDS_OF_QUIET = 1.0  # Imports wait until the workers have stopped importing for this long.
_SECONDS_FOR_A_MODULE = 60.0
_STOP_SIGNALS = [getattr(signal, f"SIG{n}") for n in ("HUP", "INT", "QUIT", "TERM", "USR1", "USR2")]


class _RunningTrial:
    def __init__(self, pid: int, channel: socket.socket, module: str) -> None:
        self.pid = pid
        self.channel = channel
        self.module = module
        self.heard_at = time.monotonic()


class _Server:
    def __init__(self, launcher: socket.socket, settings: Any, script: Script) -> None:
        self._launcher = launcher
        self._records = Records(settings["records"], settings["preload"], script.package)
        self._per_worker = set(settings["per_worker"])
        self._trial: _RunningTrial | None = None
        self._is_hurried = False
        self._has_news = False
        self._searched_at = 0.0
        self._named: set[str] = set()

    def serve(self) -> list[int]:
        """Returns only in a new worker, with the descriptors that came with the order."""
        while True:
            if self._trial is None and self._begin_trial():
                continue
            sources = [self._launcher] + ([self._trial.channel] if self._trial else [])
            readable = select.select(sources, [], [], _SECONDS_OF_QUIET / 2)[0]
            if self._launcher in readable:
                if descriptors := self._obey():
                    return descriptors
            elif self._trial is not None:
                self._follow(self._trial, bool(readable))

    def _begin_trial(self) -> bool:
        """Returns True in a trial that has succeeded, and so is the server now."""
        records = self._records
        records.read_more()
        if not self._is_hurried and time.monotonic() < records.changed_at + _SECONDS_OF_QUIET:
            return False
        names = records.wanted() if self._searched_at != records.changed_at else []
        if not names:
            self._searched_at = records.changed_at
            self._finish_imports()
            return False
        self._has_news = True
        ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        if pid := os.fork():
            theirs.close()
            self._trial = _RunningTrial(pid, ours, names[0])
            return False
        ours.close()
        with theirs:
            self._is_hurried = Trial(theirs, records, self._per_worker, self._is_hurried).run(names)
        return True

    def _finish_imports(self) -> None:
        if own := sorted(set(self._records.own_modules()) - self._named):
            self._named.update(own)
            self._say("debug", f"leaves out the user's own modules: {', '.join(own)}"[:4000])
        if self._has_news:
            self._has_news = False
            for stream in (sys.stdout, sys.stderr):
                stream.flush()
            gc.freeze()  # A worker's collections then leave these objects' pages shared.
            self._say("debug", f"has imported {len(sys.modules)} modules")
        if self._is_hurried:
            self._is_hurried = False
            self._launcher.send(b"ready")

    def _follow(self, trial: _RunningTrial, has_message: bool) -> None:
        if not has_message:
            if time.monotonic() > trial.heard_at + _SECONDS_FOR_A_MODULE:
                self._end_trial(trial, [trial.module], "its import does not end")
            return
        trial.heard_at = time.monotonic()
        message = b""
        with contextlib.suppress(ConnectionResetError):  # It has died with a message unread.
            message = trial.channel.recv(_LONGEST_MESSAGE)
        kind, *fields = json.loads(message) if message else ["gone"]
        if kind == "done":
            os._exit(0)
        elif kind == "importing":
            trial.module = fields[0]
        elif kind == "unfit":
            self._end_trial(trial, *fields)
        elif kind == "gone":
            self._end_trial(trial, [trial.module], "its import ends the process")

    def _end_trial(self, trial: _RunningTrial, modules: list[str], reason: str) -> None:
        """The last of the modules is at fault, and the others were importing it."""
        os.kill(trial.pid, signal.SIGKILL)
        os.waitpid(trial.pid, 0)
        trial.channel.close()
        self._trial = None
        self._records.unfit.update(modules)
        users = [name for name in dict.fromkeys(modules) if name != modules[-1]]
        also = f", and so {', '.join(users)}" if users else ""
        level = "warning" if modules[0] in self._records.preload else "debug"
        self._say(level, f"leaves out {modules[-1]}{also}: {reason}")

    def _obey(self) -> list[int]:
        order, descriptors, _, _ = socket.recv_fds(self._launcher, _LONGEST_MESSAGE, 4)
        if not order:
            os.killpg(0, signal.SIGKILL)  # The launcher is gone. This also ends a trial.
        if order == HURRY:
            self._is_hurried = True
            self._launcher.send(b"hurrying")
            if self._trial is not None:
                with contextlib.suppress(OSError):  # The trial's end is noticed next.
                    self._trial.channel.send(HURRY)
        elif fork_orphan():
            self._launcher.close()
            if self._trial is not None:
                self._trial.channel.close()
            return descriptors
        for descriptor in descriptors:
            os.close(descriptor)
        return []

    def _say(self, level: str, text: str) -> None:
        self._launcher.send(f"{level} {text}".encode(errors="replace"))


def main() -> None:
    # A scheduler may signal all processes, and the job may go on after that.
    signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)
    launcher = socket.socket(fileno=os.dup(1))
    os.dup2(2, 1)
    text, (file,), _, _ = socket.recv_fds(launcher, _LONGEST_MESSAGE, 1)
    settings, model = json.loads(text), ProcessSpec(file)
    if count_threads() > 1:
        sys.exit("this Python starts a thread before it runs any script, so it cannot be forked")
    forget_package()
    script = Script(model.command, settings["script_index"])
    sys.argv[:] = script.arguments
    descriptors = _Server(launcher, settings, script).serve()
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _STOP_SIGNALS)
    become_worker(descriptors, model, settings)
