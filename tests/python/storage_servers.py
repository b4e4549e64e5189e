"""A real HDFS and a real S3 server, on loopback."""

import json
import os
import shlex
import socket
import subprocess
import urllib.request
from pathlib import Path

from launching import ROOT, clean_environment, free_port, provided, wait_until

STORAGE_TOOL = str(ROOT / "build/dev/bin/storage_tool")
QUICK_JVM = ["-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC", "-XX:-UsePerfData", "-Xlog:disable"]
# Without keys, AWS's tools ask the cloud's metadata address. No test may get that far.
NO_METADATA = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_EC2_METADATA_SERVICE_ENDPOINT": "http://127.0.0.1:1",
}


def without_storage_variables(environment):
    theirs = ("AWS_", "HADOOP_", "CONVOY_STORAGE_", "CONVOY_S3_", "PADDLE_EDL_")
    kept = {name: value for name, value in environment.items() if not name.startswith(theirs)}
    return kept | NO_METADATA


def write_hadoop_settings(path, settings):
    properties = "".join(
        f"<property><name>{name}</name><value>{value}</value></property>"
        for name, value in settings.items()
    )
    path.write_text(f"<configuration>{properties}</configuration>")


class Server:
    def __init__(self, folder):
        self.folder = folder
        self._log = folder / "server.log"

    def __enter__(self):
        self._command = list(map(str, self._prepare()))
        self.start()
        try:
            self._finish_start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.kill()

    def start(self):
        """After `kill`, the server starts again with the data that it had."""
        with self._log.open("ab") as log:
            self._process = subprocess.Popen(
                self._command,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                cwd=self.folder,
                env=without_storage_variables(clean_environment()),
            )

    def kill(self):
        self._process.kill()
        self._process.wait()

    def _wait_until(self, condition):
        def log():
            return self._log.read_text(errors="replace")[-4000:]

        def is_met():
            assert self._process.poll() is None, f"the server ended:\n{log()}"
            return condition()

        wait_until(is_met, lambda: f"the server:\n{log()}")


class Hdfs(Server):
    """One name node and one data node. `home` has a bin/hadoop whose default file system it is."""

    PAGE = 5  # Entries in one page of a listing.

    def __init__(self, folder):
        super().__init__(folder)
        self.port, self.web_port = free_port(), free_port()
        self.home = folder / "hadoop"
        self.user = "trainer"
        self.env = {"HADOOP_HOME": str(self.home), "HADOOP_USER_NAME": self.user}

    def url(self, name):
        return f"hdfs://127.0.0.1:{self.port}/{name}"

    def web_url(self, name):
        return f"webhdfs://127.0.0.1:{self.web_port}/{name}"

    def starts(self):
        """How often bin/hadoop has run."""
        return (self.home / "starts").stat().st_size

    def _prepare(self):
        jars = Path(provided("CONVOY_TEST_HADOOP"), "lib").glob("*.jar")
        self._jars = sorted(map(str, jars))
        settings = {
            "dfs.ls.limit": self.PAGE,
            "dfs.blocksize": 16 << 20,
            "dfs.datanode.hostname": "127.0.0.1",
            "hadoop.tmp.dir": self.folder / "tmp",
            # HttpFS acts for its callers.
            f"hadoop.proxyuser.{self.folder.owner()}.hosts": "127.0.0.1",
            f"hadoop.proxyuser.{self.folder.owner()}.users": "*",
        }
        return [
            "java",
            *QUICK_JVM,
            "-Xmx1g",
            "-Dfile.encoding=UTF-8",
            f"-Djava.io.tmpdir={self.folder}",
            f"-Dtest.build.data={self.folder}",
            "-cp",
            ":".join(self._jars),
            "org.apache.hadoop.test.MiniDFSClusterManager",
            *("-format", "-nnport", self.port, "-httpport", self.web_port),
            *("-writeDetails", self.folder / "ready"),
            *(word for name, value in settings.items() for word in ("-D", f"{name}={value}")),
        ]

    def _finish_start(self):
        self._install_shell()
        self._wait_until((self.folder / "ready").exists)
        self._web("/user/trainer", "MKDIRS")
        for path in ("/", "/user/trainer"):
            self._web(path, f"SETOWNER&owner={self.user}")
        # The shell starts twice as fast from an archive of the classes that it loads.
        subprocess.run(
            [self.home / "bin/hadoop", "fs", "-put", "-", "/.warm"],
            input=b"x",
            env={**os.environ, **self.env, "SHARING": "ArchiveClassesAtExit"},
            check=True,
        )

    def _web(self, path, operation, method="PUT"):
        owner = self.folder.owner()
        url = f"http://127.0.0.1:{self.web_port}/webhdfs/v1{path}?op={operation}&user.name={owner}"
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        direct.open(urllib.request.Request(url, method=method), timeout=60).close()

    def _install_shell(self):
        (self.home / "bin").mkdir(parents=True)
        (self.home / "starts").touch()
        settings = {"fs.defaultFS": self.url(""), "dfs.replication": 1}
        write_hadoop_settings(self.home / "core-site.xml", settings)
        home = shlex.quote(str(self.home))
        jars = shlex.quote(":".join(jar for jar in self._jars if "minicluster" not in jar))
        script = self.home / "bin/hadoop"
        script.write_text(
            f"#!/bin/sh\nprintf . >>{home}/starts\nshift\n"
            f"exec java {' '.join(QUICK_JVM)}"
            f" -XX:${{SHARING:-SharedArchiveFile}}={home}/classes.jsa"
            f' -cp {jars}:{home} org.apache.hadoop.fs.FsShell "$@"\n'
        )
        script.chmod(0o755)


class HttpFs(Server):
    """Hadoop's gateway, which speaks WebHDFS's protocol with habits of its own."""

    def __init__(self, folder, hdfs):
        super().__init__(folder)
        self.web_port = free_port()
        self.env = hdfs.env
        self._hdfs = hdfs

    web_url = Hdfs.web_url
    _web = Hdfs._web

    def _prepare(self):
        settings = {
            "httpfs.http.hostname": "127.0.0.1",
            "httpfs.http.port": self.web_port,
            "httpfs.hadoop.config.dir": self._hdfs.home,
            "hadoop.tmp.dir": self.folder / "tmp",
        }
        write_hadoop_settings(self.folder / "httpfs-site.xml", settings)
        return [
            "java",
            *QUICK_JVM,
            "-Xmx512m",
            "--add-opens=java.base/java.lang=ALL-UNNAMED",  # Its JAXB needs that on Java 17.
            "-Dfile.encoding=UTF-8",
            f"-Djava.io.tmpdir={self.folder}",
            *(f"-Dhttpfs.{kind}.dir={self.folder}" for kind in ("home", "config", "log", "temp")),
            *("-cp", f"{self.folder}:{provided('CONVOY_TEST_HTTPFS')}/lib/*"),
            "org.apache.hadoop.fs.http.server.HttpFSServerWebServer",
        ]

    def _finish_start(self):
        self._wait_until(lambda: accepts_connections(self.web_port))
        self._web("/", "GETFILESTATUS", "GET")  # It also listens if its application has failed.


class S3(Server):
    """SeaweedFS with one bucket, on loopback or on `host`. It checks every signature.

    A write in its first 15 s can wait for their end, while its master warms up.
    """

    def __init__(self, folder, host=None):
        super().__init__(folder)
        self._address, self._prefix = (host.address, host.prefix) if host else ("127.0.0.1", [])
        self.port, *self._other_ports = (free_port() for _ in range(8))
        self.bucket = "convoy"
        self.env = {
            "AWS_ENDPOINT_URL": f"http://{self._address}:{self.port}",
            "AWS_ENDPOINT_URL_S3": "",
            "AWS_ACCESS_KEY_ID": "convoy-test",
            "AWS_SECRET_ACCESS_KEY": "not/a+real=secret",
            "AWS_SESSION_TOKEN": "",
            "AWS_PROFILE": "",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        }

    def __exit__(self, *_):
        super().__exit__()
        for port in self._other_ports:  # No flag moves these.
            for leftover in Path("/tmp").glob(f"seaweedfs-*-{port}.sock"):
                leftover.unlink()

    def url(self, name):
        return f"s3://{self.bucket}/{name}"

    def versioned_bucket(self, name):
        """Makes one, and returns the URL of a directory in it."""
        import botocore.config  # The GPU kit imports this module, and has no botocore.
        import botocore.session

        client = botocore.session.Session().create_client(
            "s3",
            endpoint_url=self.env["AWS_ENDPOINT_URL"],
            aws_access_key_id=self.env["AWS_ACCESS_KEY_ID"],
            aws_secret_access_key=self.env["AWS_SECRET_ACCESS_KEY"],
            config=botocore.config.Config(proxies={}),
        )
        client.create_bucket(Bucket=name)
        client.put_bucket_versioning(Bucket=name, VersioningConfiguration={"Status": "Enabled"})
        return f"s3://{name}/run"

    def request(self, method, path=""):
        """Asks by curl, which shares no code with Convoy. Returns None on failure."""
        keys = f"{self.env['AWS_ACCESS_KEY_ID']}:{self.env['AWS_SECRET_ACCESS_KEY']}"
        result = subprocess.run(
            [
                *self._prefix,
                *("curl", "-sf", "--noproxy", "*", "-m", "60", "-X", method),
                *("--aws-sigv4", "aws:amz:us-east-1:s3", "--user", keys),
                *("-H", "x-amz-content-sha256: UNSIGNED-PAYLOAD"),
                *(["--data-binary", "x"] if method == "PUT" and path else []),
                f"http://{self._address}:{self.port}/{self.bucket}{path}",
            ],
            capture_output=True,
        )
        return result.stdout if result.returncode == 0 else None

    def _prepare(self):
        keys = {
            "accessKey": self.env["AWS_ACCESS_KEY_ID"],
            "secretKey": self.env["AWS_SECRET_ACCESS_KEY"],
        }
        identity = {"name": "test", "credentials": [keys], "actions": ["Admin"]}
        (self.folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
        names = [f"{part}.port" for part in ("master", "volume", "filer")]
        names += [f"{name}.grpc" for name in (*names, "s3.port")]
        return [
            *self._prefix,
            provided("CONVOY_TEST_SEAWEEDFS"),
            "server",
            *(f"-ip={self._address}", f"-ip.bind={self._address}", "-master.telemetry=false"),
            *("-dir=.", "-master.peers=none", "-master.volumeSizeLimitMB=1024"),
            *("-volume.max=40", "-volume.minFreeSpace=0"),
            *("-s3", "-s3.config=s3.json", f"-s3.port={self.port}", "-s3.port.iceberg=0"),
            *("-s3.localSocket=s3.sock", "-filer.localSocket=filer.sock"),
            *(f"-{name}={port}" for name, port in zip(names, self._other_ports, strict=True)),
        ]

    def _finish_start(self):
        self._wait_until(lambda: self._prefix or accepts_connections(self.port))
        self._wait_until(lambda: self.request("PUT") is not None)
        self._wait_until(lambda: self.request("PUT", "/.warm") is not None)


def accepts_connections(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
