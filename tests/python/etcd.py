"""Real etcd clusters for tests."""

import json
import subprocess

from launching import free_port, wait_until


class Etcd:
    """One member on loopback, or one on each of `hosts`."""

    def __init__(self, folder, program="etcd", hosts=(None,), flags=(), scheme="http", access=()):
        self.access = list(access)  # What etcdctl needs to get in.
        self._hosts = hosts
        addresses = [host.address if host else "127.0.0.1" for host in hosts]
        self.endpoints = [f"{address}:{free_port()}" for address in addresses]
        self._urls = [f"{scheme}://{endpoint}" for endpoint in self.endpoints]
        peers = [f"http://{address}:{free_port()}" for address in addresses]
        cluster = ",".join(f"m{i}={peer}" for i, peer in enumerate(peers))
        self._folder = folder
        self._commands = [
            [
                *(host.prefix if host else []),
                program,
                f"--name=m{i}",
                f"--data-dir={folder}/etcd{i}",
                f"--listen-client-urls={url}",
                f"--advertise-client-urls={url}",
                f"--listen-peer-urls={peer}",
                f"--initial-advertise-peer-urls={peer}",
                f"--initial-cluster={cluster}",
                *flags,
            ]
            for i, (host, url, peer) in enumerate(zip(hosts, self._urls, peers, strict=True))
        ]
        self.members = [None] * len(hosts)

    def __enter__(self):
        for index in range(len(self.members)):
            self.start(index)
        try:
            self.wait_until_healthy()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        for index in range(len(self.members)):
            self.kill(index)

    @property
    def master(self):
        return "--master=etcd://" + ",".join(self.endpoints)

    def start(self, index):
        with (self._folder / f"etcd{index}.log").open("ab") as log:
            self.members[index] = subprocess.Popen(self._commands[index], stderr=log)

    def kill(self, index):
        self.members[index].kill()
        self.members[index].wait()

    def control(self, *arguments, check=True):
        prefix = self._hosts[0].prefix if self._hosts[0] else []
        command = [
            *prefix,
            "etcdctl",
            "--endpoints=" + ",".join(self._urls),
            *self.access,
            *arguments,
        ]
        return subprocess.run(command, capture_output=True, text=True, check=check)

    def wait_until_healthy(self):
        wait_until(lambda: self.control("get", "x", check=False).returncode == 0, "etcd")

    def keys(self):
        return self.control("get", "--prefix", "--keys-only", "/").stdout.split()

    def leader(self):
        statuses = [
            entry["Status"]
            for entry in json.loads(self.control("endpoint", "status", "-wjson").stdout)
        ]
        return [status["header"]["member_id"] == status["leader"] for status in statuses].index(
            True
        )
