"""A stock Paddle Fleet parameter-server job."""

import numpy as np
import paddle
from paddle.distributed import fleet

paddle.enable_static()
fleet.init()
ids = paddle.static.data("ids", [-1, 1], "int64")
rows = paddle.static.nn.embedding(ids, size=[8, 4], is_sparse=True)
loss = paddle.mean((rows - 1) ** 2) + 0 * paddle.mean(paddle.static.nn.fc(rows, 1))
strategy = fleet.DistributedStrategy()
strategy.a_sync = True
fleet.distributed_optimizer(paddle.optimizer.SGD(0.5), strategy).minimize(loss)

if fleet.is_server():
    fleet.init_server()
    fleet.run_server()
else:
    executor = paddle.static.Executor(paddle.CPUPlace())
    executor.run(paddle.static.default_startup_program())
    fleet.init_worker()
    feed = {"ids": np.arange(4).reshape(4, 1) + 4 * fleet.worker_index()}
    first = last = executor.run(feed=feed, fetch_list=[loss])[0]
    for _ in range(5000):  # The rows live on the server, and are pulled at every step.
        last = executor.run(feed=feed, fetch_list=[loss])[0]
        if last < first / 10:
            break
    print("result", fleet.worker_num(), fleet.server_num(), bool(last < first / 10))
    fleet.stop_worker()
