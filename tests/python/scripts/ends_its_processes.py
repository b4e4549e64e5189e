"""Terminates a stuck loader process and two plain ones, then waits with one more loader running."""

import multiprocessing
import signal
from collections.abc import Iterator

from torch.utils.data import DataLoader, IterableDataset

import convoy


class Stuck(IterableDataset[int]):
    def __iter__(self) -> Iterator[int]:
        yield 0
        while True:
            signal.pause()


def started_loader(method: str) -> Iterator[int]:
    batches = iter(DataLoader(Stuck(), None, num_workers=1, multiprocessing_context=method))
    next(batches)
    return batches


def main() -> None:
    convoy.init(device="cpu")
    forkserver = multiprocessing.get_context("forkserver")
    forkserver.set_forkserver_preload(["convoy"])
    loaders = [started_loader("fork")]
    processes = multiprocessing.active_children()
    for is_daemon in (True, False):
        processes.append(forkserver.Process(target=signal.pause, daemon=is_daemon))
        processes[-1].start()
    for process in processes:
        process.terminate()
        process.join()
    print("exit codes", [process.exitcode for process in processes])
    loaders.append(started_loader("forkserver"))
    print("waiting")
    signal.pause()


if __name__ == "__main__":
    main()
