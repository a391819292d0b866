"""Stand-ins for libraries that need an accelerator, with their published signatures and routes to torch.

Each does its attention one sequence at a time in float64, where no mode can see it, and keeps the logits in `SEEN`.
"""

import math
from itertools import pairwise

import torch
import torch.nn.functional as F

SEEN = []
"""For each call, the logits of each sequence."""


def product(query, key):
    """From (positions, heads, width) to (heads, rows, columns)."""
    key = key.double().repeat_interleave(query.shape[1] // key.shape[1], 1)
    return torch.einsum("qhd,khd->hqk", query.double(), key)


def offsets(logits, bottom_right):
    """How far each key lies to the right of the diagonal."""
    rows, columns = logits.shape[1:]
    return torch.arange(columns) - torch.arange(rows)[:, None] - (columns - rows if bottom_right else 0)


def band(logits, bottom_right, left=math.inf, right=math.inf):
    offset = offsets(logits, bottom_right)
    return logits.masked_fill((offset < -left) | (offset > right), -math.inf)


def attend(logits, values, sinks=None):
    """Of each sequence. The outputs are (positions, heads, width)."""
    if sinks is not None:
        logits = [torch.cat([one, sinks[:, None, None].expand(*one.shape[:2], 1)], -1) for one in logits]
        values = [F.pad(one, (0, 0, 0, 0, 0, 1)) for one in values]
    SEEN.append([one.detach() for one in logits])
    outputs = []
    for one, value in zip(logits, values, strict=True):
        weights = one.clamp_min(-1e30).softmax(-1) * (one > -math.inf)
        repeated = value.double().repeat_interleave(len(one) // value.shape[1], 1)
        outputs.append(torch.einsum("hqk,khd->qhd", weights, repeated).to(value.dtype))
    return outputs


def cut(tensor, bounds, lengths=None):
    bounds = [int(bound) for bound in bounds]
    pieces = [tensor[start:end] for start, end in pairwise(bounds)]
    return pieces if lengths is None else [piece[:length] for piece, length in zip(pieces, lengths, strict=True)]


def seen_logits(call=-1):
    """As (sequences, heads, rows, columns), padded with -inf."""
    rows, columns = (max(one.shape[axis] for one in SEEN[call]) for axis in (1, 2))
    padded = (F.pad(one, (0, columns - one.shape[2], 0, rows - one.shape[1]), value=-math.inf) for one in SEEN[call])
    return torch.stack(list(padded))


class Extension(torch.autograd.Function):
    """Runs `kernel(q, k, v)` as compiled code would: a mode sees only the look at the strides."""

    @staticmethod
    def forward(ctx, kernel, *tensors):
        tensors = [one if one.stride(-1) == 1 else one.contiguous() for one in tensors]
        with torch._C.DisableTorchFunction(), torch.enable_grad():
            ctx.inputs = [one.detach().requires_grad_() for one in tensors]
            with torch.autograd.graph.saved_tensors_hooks(lambda one: one.detach(), lambda one: one):
                ctx.output = kernel(*ctx.inputs)
            return ctx.output.detach()

    @staticmethod
    def backward(ctx, gradient):
        return None, *torch.autograd.grad(ctx.output, ctx.inputs, gradient)
