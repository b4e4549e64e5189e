"""Every script that a test launches has this folder on its path, and so starts with this module.

The garbage collector takes a fifth of a short script's time, all of it for walking the objects of
torch's import again and again. So what exists during an import is set aside, as in the fork server.
"""

import gc
import sys


def set_imported_objects_aside(phase, _):
    frame = sys._getframe()
    while phase == "stop" and (frame := frame.f_back):
        if frame.f_code.co_filename == "<frozen importlib._bootstrap>":
            return gc.freeze()


# The fork server needs real collections to see what an import keeps.
if "_convoy_warm" not in str(getattr(sys, "orig_argv", "_convoy_warm")):
    gc.callbacks.append(set_imported_objects_aside)
