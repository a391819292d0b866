"""`flex_attention`. Its `score_mod` and `mask_mod` are run once more, on the rows that we read."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from monitor.pytorch.attention.compiled import CompiledCall
from monitor.pytorch.attention.operands import Unreadable, query_and_key
from monitor.pytorch.measure.scores import Scores, batched
from monitor.pytorch.modes import put_modes, take_modes
from monitor.recording.attention import DROPPED


def reader(call: CompiledCall) -> Callable[[], Tensor] | None:
    """If the call is a compiled `flex_attention`, or the one that `flex_attention` compiles when it runs eagerly."""
    function = getattr(sys.modules.get("torch.nn.attention.flex_attention"), "flex_attention", None)
    if function is None:
        return None
    bound, caller = call.bound, call.caller
    if bound.func is function:
        return lambda: _logits(inspect.signature(function).bind(*bound.args, **bound.keywords).arguments, True)
    if caller is not None and caller.f_code is inspect.unwrap(function).__code__:
        return lambda: _logits(caller.f_locals, False)
    return None


def _logits(given: Mapping[str, Any], is_compiled: bool) -> Tensor:
    scores = batched(*query_and_key(given["query"], given["key"], (0, 1)), given.get("scale"))
    if (score_mod := given.get("score_mod")) is not None:
        scores.values = _run(score_mod, scores, scores.values).to(scores.values.dtype).contiguous()
    if (mask := given.get("block_mask")) is not None:
        kept = _run(mask.mask_mod, scores).bool()
        if is_compiled:  # the eager path goes by `mask_mod` alone
            kept = kept & _in_blocks(scores, mask.kv_num_blocks, mask.kv_indices, mask.BLOCK_SIZE)
            if mask.full_kv_num_blocks is not None:
                kept |= _in_blocks(scores, mask.full_kv_num_blocks, mask.full_kv_indices, mask.BLOCK_SIZE)
        scores.values = scores.values.masked_fill(~kept, DROPPED)
    return scores.values


def _in_blocks(scores: Scores, counts: Tensor, indices: Tensor, size: tuple[int, int]) -> Tensor:
    """Each row of blocks lists its columns of blocks: the first `counts` of its `indices`."""
    counts, indices = counts[(None,) * (3 - counts.dim())], indices[(None,) * (4 - indices.dim())]
    items = scores.sample.items.clamp_max(len(counts) - 1)[:, None]
    rows = (scores.sample.rows // size[0]).clamp_max(counts.shape[2] - 1)
    counts, indices = counts[items, :, rows], indices[items, :, rows].long()
    spare = -(-len(scores.columns) // size[1])
    is_listed = torch.arange(indices.shape[-1], device=indices.device) < counts[..., None]
    table = indices.new_zeros((*indices.shape[:-1], spare + 1), dtype=torch.bool)
    table.scatter_(-1, indices.clamp(0, spare).masked_fill(~is_listed, spare), True)
    return table[..., scores.columns // size[1]].transpose(1, 2)


def _run(function: Callable[..., Tensor], scores: Scores, *values: Tensor) -> Tensor:
    """The function is written for one score, and its batch item, head, row and column."""
    heads = torch.arange(scores.values.shape[1], device=scores.values.device)
    for axis in (3, 2, 1, 0):
        function = torch.vmap(function, (*(0 for _ in values), *(0 if at == axis else None for at in range(4))))
    users_modes = take_modes()
    try:
        with torch._C._EnableTorchFunction(), _Lookups():
            return function(*values, scores.sample.items, heads, scores.sample.rows[0], scores.columns)
    except Exception as error:
        raise Unreadable(f"Its score_mod or mask_mod raised {type(error).__name__} outside the kernel") from error
    finally:
        put_modes(users_modes)


class _Lookups(TorchFunctionMode):
    """Lets `table[row]` take a tensor for a number.

    The kernel skips masked blocks and we do not, so an index may lie outside its table. On a device that would end
    the process.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__getitem__:
            table, indices = args[0], args[1] if isinstance(args[1], tuple) else (args[1],)
            if all(isinstance(index, Tensor | int) for index in indices):
                places = [_inside(index, table, axis) for axis, index in enumerate(indices)]
                return torch.ops.aten.index(table, places)
        return func(*args, **(kwargs or {}))


def _inside(index: Tensor | int, table: Tensor, axis: int) -> Tensor:
    if not isinstance(index, Tensor):
        index = torch.full((), index, device=table.device)
    return index.long().clamp(-table.shape[axis], table.shape[axis] - 1)
