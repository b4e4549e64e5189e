"""How `hadoop fs` is run. Scripts stand in for it where it must misbehave."""

import os
import signal

import pytest
from launching import is_alive, wait_until
from storage_places import MIB, Place, error_of, on, output_of

ROW = "-rw-r--r--+  3 me Domain Users  12 2024-01-02 03:04 hdfs://n:90/dir/a 2024-01-02 03:04 b"
MISSING = """echo "ls: \\`/dir': No such file or directory" >&2"""


@pytest.fixture
def scripted(tmp_path):
    def install(body, **variables):
        script = tmp_path / "bin/hadoop"
        script.parent.mkdir(exist_ok=True)
        script.write_text(f'#!/bin/bash\ncd "{tmp_path}"\nprintf . >>starts\n{body}\n')
        script.chmod(0o755)
        return Place("hdfs", "hdfs:///dir", {"HADOOP_HOME": str(tmp_path), **variables})

    return install


def test_paddles_variables_choose_the_program_and_its_options(scripted, tmp_path):
    def arguments(place):
        place("mkdir", "$x*")
        return (tmp_path / "arguments").read_text().splitlines()

    plain = scripted('printf "%s\\n" "$@" >arguments', PADDLE_EDL_HDFS_NAME="")
    assert arguments(plain) == ["fs", "-mkdir", "-p", "hdfs:///dir/$x\\*"]
    on_path = plain.having("hdfs:-rel", HADOOP_HOME="", PATH=str(tmp_path / "bin"))
    assert arguments(on_path)[-1] == "./-rel/$x\\*"
    paddle = plain.having(
        HADOOP_HOME="/nowhere",
        PADDLE_EDL_HDFS_HOME=str(tmp_path),
        PADDLE_EDL_HDFS_NAME="afs://node",
        PADDLE_EDL_HDFS_UGI="me,word",
    )
    options = ["-Dfs.default.name=afs://node", "-Dhadoop.job.ugi=me,word"]
    assert arguments(paddle) == ["fs", *options, "-mkdir", "-p", "/dir/$x\\*"]


def test_a_listing_is_read_past_chatter_and_a_passing_fault(scripted):
    place = scripted(f"""
        echo "WARN util.NativeCodeLoader: no library"; echo "Found 1 items"; echo "{ROW}"
        [[ $(<starts) == . ]] || exit 0
        echo "ls: Operation category READ is not supported in state standby" >&2; exit 1""")
    assert place.lines("list", ".") == ["a 2024-01-02 03:04 b 12"]


@pytest.mark.parametrize(
    ("body", "complaint", "starts"),
    [
        (f"{MISSING}; exit 134", "aborted (exit code 134)", 2),
        ("ulimit -c 0; kill -ABRT $$", "aborted (exit code 134)", 2),
        ("echo 'hadoop: java: No such file or directory' >&2; exit 1", "java: No such file", 1),
        ("echo 'ls: Permission denied for me,hidden' >&2; exit 1", "denied for me,***", 1),
        ("exit 0", "printed no row", 1),
    ],
)
def test_a_broken_hadoop_is_no_missing_file(scripted, tmp_path, body, complaint, starts):
    assert complaint in scripted(body, PADDLE_EDL_HDFS_UGI="me,hidden").error("stat", ".")
    assert len((tmp_path / "starts").read_text()) == starts


def test_a_read_that_is_cut_short_resumes_without_repeating_bytes(scripted):
    place = scripted("""
        printf 01234
        [[ $(<starts) == . ]] && { echo "cat: Could not obtain block" >&2; exit 1; }
        printf 56789""")
    assert place("read", "file", 2, 6) == b"234567"


@pytest.mark.parametrize("ending", ["timeout", "interrupt"])
def test_nothing_is_left_running(scripted, tmp_path, ending):
    place = scripted("sleep 600 & echo $$ $! >.pids; mv .pids pids; wait")
    caller = place.having(CONVOY_STORAGE_TIMEOUT=("2" if ending == "timeout" else "600")).start(
        "stat", "."
    )
    wait_until((tmp_path / "pids").exists)
    if ending == "interrupt":
        caller.send_signal(signal.SIGINT)
    assert ("made no progress" if ending == "timeout" else "interrupted") in error_of(caller)
    pids = (tmp_path / "pids").read_text().split()
    wait_until(lambda: not any(map(is_alive, pids)))


def test_hadoop_has_its_own_group_and_default_signals(scripted, tmp_path):
    place = scripted("cat /proc/self/status >status; wc -c >size")
    writer = place.start("write", "file", 3 * MIB)
    output_of(writer)
    status = dict(line.split(":", 1) for line in (tmp_path / "status").read_text().splitlines())
    assert int(status["SigBlk"], 16) == 0
    assert not int(status["SigIgn"], 16) & 1 << (signal.SIGHUP - 1)
    assert int(status["NSpgid"].split()[-1]) != os.getpgrp()
    assert int((tmp_path / "size").read_text()) == 3 * MIB


@on("hdfs")
def test_a_checkpoints_calls_start_few_jvms_in_the_users_home(place, hdfs):
    name = place.url.rpartition("/")[2]
    relative = place.having(f"hdfs:./{name}")
    absolute = place.having(f"hdfs:///user/{hdfs.user}/{name}")

    def counted(starts, where, *arguments):
        before = hdfs.starts()
        output = where(*arguments)
        assert hdfs.starts() - before == starts
        return output.decode()

    assert counted(1, relative, "tree", ".") == ""
    counted(1, relative, "write", "step/data", 4)
    assert counted(2, relative, "publish", "step/manifest", "{}") == "true"
    for spelling in (relative, absolute):
        assert counted(1, spelling, "tree", ".") == "step/\nstep/data 4\nstep/manifest 2\n"
    assert counted(1, absolute, "read", "step/manifest") == "{}"
    counted(1, relative, "remove", "step/data", "step/manifest")
    counted(1, relative, "remove_if_empty", "step", ".")
    assert place.having(hdfs.web_url(f"user/{hdfs.user}"))("stat", name) == b""
