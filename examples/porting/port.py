"""The transformer of original.py in MindSpore, with one difference: `nn.GELU()` is the tanh approximation there.

python examples/porting/port.py [--mended]
"""

import argparse
import math

import mindspore as ms
import numpy as np
from mindspore import nn, ops

from monitor import PrecisionDebugger, TrainerMon

VOCABULARY, LENGTH, WIDTH, HEADS = 50, 12, 32, 4
TORCH_NAMES = {"gamma": "weight", "beta": "bias", "embedding_table": "weight"}


def layer_norm():
    return nn.LayerNorm((WIDTH,), epsilon=1e-5)  # the default is 1e-7


class Attention(nn.Cell):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Dense(WIDTH, 3 * WIDTH, has_bias=False)
        self.out = nn.Dense(WIDTH, WIDTH)

    def construct(self, x):
        q, k, v = ops.unstack(self.qkv(x).reshape(x.shape[0], LENGTH, 3, HEADS, -1).transpose(2, 0, 3, 1, 4))
        scores = ops.matmul(q * (1 / math.sqrt(WIDTH // HEADS)), k.swapaxes(-1, -2))
        weights = ops.softmax(scores + ops.triu(ops.full((LENGTH, LENGTH), -1e9, dtype=ms.float32), 1))
        return self.out(ops.matmul(weights, v).swapaxes(1, 2).reshape(x.shape))


class Block(nn.Cell):
    def __init__(self, mended):
        super().__init__()
        self.norm1, self.attention, self.norm2 = layer_norm(), Attention(), layer_norm()
        gelu = nn.GELU(approximate=False) if mended else nn.GELU()
        self.mlp = nn.SequentialCell(nn.Dense(WIDTH, 4 * WIDTH), gelu, nn.Dense(4 * WIDTH, WIDTH))

    def construct(self, x):
        x = x + self.attention(self.norm1(x))
        return x + self.mlp(self.norm2(x))


class Transformer(nn.Cell):
    def __init__(self, mended):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(LENGTH, WIDTH)
        self.blocks = nn.CellList([Block(mended) for _ in range(2)])
        self.norm, self.head = layer_norm(), nn.Dense(WIDTH, VOCABULARY)

    def construct(self, tokens):
        x = self.tokens(tokens) + self.positions(ops.arange(LENGTH))
        for block in self.blocks:
            x = block(x)
        return self.head(self.norm(x))


def record(mended):
    model, start, output = Transformer(mended), np.load("start.npz"), "mended" if mended else "port"
    for name, parameter in model.parameters_and_names():
        cell, _, own = name.rpartition(".")
        parameter.set_data(ms.Tensor(start[f"{cell}.{TORCH_NAMES.get(own, own)}"]))
    optimizer = nn.Adam(model.trainable_params(), learning_rate=1e-3)

    def loss_of(batch):
        return ops.cross_entropy(model(batch[:, :-1]).reshape(-1, VOCABULARY), batch[:, 1:].reshape(-1))

    loss_and_gradients = ms.value_and_grad(loss_of, None, optimizer.parameters)
    debugger = PrecisionDebugger(task="statistics", level="mix", dump_path=f"{output}/dump")
    with TrainerMon({"output_dir": f"{output}/run"}).monitor(model, optimizer) as monitor:
        for batch in start["batches"]:
            debugger.start(model)
            loss, gradients = loss_and_gradients(ms.Tensor(batch, ms.int32))
            debugger.stop()
            debugger.step()
            optimizer(gradients)
            monitor.log(loss=loss)
            print(f"loss {float(loss):.6f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mended", action="store_true", help="use the exact GELU, as PyTorch does")
    record(parser.parse_args().mended)
