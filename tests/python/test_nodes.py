"""Jobs of several launchers on the embedded store."""

import contextlib
import os
import re
import signal
import socket
from pathlib import Path

import pytest
from launching import DUMP, SCRIPTS, column, dumps, free_port

STAY = ["/bin/sh", "-c", "echo up; until [ -f go ]; do sleep 0.02; done"]


@pytest.fixture
def port():
    return free_port()


@pytest.fixture
def node(launch, port):
    def start(*arguments, nodes=2, **options):
        return launch(f"--nnodes={nodes}", f"--master=127.0.0.1:{port}", *arguments, **options)

    return start


def report_of(launcher):
    return launcher.err[launcher.err.index("convoy: the job failed") :]


def listening_addresses(pid):
    sockets = {os.readlink(fd) for fd in Path(f"/proc/{pid}/fd").iterdir()}
    rows = [
        line.split()
        for table in ("tcp", "tcp6")
        for line in Path(f"/proc/net/{table}").read_text().splitlines()
    ]
    return [row[1] for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in sockets]


def test_nodes_start_in_any_order_differ_in_size_and_get_the_ranks_they_ask_for(node, tmp_path):
    last = node("--node-rank=2", "--nproc=1", "--rdzv-conf=is_host=0", *DUMP, nodes=3)
    last.wait_for("waiting for the store")
    host = node("--rank=1", "--nproc=3", *DUMP, nodes=3).wait_for(
        "waiting for 1 more node (2 of 3 ready)"
    )
    for launcher in (node("--nproc=2", *DUMP, nodes=3), host, last):
        launcher.finish()
    workers = dumps(tmp_path)
    assert column(workers, "RANK") == list("012345")
    assert column(workers, "GROUP_RANK") == list("001112")
    assert column(workers, "LOCAL_WORLD_SIZE") == list("223331")
    assert len(set(column(workers, "MASTER_PORT"))) == 1


def test_torchruns_ways_to_name_the_master(launch, tmp_path, port):
    static = ["--master-addr=localhost", f"--master-port={port}", "--node-rank=1"]
    dynamic = ["--rdzv-backend=c10d", f"--rdzv-endpoint=localhost:{port}"]
    for launcher in [launch("--nnodes=2", *flags, *DUMP) for flags in (static, dynamic)]:
        launcher.finish()
    assert column(dumps(tmp_path), "WORLD_SIZE") == ["2", "2"]


def test_ips_need_no_master(launch, tmp_path, port):
    flags = ["--ips=127.0.0.2,127.0.0.3", f"--start_port={port + 1}", "--nproc=2"]
    for launcher in [launch(*flags, f"--host=127.0.0.{last}", *DUMP) for last in (3, 2)]:
        launcher.finish()
    endpoints = [f"127.0.0.{last}:{port + 1 + i}" for last in (2, 3) for i in (0, 1)]
    assert column(dumps(tmp_path), "PADDLE_CURRENT_ENDPOINT") == endpoints
    assert column(dumps(tmp_path), "PADDLE_MASTER") == [endpoints[0]] * 4


def test_without_a_master_the_first_node_invites_the_others(launch):
    first = launch("--nnodes=2", "--host=127.0.0.1", "true").wait_for("--master")
    launch("--nnodes=2", *re.search(r"--master \S+", first.err)[0].split(), "true").finish()
    first.finish()


def test_every_node_prints_the_same_cause_and_exits_with_its_code(node):
    launchers = [node(f"--rank={rank}", SCRIPTS / "fail_on_rank.py", "stock", 1) for rank in (0, 1)]
    first, second = (report_of(launcher.finish(42)) for launcher in launchers)
    assert first == second
    assert re.match(
        r"convoy: the job failed: rank 1 on \S+ \(node 1, 127.0.0.1\) exited with code 42", first
    )


def test_restarts_are_counted_for_the_whole_job(node):
    script = "[ $((CONVOY_GENERATION % 2)) = $RANK ] && exit 5; exec sleep 600"
    for launcher in [node("--max-restarts=3", "/bin/sh", "-c", script) for _ in range(2)]:
        assert re.findall(r"restart (\d) of 3: rank (\d)", launcher.finish(5).err) == [
            ("1", "1"),
            ("2", "0"),
            ("3", "1"),
        ]


def test_a_node_that_finishes_early_shares_a_later_failure(node, tmp_path):
    early = node("--rank=0", "true")
    late = node("--rank=1", "/bin/sh", "-c", STAY[2] + "; exit 4").wait_for("up")
    (tmp_path / "go").touch()
    assert report_of(early.finish(4)) == report_of(late.finish(4))


@pytest.mark.parametrize("victim", [0, 1], ids=["the store's host", "another node"])
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_a_fixed_job_ends_when_a_node_does(node, victim, number):
    launchers = [node(f"--rdzv-conf=is_host={int(rank == 0)}", *STAY) for rank in (0, 1)]
    for launcher in launchers:
        launcher.wait_for("up")
    launchers[victim].signal(number)
    survivor = launchers[1 - victim].finish(143 if number == signal.SIGTERM else 1)
    assert re.search("was lost| left|hosted the store has ended", survivor.err)


def test_waiting_for_nodes_has_a_deadline(node):
    launchers = [node("--join-timeout=1.5", "true", nodes=4) for _ in range(2)]
    for launcher in launchers:
        assert "gave up after 1.5 s of waiting for" in launcher.finish(1).err


def test_waiting_for_the_store_has_a_deadline(node, port):
    launcher = node("--rdzv-conf=is_host=false,join_timeout=0.2", "true").finish(1)
    assert f"waiting for the store at 127.0.0.1:{port}: nothing listens there" in launcher.err


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--job-id=other", "job id 'other', but the job has 'default'"),
        ("--nnodes=3", "node count '3', but the job has '2'"),
        ("--run_mode=ps", "mode 'ps', but the job has 'collective'"),
    ],
)
def test_a_node_that_disagrees_is_told_both_values_and_the_job_goes_on(node, flag, message):
    host = node("true").wait_for("waiting for 1 more node")
    assert message in node(flag, "true").finish(2).err
    node("true").finish()
    assert message in host.finish().err


def test_two_nodes_that_ask_for_one_rank_are_told(node):
    for launcher in [node("--node-rank=0", "true") for _ in range(2)]:
        launcher.wait_for("both ask for node rank 0")


def test_only_nodes_with_the_token_join(node, tmp_path):
    (tmp_path / "token").write_text("open sesame\r\n", encoding="utf-8-sig")
    host = node("true", env={"CONVOY_TOKEN": "open sesame"}).wait_for("waiting for")
    assert "the tokens differ" in node("true", env={"CONVOY_TOKEN": "wrong"}).finish(1).err
    assert "this side has none" in node("true").finish(1).err
    node("--token-file=token", "true").finish()
    assert "turned away a node at 127.0.0.1" in host.finish().err


def test_a_launcher_listens_only_where_it_must(launch, node, port):
    assert listening_addresses(launch("--nproc=2", *STAY).wait_for("up").process.pid) == []
    host = node(*STAY).wait_for("waiting for")
    other = node(*STAY).wait_for("up")
    assert listening_addresses(host.process.pid) == [f"0100007F:{port:04X}"]
    assert listening_addresses(other.process.pid) == []


def test_bad_clients_are_dropped_and_the_job_goes_on(node, port, tmp_path):
    launchers = [node(*STAY), node(*STAY)]
    launchers[0].wait_for("up")
    greeting = b"CONVOY\x01\x00" + bytes(32) + bytes(4)
    for sent in [
        b"GET / HTTP/1.1\r\n\r\n",
        greeting + b"\x7f\xff\xff\xff",
        greeting + b"\0\0\0\x01x",
        b"",
    ]:
        with (
            socket.create_connection(("127.0.0.1", port), timeout=60) as client,
            contextlib.suppress(ConnectionResetError),
        ):
            client.sendall(sent)
            while client.recv(4096):
                pass
    (tmp_path / "go").touch()
    for launcher in launchers:
        assert "generation 2" not in launcher.finish().err
