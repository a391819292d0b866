"""A transformer's dump of any size, with random statistics, written by the debugger's own writer.

It has what makes the search for an origin slow: a -Inf mask in every block, memory from `torch.empty`, and the NaN only
in the last tenth of the backward.
"""

from __future__ import annotations

import json
import math
import random
from collections import Counter
from pathlib import Path

from monitor.records.dump_writer import DumpWriter

_BLOCK = {
    "norm1.LayerNorm": ["Functional.layer_norm"],
    "attention.qkv.Linear": ["Functional.linear"],
    "attention.core.Attention": [
        *("Torch.empty", "Tensor.view", "Tensor.transpose", "Torch.matmul", "Tensor.masked_fill"),
        *("Functional.softmax", "Torch.matmul", "Tensor.reshape"),
    ],
    "attention.out.Linear": ["Functional.linear"],
    "norm2.LayerNorm": ["Functional.layer_norm"],
    "mlp.fc1.Linear": ["Functional.linear"],
    "mlp.act.GELU": ["Functional.gelu", "Tensor.__mul__"],
    "mlp.fc2.Linear": ["Functional.linear"],
}
_MASKED = {"Min": -math.inf, "Mean": -math.inf, "Norm": math.inf, "infs": 523776}
_SPOILT = dict.fromkeys(("Max", "Min", "Mean", "Norm"), math.nan) | {"nans": 4096}
_FRAMEWORK = (
    "File /venv/site-packages/torch/nn/modules/module.py, line 1789, in _call_impl, \n return forward_call(*args)"
)


def write_dump(root: Path, calls: int, *, changed: bool = False) -> str:
    """Returns the origin of its NaN. With `changed`, a call in the middle of the forward computes something else."""
    header = {"task": "statistics", "level": "mix", "framework": "pytorch", "dump_data_dir": None}
    writer, rng = DumpWriter(root / "step0" / "rank0", header), random.Random(0)
    forward = list(_forward_calls(calls // 2))

    def tensor(scale: float = 1.0) -> dict[str, object]:
        high, low, mean, norm = (value * scale * rng.uniform(0.9, 1.1) for value in (4, -4, 1e-3, 2048))
        kind = {"type": "torch.Tensor", "dtype": "torch.bfloat16", "shape": [4, 1024, 1024]}
        return kind | {"Max": high, "Min": low, "Mean": mean, "Norm": norm, "requires_grad": True}

    value = tensor()
    odd = next(name for name, _, _ in forward[len(forward) // 2 :] if "gelu" in name) if changed else None
    for name, parent, frames in forward:
        inputs = [value, tensor(0.01), tensor(0.01)] if "linear" in name or "_norm" in name else [value]
        value = tensor(1.5 if name == odd else 1) | (_MASKED if "masked_fill" in name else {})
        content = {"input_args": inputs, "input_kwargs": {}, "output": [value], "is_recompute": False}
        writer.add(name, json.dumps(content), parent, frames)
    apis = [call for call in forward if not call[0].startswith("Module")]
    origin = next(name for name, _, _ in apis[len(apis) // 10 :] if "softmax" in name).replace("forward", "backward")
    is_spoilt = False
    for name, parent in _backward_calls(forward):
        arriving, is_spoilt = value, is_spoilt or name == origin
        value = tensor(1e-4) | (_SPOILT if is_spoilt else {})
        writer.add(name, json.dumps({"input": [arriving], "output": [value, tensor(1e-4)]}), parent, None)
    writer.mark(complete=True)
    writer.close()
    return origin


def _forward_calls(count: int):
    """Name, parent and stack. A model of 96 blocks runs once for each micro-batch."""
    numbers, stacks = Counter(), {}

    def stack(line: str) -> tuple[str, ...]:
        own = f"File /job/model.py, line {len(stacks) + 10}, in forward, \n x = {line}(x)"
        return stacks.setdefault(
            line, (own, *[_FRAMEWORK] * 8, "File /job/train.py, line 20, in <module>, \n model(x)")
        )

    blocks = math.ceil(count / (1 + sum(1 + len(apis) for apis in _BLOCK.values())))
    for micro_batch in range(math.ceil(blocks / 96)):
        model = f"Module.decoder.Decoder.forward.{micro_batch}"
        for layer in range(min(96, blocks - 96 * micro_batch)):
            block = f"Module.decoder.layers.{layer}.Block.forward.{micro_batch}"
            for part, apis in _BLOCK.items():
                module = f"Module.decoder.layers.{layer}.{part}.forward.{micro_batch}"
                for api in apis:
                    yield f"{api}.{numbers[api]}.forward", module, stack(api)
                    numbers[api] += 1
                yield module, block, stack(part)
            yield block, model, stack("block")
        yield model, None, stack("decoder")


def _backward_calls(forward):
    """In reverse, but with a module still after its calls."""
    children = {}
    for name, parent, _ in forward:
        children.setdefault(parent, []).append(name)

    def within(parent):
        for name in reversed(children.get(parent, [])):
            yield from within(name)
            yield name.replace("forward", "backward"), parent and parent.replace("forward", "backward")

    return within(None)
