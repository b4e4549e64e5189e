"""A worker with descendants that are hard to end. Each prints its id. The worker then stays, or
exits with the code in its argument."""

import os
import signal
import sys

ready, tell = os.pipe()
for escape in (False, True):
    if os.fork() == 0:
        if escape:  # A daemon: orphaned, in a session of its own, and deaf.
            os.setsid()
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            if os.fork() != 0:
                os._exit(0)
        os.write(1, f"pid {os.getpid()}\n".encode())
        os.write(tell, b".")
        signal.pause()
    os.read(ready, 1)
print("pid", os.getpid())
if sys.argv[1:]:
    sys.exit(int(sys.argv[1]))
signal.pause()
