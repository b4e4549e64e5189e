"""What is particular to jobs on etcd."""

import signal
import subprocess

import pytest
from elastic import ElasticJob, starts
from etcd import Etcd
from launching import DUMP, column, dumps, is_alive, provided, wait_until


@pytest.fixture(params=["debian", pytest.param("current", marks=pytest.mark.slow)])
def program(request):
    return "etcd" if request.param == "debian" else provided("CONVOY_TEST_NEW_ETCD")


@pytest.fixture
def etcd(tmp_path, program):
    with Etcd(tmp_path, program) as cluster:
        yield cluster


def test_keys_are_cleaned_up_and_a_job_id_can_be_used_again(etcd, launch, tmp_path):
    job = ElasticJob(launch, tmp_path, [etcd.master], "--lease-time=2")
    for nodes in (2, 1):
        launchers = [job.add(f"--nnodes={nodes}") for _ in range(nodes)]
        assert job.runs_on(*launchers)[0] == 1
        job.finish(*launchers)
        assert etcd.keys() == []

    killed = job.add("--nnodes=1")
    job.runs_on(killed)
    job.fail(0, 1)
    job.runs_on(killed, after=1)
    killed.kill_with_reaper()
    launchers = [job.add("--nnodes=2") for _ in range(2)]
    job.runs_on(*launchers)
    assert starts(launchers[0])[0][2] == "0"
    for launcher in launchers:
        launcher.signal(signal.SIGTERM)
    for launcher in launchers:
        launcher.finish(143)
    assert etcd.keys() == []


def test_a_command_leaves_no_lease_behind(etcd, launch, tmp_path):
    job = ElasticJob(launch, tmp_path, [etcd.master])
    launcher = job.add("--nnodes=1")
    job.runs_on(launcher)
    assert job.call("stop", "--join-timeout=600").returncode == 0
    launcher.process.wait(60)
    assert etcd.control("lease", "list").stdout.splitlines()[1:] == []


@pytest.mark.parametrize("victim", [0, 1], ids=["leader", "other"])
def test_the_others_need_not_wait_for_the_lease_of_a_killed_launcher(
    etcd, launch, tmp_path, victim
):
    flags = ["--nnodes=1:2", "--elastic-timeout=0", "--lease-time=3600"]
    job = ElasticJob(launch, tmp_path, [etcd.master], *flags)
    launchers = [job.add()]
    job.runs_on(*launchers)
    launchers.append(job.add())
    generation, _ = job.runs_on(*launchers)
    launchers.pop(victim).signal(signal.SIGKILL)
    assert job.runs_on(*launchers, after=generation)[1] == [0]
    job.finish(*launchers)
    assert etcd.keys() == []


def test_a_node_that_dies_whole_is_lost_when_its_lease_ends(etcd, launch, tmp_path):
    flags = ["--nnodes=1:2", "--elastic-timeout=0", "--lease-time=2"]
    job = ElasticJob(launch, tmp_path, [etcd.master], *flags)
    killed, survivor = job.add(), job.add()
    generation, _ = job.runs_on(killed, survivor)
    killed.kill_with_reaper()
    assert job.runs_on(survivor, after=generation)[1] == [0]
    job.finish(survivor)


def test_a_reaper_that_cannot_reach_etcd_ends_all_the_same(etcd, launch, tmp_path):
    job = ElasticJob(launch, tmp_path, [etcd.master], "--lease-time=2")
    launcher = job.add()
    job.runs_on(launcher)
    reaper = launcher.reaper
    etcd.members[0].send_signal(signal.SIGSTOP)
    launcher.signal(signal.SIGKILL)
    wait_until(lambda: not is_alive(reaper))


@pytest.mark.parametrize("outage", ["pause", "restart"])
def test_workers_train_through_an_outage(etcd, launch, tmp_path, outage):
    job = ElasticJob(launch, tmp_path, [etcd.master], "--nnodes=2", "--lease-time=3")
    launchers = [job.add(), job.add()]
    job.runs_on(*launchers)
    etcd.members[0].send_signal(signal.SIGSTOP) if outage == "pause" else etcd.kill(0)
    for launcher in launchers:
        launcher.wait_for("the workers go on without etcd")
    etcd.members[0].send_signal(signal.SIGCONT) if outage == "pause" else etcd.start(0)
    for launcher in launchers:
        launcher.wait_for("the store is back")
    job.finish(*launchers)
    assert [len(starts(launcher)) for launcher in launchers] == [1, 1]


def test_torchruns_and_paddles_ways_to_name_etcd(etcd, launch, tmp_path):
    address = etcd.endpoints[0]
    paddle = {
        "PADDLE_ELASTIC_SERVER": address,
        "PADDLE_ELASTIC_JOB_ID": "j",
        "PADDLE_ELASTIC_NP": "4",
        "PADDLE_ELASTIC_TTL": "5",
    }
    launchers = [
        launch(*DUMP, env=paddle),
        launch(f"--elastic_server={address}", "--job_id=j", "--np=4", *DUMP),
    ]
    for backend in ("etcd", "etcd-v2"):
        launchers.append(
            launch(
                f"--rdzv-backend={backend}",
                f"--rdzv-endpoint={address}",
                "--rdzv-id=j",
                "--nnodes=4",
                *DUMP,
            )
        )
    for launcher in launchers:
        launcher.finish()
    assert column(dumps(tmp_path), "RANK") == list("0123")


def test_under_elastic_server_a_failed_node_exits_101_and_the_others_wait_for_it(
    etcd, launch, tmp_path
):
    job = ElasticJob(launch, tmp_path, [f"--elastic_server={etcd.endpoints[0]}"], "--np=2")
    a, b = job.add("--rank=0"), job.add("--rank=1")
    job.runs_on(a, b)
    job.fail(1, 5)
    assert "exited with code 5" in b.finish(101).err
    b = job.add()
    assert job.runs_on(a, b, after=1) == (2, [0, 1])
    job.finish(a, b)


def test_a_user_and_a_password(etcd, run, tmp_path):
    etcd.control("user", "add", "root:root")
    etcd.control("user", "add", "trainer:pass word")
    etcd.control("role", "add", "jobs")
    etcd.control("role", "grant-permission", "jobs", "--prefix", "readwrite", "/convoy/mine/")
    etcd.control("user", "grant-role", "trainer", "jobs")
    (tmp_path / "password").write_text("pass word\n")
    flags = [etcd.master, "--etcd-user=trainer", "--job-id=mine"]
    run(*flags, "--etcd-password-file=password", "true")  # Before etcd asks for it.
    etcd.control("auth", "enable")
    run(*flags, "--etcd-password-file=password", "true")
    right, wrong = {"CONVOY_ETCD_PASSWORD": "pass word"}, {"CONVOY_ETCD_PASSWORD": "other"}
    assert "invalid user ID or password" in run(*flags, "true", env=wrong, code=1).err
    assert "permission denied" in run(*flags, "--job-id=theirs", "true", env=right, code=1).err
    assert "needs a user and a password" in run(etcd.master, "true", code=1).err


def test_a_login_is_renewed_when_etcd_has_forgotten_it(etcd, launch, tmp_path):
    etcd.control("user", "add", "root:secret")
    etcd.control("auth", "enable")
    (tmp_path / "password").write_text("secret")
    job = ElasticJob(
        launch,
        tmp_path,
        [etcd.master, "--etcd-user=root", f"--etcd-password-file={tmp_path}/password"],
    )
    launcher = job.add()
    job.runs_on(launcher)
    etcd.kill(0)
    etcd.start(0)
    assert job.call("stop", "--join-timeout=60").returncode == 0
    launcher.finish()


def make_certificate(folder, name, authority=None, extension="basicConstraints=critical,CA:FALSE"):
    signer = (
        ["-CA", f"{authority}.pem", "-CAkey", f"{authority}.key", "-addext", extension]
        if authority
        else []
    )
    command = [
        "openssl",
        "req",
        "-x509",
        "-newkey",
        "ec",
        "-pkeyopt",
        "ec_paramgen_curve:P-256",
        "-nodes",
    ]
    command += ["-subj", f"/O={name}", "-keyout", f"{name}.key", "-out", f"{name}.pem", *signer]
    subprocess.run(command, cwd=folder, check=True, capture_output=True)


def test_tls_with_client_certificates(program, run, tmp_path):
    make_certificate(tmp_path, "ca")
    make_certificate(tmp_path, "stranger")
    make_certificate(tmp_path, "server", "ca", "subjectAltName=IP:127.0.0.1")
    make_certificate(tmp_path, "client", "ca")
    flags = [
        f"--cert-file={tmp_path}/server.pem",
        f"--key-file={tmp_path}/server.key",
        f"--trusted-ca-file={tmp_path}/ca.pem",
        "--client-cert-auth",
    ]
    access = [
        f"--cacert={tmp_path}/ca.pem",
        f"--cert={tmp_path}/client.pem",
        f"--key={tmp_path}/client.key",
    ]
    with Etcd(tmp_path, program, flags=flags, scheme="https", access=access) as etcd:
        own = ["--etcd-cert=client.pem", "--etcd-key=client.key"]
        run(etcd.master, "--etcd-cacert=ca.pem", *own, "true")
        run(
            etcd.master,
            "--rdzv-conf=protocol=https,ca_cert=ca.pem,ssl_cert=client.pem,ssl_cert_key=client.key",
            "true",
        )
        assert (
            "did not accept this side's certificate"
            in run(etcd.master, "--etcd-cacert=ca.pem", "true", code=1).err
        )
        assert (
            "is not trusted"
            in run(etcd.master, "--etcd-cacert=stranger.pem", *own, "true", code=1).err
        )
        by_name = etcd.master.replace("127.0.0.1", "localhost")
        assert "hostname mismatch" in run(by_name, "--etcd-cacert=ca.pem", *own, "true", code=1).err
        assert (
            "cannot use ca.key for TLS"
            in run(etcd.master, "--etcd-cacert=ca.key", "true", code=2).err
        )
        endless = run(etcd.master, "--etcd-cacert=/dev/zero", "true", code=2)
        assert "the TLS file /dev/zero is larger than 16 MiB" in endless.err


def test_a_rotated_client_certificate_is_used_for_the_next_connection(program, launch, tmp_path):
    for name in ("ca", "old", "new"):
        make_certificate(tmp_path, name)
    make_certificate(tmp_path, "server", "ca", "subjectAltName=IP:127.0.0.1")
    for name in ("old", "new"):
        make_certificate(tmp_path, f"by-{name}", name)
    make_certificate(tmp_path, "admin", "ca")

    def install(source, *kinds):
        for kind in kinds:
            (tmp_path / f"{source}.{kind}").rename(tmp_path / f"client.{kind}")

    def trust(name):
        both = [(tmp_path / f"{each}.pem").read_text() for each in ("ca", name)]
        (tmp_path / "trusted.pem").write_text("".join(both))

    install("by-old", "pem", "key")
    trust("old")
    flags = [f"--cert-file={tmp_path}/server.pem", f"--key-file={tmp_path}/server.key"]
    flags += [f"--trusted-ca-file={tmp_path}/trusted.pem", "--client-cert-auth"]
    access = [f"--cacert={tmp_path}/ca.pem", f"--cert={tmp_path}/admin.pem"]
    access += [f"--key={tmp_path}/admin.key"]
    with Etcd(tmp_path, program, flags=flags, scheme="https", access=access) as etcd:
        own = ["--etcd-cacert=ca.pem", "--etcd-cert=client.pem", "--etcd-key=client.key"]
        job = ElasticJob(launch, tmp_path, [etcd.master, *own], "--lease-time=2")
        launcher = job.add()
        job.runs_on(launcher)
        install("by-new", "pem")  # For a while the key does not fit.
        etcd.kill(0)
        launcher.wait_for("the workers go on without")
        trust("new")
        etcd.start(0)
        install("by-new", "key")
        launcher.wait_for("the store is back")
        job.finish(launcher)


@pytest.mark.slow
def test_a_job_on_hosts_outlives_any_node_a_partition_and_etcds_leader(
    program, network, launch, tmp_path
):
    with Etcd(tmp_path, program, [network.add_host() for _ in range(3)]) as etcd:
        job = ElasticJob(
            launch,
            tmp_path,
            [etcd.master],
            "--nnodes=2:4",
            "--lease-time=4",
            "--elastic_timeout=0.5",
        )
        hosts = [network.add_host() for _ in range(5)]
        first, b = (job.add(f"--node-rank={rank}", prefix=hosts[rank].prefix) for rank in (0, 1))
        assert job.runs_on(first, b) == (1, [0, 1])

        first.signal(signal.SIGKILL)
        b.wait_for("was lost")
        a = job.add(prefix=hosts[2].prefix)
        assert job.runs_on(a, b, after=1) == (2, [0, 1])
        assert starts(a)[-1][3] == f"{hosts[2].address},{hosts[1].address}"

        c, d = (job.add(prefix=host.prefix) for host in hosts[3:])
        generation, ranks = job.runs_on(a, b, c, d)
        assert ranks[:2] == [0, 1]
        c.signal(signal.SIGTERM).finish(143)
        d.signal(signal.SIGKILL)
        generation, ranks = job.runs_on(a, b, after=generation)
        assert ranks == [0, 1]

        c = job.add(prefix=hosts[3].prefix)
        generation, _ = job.runs_on(a, b, c, after=generation)
        network.set_connected(hosts[1], False)
        without_b, ranks = job.runs_on(a, c, after=generation)
        assert (ranks, starts(b)[-1][0]) == ([0, 1], str(generation))
        network.set_connected(hosts[1], True)
        generation, ranks = job.runs_on(a, c, b, after=without_b)
        assert (generation, ranks) == (without_b + 1, [0, 1, 2])

        etcd.kill(etcd.leader())
        etcd.wait_until_healthy()
        # Only a leader that watches the store again can see this request, and all must hear of it.
        job.fail(2, 102)
        assert job.runs_on(a, c, b, after=generation) == (generation + 1, [0, 1, 2])
        status = job.status(prefix=hosts[2].prefix)
        assert (status["restarts"], "relaunch" in status["reason"]) == (0, True)
        job.finish(a, b, c)
        assert etcd.keys() == []
