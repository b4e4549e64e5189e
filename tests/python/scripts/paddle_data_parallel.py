"""A stock Paddle DataParallel job on the CPU."""

import paddle
import paddle.distributed as dist

dist.init_parallel_env()
layer = paddle.nn.Linear(1, 1, bias_attr=False)
model = paddle.DataParallel(layer)
model(paddle.full([1, 1], 1.0 + 2 * dist.get_rank())).sum().backward()
print("result", dist.get_world_size(), layer.weight.grad.item())
