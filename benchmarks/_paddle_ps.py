"""Paddle Fleet's parameter server on the batches of `./dev bench ps`: DIM ROWS SECONDS KEYS_FILE.

It runs in its fastest mode, the asynchronous one, where pushes are queued and merged in the
background, with plain SGD on the server and a model that is next to nothing.
"""

import statistics
import sys
import time

import numpy as np
import paddle
from paddle.distributed import fleet

BATCH = 4096
dim, rows, seconds = int(sys.argv[1]), int(sys.argv[2]), float(sys.argv[3])

paddle.enable_static()
fleet.init()
ids = paddle.static.data("ids", [-1, 1], "int64")
pulled = paddle.static.nn.sparse_embedding(ids, [rows, dim], param_attr=paddle.ParamAttr("rows"))
loss = paddle.mean(pulled) * paddle.static.create_parameter([1], "float32")
strategy = fleet.DistributedStrategy()
strategy.a_sync = True
rule = {"name": "SparseNaiveSGDRule"}
accessor = {"embed_sgd_param": rule, "embedx_sgd_param": rule}
strategy.sparse_table_configs = {"rows": {"accessor": accessor}}
fleet.distributed_optimizer(paddle.optimizer.SGD(0.01), strategy).minimize(loss)

if fleet.is_server():
    fleet.init_server()
    fleet.run_server()
    sys.exit()

executor = paddle.static.Executor(paddle.CPUPlace())
executor.run(paddle.static.default_startup_program())
fleet.init_worker()


def step(keys: np.ndarray) -> None:
    executor.run(feed={"ids": keys.reshape(-1, 1)}, use_program_cache=True)


for first in range(0, rows, BATCH):
    numbers = np.arange(first + 1, min(first + BATCH, rows) + 1, dtype=np.uint64)
    step((numbers * np.uint64(0x9E3779B97F4A7C15) & np.uint64(2**63 - 1)).astype(np.int64))

batches = np.fromfile(sys.argv[4], np.int64).reshape(-1, BATCH)
rates, count = [], 0
for _ in range(5):
    start, before = time.perf_counter(), count
    while time.perf_counter() - start < seconds / 5:
        step(batches[count % len(batches)])
        count += 1
    rates.append(2 * BATCH * (count - before) / (time.perf_counter() - start))
print("keys a second:", statistics.median(rates))
fleet.stop_worker()
