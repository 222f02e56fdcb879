"""Train two residual blocks under an exported plan, on 8 Ascend devices or GPUs.

autoshard export samples/mindspore/network.yaml --devices 8 --to mindspore -o sharding.py
PYTHONPATH=. msrun --worker_num 8 --local_worker_num 8 --join True samples/mindspore/train.py
"""

import mindspore as ms
import numpy as np
import sharding
from mindspore import nn, ops
from mindspore.common.initializer import initializer

BATCH, HIDDEN, FFN = 256, 1024, 4096


class Block(nn.Cell):
    def __init__(self, scope):
        super().__init__()
        self.w1 = ms.Parameter(initializer("normal", [HIDDEN, FFN]))
        self.w2 = ms.Parameter(initializer("normal", [FFN, HIDDEN]))
        self.up = sharding.shard(f"{scope}.up", ops.MatMul())
        self.act = sharding.shard(f"{scope}.act", ops.GeLU())
        self.down = sharding.shard(f"{scope}.down", ops.MatMul())
        self.add = sharding.shard(f"{scope}.add", ops.Add())

    def construct(self, h):
        return self.add(h, self.down(self.act(self.up(h, self.w1)), self.w2))


class Network(nn.Cell):
    def __init__(self):
        super().__init__()
        self.first = Block("first")
        self.second = Block("second")
        self.square = sharding.shard("square", ops.Square())
        self.mean = sharding.shard("mean", ops.ReduceMean())

    def construct(self, x):
        return self.mean(self.square(self.second(self.first(x))), ())


def build():
    """One training step, and a whole batch for it."""
    network = Network()
    sharding.configure_parameters(network)
    step = nn.TrainOneStepCell(network, nn.Adam(network.trainable_params())).set_train()
    return step, [ms.Tensor(np.random.default_rng(0).normal(size=(BATCH, HIDDEN)), ms.float32)]


if __name__ == "__main__":
    ms.set_context(mode=ms.GRAPH_MODE)
    ms.communication.init()
    ms.set_seed(0)
    sharding.set_context()
    step, batch = build()
    for index in range(3):
        print(f"step {index}: loss {step(*batch)}")
