"""Writes this process's environment as launching.DUMP does."""

import os
from pathlib import Path

name = f"env.{os.environ.get('PADDLE_ROLE', 'WORKER')}.{os.getpid()}"
Path(f".{name}").write_text("".join(f"{key}={value}\0" for key, value in os.environ.items()))
os.rename(f".{name}", name)
