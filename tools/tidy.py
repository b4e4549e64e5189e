"""Runs clang-tidy on every C++ file of a build, passing over files that are known to be clean.

A file with torch's headers takes half a minute. So a clean result is remembered, for all checkouts,
under a hash of everything that could change it: the tool, its settings, the compile command, and
the project's files that the source includes.
"""

import hashlib
import json
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
TIDY = Path(sys.executable).with_name("clang-tidy")
CLEAN = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "convoy" / "tidy"
SEARCHED = [ROOT / "src", ROOT / "include", ROOT / "tests", ROOT / "examples" / "mnist"]


def own_includes(source: Path, found: set[Path]) -> set[Path]:
    found.add(source)
    for name in re.findall(r'^#include ["<](.+)[">]', source.read_text(), re.MULTILINE):
        for folder in [source.parent, *SEARCHED]:
            if (folder / name).is_file() and folder / name not in found:
                own_includes(folder / name, found)
    return found


def check(build: str, entry: dict[str, str], version: bytes) -> bool:
    source = Path(entry["file"])
    settings = [p / ".clang-tidy" for p in source.parents if (p / ".clang-tidy").is_file()]
    digest = hashlib.sha256(version + entry["command"].replace(str(ROOT), "").encode())
    for path in settings + sorted(own_includes(source, set())):
        digest.update(path.read_bytes().replace(bytes(ROOT), b""))
    mark = CLEAN / digest.hexdigest()
    if mark.exists():
        return True
    command = [str(TIDY), "--quiet", "-p", build, str(source)]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode != 0:
        print(result.stdout + result.stderr, flush=True)
        return False
    mark.touch()
    return True


def main(build: str) -> int:
    CLEAN.mkdir(parents=True, exist_ok=True)
    commands = json.loads((Path(build) / "compile_commands.json").read_text())
    entries = {entry["file"]: entry for entry in commands}.values()
    version = subprocess.check_output([str(TIDY), "--version"]).split(b"Host CPU")[0]
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        results = list(pool.map(lambda entry: check(build, entry, version), entries))
    print(f"clang-tidy: {sum(results)} of {len(results)} files are clean")
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
