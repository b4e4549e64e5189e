"""The eight cases of Paddle's own launcher tests, and the tuner's modes."""

import json

import pytest
from launching import DUMP, column, dumps, free_port

EIGHT = {"CUDA_VISIBLE_DEVICES": "0,1,2,3,4,5,6,7"}

# A server stays until it is stopped, and a trainer until the servers have written.
PS = [
    "/bin/sh",
    "-c",
    f"""{DUMP[2]}
    [ $PADDLE_ROLE = PSERVER ] && exec sleep 600
    count=$(echo $PADDLE_PSERVERS_IP_PORT_LIST | tr , ' ' | wc -w)
    until [ $(ls | grep -c ^env.PSERVER) = $count ]; do sleep 0.01; done""",
]


def files_in(folder, job_id):
    """The files at the top, with the one pod log as "pod"."""
    names = sorted(path.name for path in folder.iterdir() if path.is_file())
    return sorted("pod" if n.startswith(f"{job_id}.") and n.endswith(".log") else n for n in names)


def check_collective(workers, per_node, nodes):
    size = per_node * nodes
    ranks = [str(rank) for rank in range(size)]
    for name in ("PADDLE_TRAINER_ID", "PADDLE_GLOBAL_RANK", "RANK", "CONVOY_RANK"):
        assert column(workers, name) == ranks
    for name in ("PADDLE_LOCAL_RANK", "PADDLE_RANK_IN_NODE", "LOCAL_RANK", "FLAGS_selected_gpus"):
        assert column(workers, name) == ranks[:per_node] * nodes
    same = {
        "PADDLE_TRAINERS_NUM": size,
        "PADDLE_GLOBAL_SIZE": size,
        "PADDLE_LOCAL_SIZE": per_node,
        "PADDLE_NNODES": nodes,
    }
    endpoints = column(workers, "PADDLE_CURRENT_ENDPOINT")
    same |= {
        "PADDLE_TRAINER_ENDPOINTS": ",".join(endpoints),
        "PADDLE_MASTER": workers[0]["PADDLE_MASTER"],
    }
    for name, value in same.items():
        assert column(workers, name) == [str(value)] * size
    assert len({*endpoints, workers[0]["PADDLE_MASTER"]}) == size + 1


def check_parameter_server(folder, count):
    servers, trainers = dumps(folder, "PSERVER"), dumps(folder, "TRAINER")
    listed = trainers[0]["PADDLE_PSERVERS_IP_PORT_LIST"].split(",")
    assert sorted(f"{s['POD_IP']}:{s['PADDLE_PORT']}" for s in servers) == sorted(listed)
    assert len(set(listed)) == count
    assert column(trainers, "PADDLE_TRAINER_ID") == [str(rank) for rank in range(count)]
    assert column(servers + trainers, "TRAINING_ROLE") == ["PSERVER"] * count + ["TRAINER"] * count
    endpoints = ",".join(f"{t['POD_IP']}:{t['PADDLE_PORT']}" for t in trainers)
    same = {
        "PADDLE_TRAINER_ENDPOINTS": endpoints,
        "PADDLE_TRAINERS_NUM": str(count),
        "PADDLE_WITH_GLOO": "1",
        "PADDLE_GLOO_RENDEZVOUS": "3",
        "PADDLE_GLOO_HTTP_ENDPOINT": servers[0]["PADDLE_GLOO_HTTP_ENDPOINT"],
    }
    for name, value in same.items():
        assert column(servers + trainers, name) == [value] * 2 * count
    return listed


def test_no_flags(run, tmp_path):
    run(*DUMP, env=EIGHT)
    check_collective(dumps(tmp_path), 8, 1)
    assert dumps(tmp_path)[0]["PADDLE_LOG_DIR"] == str(tmp_path / "log")


def test_three_devices(run, tmp_path):
    run("--job_id", "t2", "--log_dir", "out", "--devices", "0,1,2", *DUMP, env=EIGHT)
    check_collective(dumps(tmp_path), 3, 1)
    assert files_in(tmp_path / "out", "t2") == ["pod", "workerlog.0", "workerlog.1", "workerlog.2"]


def test_two_launchers(launch, tmp_path):
    flags = ["--job_id=t3", "--devices=0,1", f"--master=127.0.0.1:{free_port()}", "--nnodes=2"]
    for launcher in [launch(*flags, f"--log_dir={name}", *DUMP, env=EIGHT) for name in "ab"]:
        launcher.finish()
    check_collective(dumps(tmp_path), 2, 2)
    for name in "ab":
        assert files_in(tmp_path / name, "t3") == ["pod", "workerlog.0", "workerlog.1"]


@pytest.mark.parametrize(
    ("mode", "stages", "logs"),
    [
        ("tuner_and_run", ["tuner", "run", "run"], ["tuner.log", "workerlog.0", "workerlog.1"]),
        ("tuner_only", ["tuner"], ["tuner.log"]),
        ("run_only", ["run", "run"], ["workerlog.0", "workerlog.1"]),
    ],
)
def test_the_tuner_runs_first(run, tmp_path, mode, stages, logs):
    (tmp_path / "auto.json").write_text(json.dumps({"tuner_run_mode": mode}), encoding="utf-8-sig")
    script = f"{DUMP[2]}; echo $PADDLE_AUTO_PARALLEL_STAGE >>stages"
    run("--devices=0,1", "--auto_parallel_config=auto.json", "/bin/sh", "-c", script, env=EIGHT)
    assert (tmp_path / "stages").read_text().split() == stages
    assert files_in(tmp_path / "log", "default") == ["pod", *logs]
    assert set(column(dumps(tmp_path), "PADDLE_AUTO_PARALLEL_CONFIG")) == {"auto.json"}
    for tuner in [env for env in dumps(tmp_path) if env["PADDLE_AUTO_PARALLEL_STAGE"] == "tuner"]:
        names = [
            "PADDLE_TRAINERS_NUM",
            "PADDLE_GLOBAL_SIZE",
            "FLAGS_selected_gpus",
            "PADDLE_MASTER",
        ]
        assert [tuner.get(name) for name in names] == ["1", "2", "0", None]


def test_a_failed_tuner_fails_the_job(run, tmp_path):
    (tmp_path / "auto.json").write_text("{}")
    launcher = run("--auto_parallel_config=auto.json", "/bin/sh", "-c", "exit 5", code=5)
    assert "tuner on" in launcher.err
    assert files_in(tmp_path / "log", "default") == ["pod", "tuner.log"]


def test_run_mode_ps(run, tmp_path):
    run("--run_mode", "ps", *PS)
    check_parameter_server(tmp_path, 1)


FOUR_LOGS = ["pod", "serverlog.0", "serverlog.1", "workerlog.0", "workerlog.1"]


def test_servers_and_trainers_by_count(run, tmp_path):
    run("--server_num=2", "--trainer_num=2", *PS)
    check_parameter_server(tmp_path, 2)
    assert files_in(tmp_path / "log", "default") == FOUR_LOGS
    pod_log = next((tmp_path / "log").glob("default.*")).read_text()
    assert pod_log.index("started server 1") < pod_log.index("started rank 0")


def test_servers_and_trainers_on_two_launchers(launch, tmp_path):
    flags = [f"--master=127.0.0.1:{free_port()}", "--nnodes=2", "--server_num=1", "--trainer_num=1"]
    for launcher in [launch(*flags, f"--log_dir={name}", *PS) for name in "ab"]:
        launcher.finish()
    check_parameter_server(tmp_path, 2)
    for name in "ab":
        assert files_in(tmp_path / name, "default") == ["pod", "serverlog.0", "workerlog.0"]


def test_servers_and_trainers_by_list(run, tmp_path):
    servers = "127.0.0.1:8001,127.0.0.1:8002"
    run("--servers", servers, "--trainers", "127.0.0.1:8003,127.0.0.1:8004", *PS)
    assert check_parameter_server(tmp_path, 2) == servers.split(",")
    assert files_in(tmp_path / "log", "default") == FOUR_LOGS


def test_lists_across_nodes_of_which_one_has_only_servers(launch, tmp_path):
    flags = ["--servers=127.0.0.11:8001,127.0.0.1:8001", "--trainers=127.0.0.1:8003,127.0.0.1:8004"]
    flags.append(f"--gloo_port={free_port() - 1}")
    for launcher in [
        launch(*flags, f"--host={host}", f"--log_dir={host}", *PS)
        for host in ("127.0.0.1", "127.0.0.11")
    ]:
        launcher.finish()
    check_parameter_server(tmp_path, 2)
    assert files_in(tmp_path / "127.0.0.11", "default") == ["pod", "serverlog.0"]


def test_a_server_that_fails_fails_the_job(run):
    script = "[ $PADDLE_ROLE = PSERVER ] && exit 4; exec sleep 600"
    assert "server 0 on" in run("--run_mode=ps", "/bin/sh", "-c", script, code=4).err


def test_a_list_too_long_for_the_environment_goes_to_a_file(run, tmp_path):
    run("--nproc=2", *DUMP, env={"PADDLE_ENV_LIMIT_LEN": "20"})
    worker = dumps(tmp_path)[1]
    assert "PADDLE_TRAINER_ENDPOINTS" not in worker
    backup = json.loads((tmp_path / worker["PADDLE_BACKUP_ENV_PATH"]).read_text())
    assert backup["PADDLE_TRAINER_ENDPOINTS"].split(",")[1] == worker["PADDLE_CURRENT_ENDPOINT"]
