"""A restarted Python worker is forked with its libraries imported, and is like a cold one."""

import json
import os
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
from launching import events, is_alive, wait_until

# The first generation fails once all its workers have done their imports.
FAIL_ONCE = """
import os, sys, time
if os.environ["CONVOY_GENERATION"] == "1":
    open(f"imported.{os.environ['RANK']}", "w").close()
    while not all(os.path.exists(f"imported.{r}") for r in range(int(os.environ["WORLD_SIZE"]))):
        time.sleep(0.01)
    sys.exit(1)
"""
MARK = "import os\nPID = os.getpid()\n"


def install(folder, **libraries):
    """Each library notes which process has imported it."""
    site = folder / "site-packages"
    site.mkdir(exist_ok=True)
    for name, source in {"plain": "", **libraries}.items():
        (site / f"{name}.py").write_text(MARK + textwrap.dedent(source))
    return {"PYTHONPATH": str(site)}


@pytest.fixture
def restart(run, tmp_path):
    """Runs a script for two generations. `before` runs in both, and `after` only in the second."""

    def run_twice(before, after, *flags, env=None, command=("train.py",), code=0):
        source = "\n".join(map(textwrap.dedent, (before, FAIL_ONCE, after)))
        (tmp_path / "train.py").write_text(f"#!{sys.executable}\n{source}")
        (tmp_path / "train.py").chmod(0o755)
        for path in tmp_path.glob("imported.*"):
            path.unlink()
        flags = "--max-restarts=1", "--log-level=debug", "--log-overwrite", *flags
        return run(*flags, *command, env=env or install(tmp_path), code=code)

    return run_twice


def results(folder):
    return [json.loads(path.read_text()) for path in sorted(folder.glob("result.*"))]


def report(expression):
    return f"import json\njson.dump({expression}, open('result.' + os.environ['RANK'], 'w'))"


def warmth_of(*modules):
    return report(f"[name for name in {modules} if sys.modules[name].PID != os.getpid()]")


FACTS = """
import atexit, multiprocessing, signal, threading
def facts():
    main = dict(vars(sys.modules["__main__"]))
    varying = ("PORT", "ENDPOINT", "MASTER", "CHANNEL", "RUN_ID", "POD_NAME")
    proc = lambda name: open(f"/proc/self/{name}").read().split("\\0")
    return {
        "is_warm": plain.PID != os.getpid(),
        "names": sorted(main),
        "main": [main[name] for name in ("__name__", "__file__", "__package__", "__doc__")],
        "loader": [type(main["__loader__"]).__name__, main["__spec__"] and main["__spec__"].name],
        "arguments": [sys.argv, sys.orig_argv, proc("cmdline"), sys.executable, list(sys.flags)],
        "path": sys.path,
        "variables": {k: any(v in k for v in varying) or x for k, x in os.environ.items()},
        "rank in proc": [entry for entry in proc("environ") if entry.startswith("RANK=")],
        "threads": [threading.active_count(), len(os.listdir("/proc/self/task"))],
        "descriptors": sorted(os.listdir("/proc/self/fd")),
        "signals": [str(signal.getsignal(number)) for number in range(1, 32)],
        "blocked": sorted(signal.pthread_sigmask(signal.SIG_BLOCK, [])),
        "process": [os.getsid(0) == os.getpid(), os.nice(0), sys.stdout.write_through],
        "leftovers": [name for name in sys.modules if "convoy" in name or name == "sitecustomize"],
    }
"""


@pytest.mark.parametrize("form", ["script", "module", "executable", "other python with flags"])
def test_a_warm_worker_is_like_a_cold_one(restart, tmp_path, form):
    if form.startswith("other"):
        subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "v"], check=True)
    command = {
        "script": ["train.py"],
        "module": ["-m", "train"],
        "executable": ["--no-python", "./train.py"],
        "other python with flags": ["v/bin/python", "-OB", "-X", "utf8", "./train.py"],
    }[form] + ["--index=${local_rank}", "é b", ""]
    by_mode = []
    for flags in ([], ["--cold-restarts"]):
        restart("import plain", FACTS + report("facts()"), "--nproc=3", *flags, command=command)
        by_mode.append(results(tmp_path))
    assert [facts.pop("is_warm") for each in by_mode for facts in each] == [True] * 3 + [False] * 3
    assert by_mode[0] == by_mode[1]


@pytest.mark.parametrize(
    ("ending", "code"),
    [
        ("def inner(): raise ValueError('bad') from KeyError(1)\ninner()", 1),
        ("sys.exit('a message')", 1),
        ("sys.exit(7)", 7),
        ("raise KeyboardInterrupt", 128 + signal.SIGINT),
        ("import threading\nthreading.Timer(0.1, print, ['late']).start()", 0),
        ("import traceback\nsys.excepthook = lambda *a: traceback.print_tb(a[2])\n1 / 0", 1),
    ],
    ids=["exception", "message", "code", "interrupt", "thread", "hook"],
)
@pytest.mark.parametrize("command", [["train.py"], ["-m", "train"]], ids=["script", "module"])
def test_a_warm_worker_ends_like_a_cold_one(restart, tmp_path, command, ending, code):
    logs = []
    for flags, warm in (([], ["plain"]), (["--cold-restarts"], [])):
        after = f"{warmth_of('plain')}\nimport atexit\natexit.register(print, 'at exit')\n{ending}"
        restart("import plain", after, *flags, command=command, code=code)
        assert results(tmp_path) == [warm]
        logs.append((tmp_path / "log/workerlog.0").read_text())
    assert "at exit" in logs[0]
    assert sorted(logs[0].splitlines()) == sorted(logs[1].splitlines())


@pytest.mark.slow
def test_warm_workers_draw_their_own_random_numbers_and_can_spawn(restart, tmp_path):
    before = """
        import multiprocessing, os, random, sys, plain, numpy.random, torch
        def square(x): return x * x, plain.PID == os.getpid()
        if __name__ != "__main__": os.environ["CONVOY_GENERATION"] = "child"
    """
    draws = "random.random(), numpy.random.rand(), torch.rand(1).item()"
    after = f"""
        import json
        if __name__ == "__main__":
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                child = pool.apply(square, [3])
            key = multiprocessing.current_process().authkey.hex()
            result = [child, torch.get_num_threads(), {draws}, key]
            json.dump(result, open("result." + os.environ["RANK"], "w"))
    """
    job = restart(before, after, "--nproc=2")
    assert "leaves out torch" not in job.err
    assert [e["workers"] for e in events(tmp_path / "log", "recovery")] == ["warm"]
    first, second = results(tmp_path)
    assert first[:2] == second[:2] == [[9, True], max(1, len(os.sched_getaffinity(0)) // 2)]
    assert all(a != b for a, b in zip(first[2:], second[2:], strict=True))


UNFIT = {
    "reads": ("RANK = os.getenv('RANK')", "its import reads RANK"),
    "asks": ("IS_JOINER = 'CONVOY_JOINER' in os.environ", "its import reads CONVOY_JOINER"),
    "native": (
        "import ctypes\nlibc = ctypes.CDLL(None)\nlibc.getenv.restype = ctypes.c_char_p\n"
        "RANK = libc.getenv(b'LOCAL_RANK')",
        "its native code reads LOCAL_RANK",
    ),
    "copies": ("ALL = dict(os.environ)", "its import keeps a copy of the environment"),
    "sets": ("os.environ['MASTER_PORT'] = '1'", "its import sets MASTER_PORT"),
    "threads": (
        "import threading\nthreading.Thread(target=threading.Event().wait, daemon=True).start()",
        "its import starts a thread",
    ),
    "opens": ("DEVICE = open('/dev/full', 'rb')", "its import opens /dev/full"),
    "seeds": ("import random\nrandom.seed(1)", "its import seeds or uses the generator of random"),
    "draws": (
        "import numpy.random\nnumpy.random.rand()",
        "its import seeds or uses the generator of numpy.random",
    ),
    "temporary": (
        "import tempfile\nFOLDER = tempfile.TemporaryDirectory(dir='.')",
        "its import keeps a temporary directory",
    ),
    "locks": (
        "open(name := f'lock.{PID}', 'x').close()\ntry:\n    os.getenv('WORLD_SIZE')\n"
        "    import colorsys\nfinally:\n    os.unlink(name)",
        "its import reads WORLD_SIZE",
    ),
    "raises": (
        "import sys\nassert sys.orig_argv[2] != '-c', 'no'",
        "its import raised AssertionError: no",
    ),
    "dies": ("import sys\nif sys.orig_argv[2] == '-c': os.abort()", "its import ends the process"),
}


def test_unfit_libraries_and_those_that_import_them_are_left_out_with_the_reason(restart, tmp_path):
    harmless = """
        import subprocess
        OWN = {name: value for name, value in os.environ.items() if name.startswith("OWN_")}
        subprocess.run(["true"], env=os.environ.copy())
        subprocess.run(["true"])
        os.environ["SET_BY_A_LIBRARY"] = os.environ["OMP_NUM_THREADS"]
    """
    sources = {name: source for name, (source, _) in UNFIT.items()}
    env = install(tmp_path, outer="import inner, reads", inner="", scans=harmless, **sources)
    (tmp_path / "own.py").write_text(MARK)
    names = "outer", "inner", *UNFIT, "own", "scans", "plain"
    check = "assert reads.RANK == os.environ['RANK'] and os.environ['SET_BY_A_LIBRARY']"
    job = restart(
        f"import {', '.join(names)}", f"{check}\n{warmth_of(*names)}", "--nproc=2", env=env
    )
    assert results(tmp_path) == [["inner", "scans", "plain"]] * 2
    for name, (_, reason) in UNFIT.items():
        assert f"leaves out {name}{', and so outer' * (name == 'reads')}: {reason}" in job.err
    assert "leaves out the user's own modules: own" in job.err
    assert list(tmp_path.glob("lock.*")) == []


def test_an_import_that_a_worker_has_not_finished_is_not_begun(run, tmp_path):
    """As when an installed module trains at its import, or one rank waits for another."""
    trains = "open('runs', 'a').write('x')\nimport plain, by_rank\nos._exit(1)"
    env = install(tmp_path, trains=trains, by_rank="SEEN = os.getenv('CACHE')")
    (tmp_path / "train.py").write_text(
        "import os, signal, plain\n"
        "os.environ['CACHE'] = os.environ['RANK']\n"
        "if os.environ['CONVOY_GENERATION'] == '1':\n"
        "    __import__('trains') if os.environ['RANK'] == '0' else signal.pause()\n"
        "import by_rank\n"
        "assert by_rank.SEEN == os.environ['RANK']"
    )
    run("--nproc=2", "--max-restarts=1", "train.py", env=env)
    assert (tmp_path / "runs").read_text() == "x"


def test_libraries_see_the_variables_that_the_script_sets_before_it_imports_them(restart, tmp_path):
    env = install(tmp_path, common="SEEN = os.getenv('A')", by_rank="SEEN = os.getenv('B')")
    before = """
        import os
        at_start = os.getenv("A")
        os.environ.update(A="chosen", B=f"cache{os.environ['RANK']}")
        import common, by_rank
    """
    after = report("[at_start, common.SEEN, common.PID != os.getpid(), by_rank.SEEN]")
    restart(before, after, "--nproc=2", env=env)
    assert results(tmp_path) == [[None, "chosen", True, f"cache{rank}"] for rank in (0, 1)]


def test_the_users_modules_are_read_anew_and_win_over_libraries(restart, tmp_path):
    env = install(tmp_path, uses_hidden="import hidden", hidden="OWNER = 'library'")
    (tmp_path / "code").mkdir()
    (tmp_path / "code/hidden.py").write_text("OWNER = 'user'")
    before = """
        import sys
        sys.dont_write_bytecode = True
        sys.path.insert(0, "code")
        import uses_hidden, plain
        open("code/hidden.py", "w").write("OWNER = 'user, edited'")
    """
    restart(before, report("[uses_hidden.hidden.OWNER, plain.PID != os.getpid()]"), env=env)
    assert results(tmp_path) == [["user, edited", True]]


def test_a_file_that_has_the_name_of_a_loaded_module_makes_the_start_cold(restart, tmp_path):
    (tmp_path / "select.py").write_text("OWNER = 'user'")
    (tmp_path / "ast.py").write_text("OWNER = 'user'")
    job = restart("import plain", "import ast\n" + report("[ast.OWNER, plain.PID == os.getpid()]"))
    assert results(tmp_path) == [["user", True]]
    assert "a worker starts cold" in job.err


def test_the_interpreters_own_sitecustomize_still_runs(restart, tmp_path):
    env = install(tmp_path, sitecustomize="")
    check = "import os, sys\nassert sys.modules['sitecustomize'].PID\nimport plain"
    job = restart(check, warmth_of("plain"), env=env)
    assert results(tmp_path) == [["plain"]]
    assert "Error" not in (tmp_path / "log/workerlog.0").read_text() + job.out


def test_preload_adds_a_module_and_warns_of_one_that_is_missing(restart, tmp_path):
    env = install(tmp_path, later="")
    job = restart("", "import later\n" + warmth_of("later"), "--preload=later,absent", env=env)
    assert results(tmp_path) == [["later"]]
    assert "warning: the fork server leaves out absent: its import raised" in job.err


WAITS = """
import os, signal, plain
print("pid", os.getpid(), "warm" if plain.PID != os.getpid() else "cold", "end")
signal.pause()
"""


def start_waiting(launch, tmp_path):
    """Returns the job, its worker, and the fork server once that has imported the library."""
    (tmp_path / "train.py").write_text(WAITS)
    job = launch("--max-restarts=5", "--log-level=debug", "train.py", env=install(tmp_path))
    worker = int(job.wait_for("cold end").wait_for("has imported").out.split()[-3])
    children = Path(f"/proc/{job.reaper}/task/{job.reaper}/children")
    others = wait_until(lambda: len(pids := children.read_text().split()) == 2 and pids)
    (server,) = set(map(int, others)) - {worker}
    return job, worker, server


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "stopped"])
def test_without_a_working_fork_server_workers_start_cold(launch, tmp_path, fault):
    job, worker, server = start_waiting(launch, tmp_path)
    os.kill(server, fault)
    os.kill(worker, signal.SIGKILL)
    wait_until(lambda: job.out.count("cold end") == 2)
    assert "warning: workers will start cold" in job.err


def test_the_fork_server_outlives_signals_to_the_workers_but_not_the_launcher(launch, tmp_path):
    job, _, server = start_waiting(launch, tmp_path)
    os.kill(server, signal.SIGTERM)
    for count in (1, 2):
        job.signal(signal.SIGUSR1)
        wait_until(lambda count=count: job.out.count("warm end") == count)
    worker = int(job.out.split()[-3])
    job.signal(signal.SIGKILL).finish(-signal.SIGKILL)
    wait_until(lambda: not is_alive(server) and not is_alive(worker))
