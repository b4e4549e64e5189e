"""A stock Paddle Fleet parameter-server job."""

import numpy as np
import paddle
from paddle.distributed import fleet

paddle.enable_static()
fleet.init()
x = paddle.static.data("x", [-1, 2], "float32")
y = paddle.static.data("y", [-1, 1], "float32")
loss = paddle.mean(paddle.nn.functional.square_error_cost(paddle.static.nn.fc(x, 1), y))
strategy = fleet.DistributedStrategy()
strategy.a_sync = True
fleet.distributed_optimizer(paddle.optimizer.SGD(0.05), strategy).minimize(loss)

if fleet.is_server():
    fleet.init_server()
    fleet.run_server()
else:
    executor = paddle.static.Executor(paddle.CPUPlace())
    executor.run(paddle.static.default_startup_program())
    fleet.init_worker()
    inputs = np.random.default_rng(0).normal(size=(16, 2)).astype("float32")
    feed = {"x": inputs, "y": inputs.sum(1, keepdims=True) * 3}
    first = last = executor.run(feed=feed, fetch_list=[loss])[0]
    for _ in range(100000):  # Updates arrive in the background.
        last = executor.run(feed=feed, fetch_list=[loss])[0]
        if last < first / 10:
            break
    print("result", fleet.worker_num(), fleet.server_num(), bool(last < first / 10))
    fleet.stop_worker()
