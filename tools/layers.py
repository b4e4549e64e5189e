"""Fails on an include that points the wrong way, and on a use of torch's internals outside compat.

Each folder's CMakeLists.txt names the components that it USES. A file may include headers of its
own component, and of those that it uses, directly or through others.
"""

import re
import sys
from pathlib import Path

COMPONENT = re.compile(r"convoy_component\((\w+)([^)]*)\)")
INCLUDE = re.compile(r'^#include "(.+)"', re.MULTILINE)


# The uses of torch's private parts that have come up so far.
PRIVATE = re.compile(
    r"unsafeGet|autograd::impl|\._(version|indices|values)\(|at::_\w|TORCH_VERSION_M"
    r"|torch\._[^_]|from torch[\w.]*\._|(?<!self)\._(parameters|buffers|modules|version)\b"
)


def private_uses(root: Path) -> list[str]:
    files = [
        f
        for name in ("*.h", "*.cpp", "*.py")
        for top in ("src", "python")
        for f in (root / top).rglob(name)
    ]
    return [
        f"{file.relative_to(root)} uses {match[0]}, which belongs in compat"
        for file in sorted(files)
        if "compat" not in str(file.relative_to(root))
        for match in PRIVATE.finditer(re.sub(r'".*"', "", file.read_text()))
    ]


def wrong_includes(source: Path) -> list[str]:
    names: dict[Path, str] = {}
    uses: dict[str, list[str]] = {}
    for script in source.rglob("CMakeLists.txt"):
        # A folder that is only a program, such as cli, may use everything.
        names[script.parent] = ""
        if match := COMPONENT.search(script.read_text()):
            names[script.parent] = match[1]
            uses[match[1]] = re.findall(r"\bconvoy_(\w+)", match[2].partition("USES")[2])

    def component_of(file: Path) -> str:
        return next((names[folder] for folder in file.parents if folder in names), "")

    def reachable_from(name: str) -> list[str]:
        found = list(uses[name])
        for used in found:
            found += [other for other in uses.get(used, ()) if other not in found]
        return found

    allowed = {name: reachable_from(name) for name in uses}
    faults = [f"{name} uses itself, through others" for name in uses if name in allowed[name]]
    for file in sorted([*source.rglob("*.h"), *source.rglob("*.cpp")]):
        own = component_of(file)
        for header in INCLUDE.findall(file.read_text()) if own else ():
            if (source / header).exists() and component_of(source / header) not in [
                own,
                *allowed[own],
            ]:
                faults.append(f"{file.relative_to(source)} includes {header}, which {own} may not")
    return faults


if __name__ == "__main__":
    checkout = Path(__file__).resolve().parent.parent
    sys.exit("\n".join(wrong_includes(checkout / "src") + private_uses(checkout)) or None)
