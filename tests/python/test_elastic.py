"""Nodes come and go, on either store."""

import signal

import pytest
from elastic import ElasticJob, starts
from etcd import Etcd
from launching import free_port, wait_until


@pytest.fixture
def etcd(tmp_path):
    with Etcd(tmp_path) as cluster:
        yield cluster


@pytest.fixture(params=["embedded", "etcd"])
def job(request, launch, tmp_path):
    """Makes a job. Its first node hosts the embedded store."""
    on_etcd = request.param == "etcd"
    master = (
        request.getfixturevalue("etcd").master if on_etcd else f"--master=127.0.0.1:{free_port()}"
    )

    def make(nodes, *flags):
        made = ElasticJob(
            launch,
            tmp_path,
            [master, "--job-id=a/b"],
            f"--nnodes={nodes}",
            "--lease-time=3",
            *flags,
        )
        first = made.add("--host=127.0.0.1", "--node-rank=0")
        wait_until(lambda: made.call("status").returncode == 0)
        return made, first

    return make


def test_a_job_grows_shrinks_and_keeps_ranks_stable_without_using_restarts(job):
    job, a = job("2:4", "--elastic_timeout=0.2", "--max-restarts=0")
    b = job.add("--host=127.0.0.2")
    assert job.runs_on(a, b) == (1, [0, 1])
    c = job.add("--host=127.0.0.3")
    assert job.runs_on(a, b, c)[1] == [0, 1, 2]
    d = job.add("--host=127.0.0.4")
    generation, ranks = job.runs_on(a, b, c, d)
    assert ranks == [0, 1, 2, 3]

    b.signal(signal.SIGKILL)
    assert job.runs_on(a, c, d, after=generation)[1] == [0, 2, 1]
    _, _, restarts, nodes, endpoints = starts(a)[-1]
    assert (restarts, nodes) == ("0", "127.0.0.1,127.0.0.4,127.0.0.3")
    assert [endpoint.split(":")[0] for endpoint in endpoints.split(",")] == nodes.split(",")

    d.signal(signal.SIGTERM).finish(143)
    assert job.runs_on(a, c, after=generation)[1] == [0, 1]
    assert "left" in job.status()["reason"]
    job.finish(a, c)


def test_a_range_waits_to_settle_unless_it_is_full_or_as_large_as_before(job):
    job, a = job("1:3", "--elastic_timeout=9999")
    b = job.add().wait_for("2 nodes ready; starting unless more join within 9999 s")
    c = job.add()
    ranks = job.runs_on(a, b, c)[1]
    b.signal(signal.SIGKILL)
    a.wait_for("was lost")
    assert job.runs_on(a, job.add(), c, after=1) == (2, ranks)


def test_a_list_of_ips_is_the_first_roster(job):
    job, a = job("1:3", "--elastic_timeout=9999", "--ips=127.0.0.1,127.0.0.2")
    assert job.runs_on(a, job.add("--host=127.0.0.2")) == (1, [0, 1])


def test_a_spare_waits_and_then_takes_the_lost_rank(job):
    job, a = job("2", "--elastic_level=0")
    b = job.add()
    job.runs_on(a, b)
    spare = job.add().wait_for("waiting as a spare")
    last = job.add().wait_for("waiting as a spare").signal(signal.SIGTERM).finish(143)
    b.signal(signal.SIGKILL)
    assert job.runs_on(a, spare, after=1) == (2, [0, 1])
    job.finish(a, spare, job.add().wait_for("waiting as a spare"))
    assert starts(last) == []


@pytest.mark.slow
def test_below_the_minimum_the_job_waits_says_so_and_gives_up(job):
    job, a = job("2:3", "--elastic_timeout=0", "--join-timeout=5")
    b = job.add()
    job.runs_on(a, b)
    b.signal(signal.SIGTERM)
    assert (
        "gave up after 5 s of waiting for 1 more node"
        in a.wait_for("waiting for 1 more node (1 of 2").finish(1).err
    )


def test_failed_workers_restart_three_times_and_102_is_free(job):
    job, a = job("1:2", "--elastic_timeout=9999")
    b = job.add()
    for generation, code in enumerate([7, 102, 7, 7, 9]):
        job.runs_on(a, b, after=generation)
        job.fail(generation % 2, code)
    assert [start[2] for start in starts(b.finish(9))] == list("01123")
    assert "the job failed after 3 restarts" in a.finish(9).err


def test_a_node_that_has_finished_and_left_is_no_loss(job, tmp_path):
    job, a = job("1:2", "--elastic_timeout=9999")
    b = job.add()
    job.runs_on(a, b)
    (tmp_path / "finish.1").touch()
    wait_until(lambda: job.status()["nodes"][1]["status"] == "done")
    b.signal(signal.SIGTERM).finish(143)
    job.finish(a)
    assert len(starts(a)) == 1


def test_an_unhealthy_node_stays_out_until_it_passes(job, tmp_path):
    job, a = job("1:2", "--elastic_timeout=0", "--elastic_pre_hook=echo hook; false")
    job.runs_on(a)
    b = job.add("--health-check=test -f mended || { echo GPU 3 is off the bus; exit 4; }")
    b.wait_for("stays out of the job: its health check ended with code 4: GPU 3 is off the bus")
    wait_until(
        lambda: [node["status"] for node in job.status()["nodes"]] == ["running", "unhealthy"]
    )
    (tmp_path / "mended").touch()
    assert job.runs_on(a, b) == (2, [0, 1])
    assert a.out.count("[pre-hook] hook") == 2


def test_a_health_check_that_hangs_has_failed(launch):
    launch("--health-check=sleep 600", "--health-check-timeout=0.1", "true").wait_for(
        "did not end within 0.1 s"
    )


def test_status_scale_drain_and_stop(job):
    job, a = job("1:3", "--elastic_timeout=0.2")
    b = job.add("--host=127.0.0.2")
    job.runs_on(a, b)
    c = job.add("--host=127.0.0.3")
    generation, _ = job.runs_on(a, b, c)
    status = job.status()
    assert (status["job_id"], status["phase"], status["generation"]) == (
        "a/b",
        "running",
        generation,
    )
    assert [(node["rank"], node["address"]) for node in status["nodes"]] == [
        (r, f"127.0.0.{r + 1}") for r in range(3)
    ]
    assert "last change: 1 node joined" in job.call("status").stdout

    assert job.call("scale", "1:2").returncode == 0
    generation, _ = job.runs_on(a, b, after=generation)
    wait_until(lambda: job.status()["nodes"][2]["status"] == "spare")
    assert "fits the nodes" in job.call("drain", status["nodes"][0]["host"]).stderr
    assert "has no node '7'" in job.call("drain", "7").stderr
    assert job.call("drain", "127.0.0.2").returncode == 0
    assert "was drained" in b.finish(0).err
    assert job.runs_on(a, c, after=generation)[1] == [0, 1]
    assert job.call("stop").returncode == 0
    assert all("stopped by `convoy stop`" in launcher.finish(0).err for launcher in (a, c))
    assert job.call("status", "--join-timeout=0.2").returncode == 1


def test_the_job_goes_on_when_node_0_is_drained(job):
    job, a = job("1:2", "--elastic_timeout=0.2")
    b = job.add()
    generation, _ = job.runs_on(a, b)
    assert job.call("drain", "0").returncode == 0
    job.runs_on(b, after=generation)
    job.finish(a, b)


@pytest.fixture
def embedded(launch, tmp_path):
    job = ElasticJob(
        launch,
        tmp_path,
        [f"--master=127.0.0.1:{free_port()}"],
        "--nnodes=2:3",
        "--lease-time=2",
        "--elastic_timeout=9999",
    )
    host = job.add("--rdzv-conf=is_host=1", "--node-rank=1")
    others = [job.add("--rdzv-conf=is_host=0", f"--node-rank={rank}") for rank in (0, 2)]
    job.runs_on(host, *others)
    return job, host, others


def test_the_embedded_store_goes_on_once_its_host_is_started_again(embedded):
    job, host, others = embedded
    job.fail(0, 1)
    job.runs_on(host, *others, after=1)
    host.signal(signal.SIGKILL).finish(-9)
    others[0].wait_for("the workers go on without the store")
    host = job.add()
    assert job.runs_on(others[0], host, others[1], after=2) == (3, [0, 1, 2])
    assert starts(host)[0][2] == "1"
    job.finish(host, *others)


@pytest.mark.parametrize("flags", [[], ["--rdzv-conf=is_host=1"]], ids=["by itself", "told to"])
def test_a_replacement_that_starts_before_the_host_has_gone_hosts_the_store(embedded, flags):
    job, host, others = embedded
    replacement = job.add(*flags).wait_for("waiting as a spare")
    host.signal(signal.SIGKILL).finish(-9)
    job.runs_on(replacement, *others, after=1)
    assert "this launcher hosts the store now" in replacement.err
    job.finish(replacement, *others)


def test_a_pause_of_the_embedded_store_restarts_nothing(embedded):
    job, host, others = embedded
    host.signal(signal.SIGSTOP)
    for launcher in others:
        launcher.wait_for("the workers go on without the store")
    host.signal(signal.SIGCONT)
    for launcher in others:
        launcher.wait_for("the store is back")
    job.finish(host, *others)
    assert [len(starts(launcher)) for launcher in (host, *others)] == [1, 1, 1]


def test_a_spare_is_checked_again_before_it_is_seated(job, tmp_path):
    job, a = job("1:2", "--elastic_timeout=0")
    b = job.add()
    generation, _ = job.runs_on(a, b)
    spare = job.add("--health-check=test ! -f broken")
    wait_until(lambda: job.status()["nodes"][-1]["status"] == "spare")
    (tmp_path / "broken").touch()
    b.signal(signal.SIGTERM)
    job.runs_on(a, after=generation)
    assert starts(spare.wait_for("stays out of the job")) == []
