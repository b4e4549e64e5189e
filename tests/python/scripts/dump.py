"""Writes this process's environment as launching.DUMP does."""

import os
import time
from pathlib import Path

name = f"env.{os.environ.get('PADDLE_ROLE', 'WORKER')}.{os.getpid()}"
Path(f".{name}").write_text("".join(f"{key}={value}\0" for key, value in os.environ.items()))
os.rename(f".{name}", name)

# The servers are stopped once the trainers have ended.
servers = os.environ.get("PADDLE_PSERVERS_IP_PORT_LIST", "").split(",")
while "TRAINER" in name and len(list(Path().glob("env.PSERVER.*"))) < len(servers):
    time.sleep(0.005)
