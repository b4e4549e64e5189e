"""A launcher and a library that speak different versions say so at once."""

import sys

OLD_LIBRARY = """
import os, signal, socket
channel = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
channel.connect("\\0" + os.environ["CONVOY_CHANNEL"])
channel.send(b'{"version": 1, "type": "joined", "fields": {"rank": "0"}}')
signal.pause()
"""


def test_the_launcher_ends_a_worker_of_another_version(run, tmp_path):
    (tmp_path / "train.py").write_text(OLD_LIBRARY)
    error = run("train.py", code=137).err
    assert "speaks version 4 of Convoy's protocol, and the program's library version 1" in error


def test_the_library_refuses_a_launcher_of_another_version(run):
    script = "import convoy; convoy.init(device='cpu')"
    command = "env", "-u", "CONVOY_PROTOCOL", sys.executable, "-c", script
    error = run("--no-python", *command, code=1).err
    assert "speaks version 1 of Convoy's protocol, and the program's library version 4" in error
