"""Hangs, while a thread asks the store a question ten times a second, as NCCL's monitor does."""

import threading
import time

import torch.distributed as dist

store = dist.TCPStore("127.0.0.1", 0, is_master=True)


def poll():
    while not store.check(["never"]):
        time.sleep(0.1)


threading.Thread(target=poll, daemon=True).start()
print("hanging")
time.sleep(3600)
