"""What a dumped call can do to NaN and Inf, judged by its name and the extremes of its tensors."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from enum import Flag, auto

from monitor.records.dump import EntryName, Leaf


class Holds(Flag):
    NOTHING = 0
    NAN = auto()
    PLUS = auto()
    MINUS = auto()


def _names(text: str) -> frozenset[str]:
    """Spelt as `EntryName.operation` does."""
    return frozenset(text.replace("_", "").split())


ALLOCATES = re.compile(r"(new)?empty(like|strided|permuted|withformat)?|resize(as)?")
ATTENDS = re.compile(r".*(softmax|attention|attn).*")
CASTS = _names("to to_copy type type_as astype cast half float bfloat16 double copy setitem")
MOVES = CASTS | _names(
    """
    tensor as_tensor asarray scalar_tensor new_tensor from_numpy lift_fresh full full_like new_full fill fill_diagonal
    masked_fill index_fill where pad constant_pad_nd threshold nan_to_num clamp clamp_min clamp_max
    view view_as reshape reshape_as unsafe_view flatten unflatten squeeze unsqueeze expand expand_as expand_dims
    broadcast_to broadcast_tensors permute transpose t mt swapaxes movedim contiguous clone detach alias data cpu cuda
    npu pin_memory requires_grad as_strided getitem select slice narrow split split_with_sizes tensor_split chunk unbind
    index index_select masked_select gather take take_along_dim cat stack hstack vstack repeat repeat_interleave tile
    flip roll triu tril diag diag_embed diagonal unfold index_put index_copy scatter masked_scatter slice_scatter
    select_scatter put set sort topk
    identity stop_gradient strided_slice unstack swapdims move_to gather_d gather_nd gather_elements pad_v3 fill_v2
    tensor_scatter_update scatter_nd_update clip_by_value assign
    """
)
"""They place values and compute none, so only a cast among them can make a NaN or Inf that was not asked for."""
ELEMENTWISE = _names("add sub mul div neg abs pow square max min maximum minimum amax amin cummax cummin")
LOGARITHMS = _names("log log2 log10")
_ADDS_MASKS = CASTS | _names("add sub mul div baddbmm log_softmax")
_OVERWRITES = _names(
    "copy foreach_copy fill zero foreach_zero normal uniform trunc_normal kaiming_uniform kaiming_normal constant "
    "xavier_uniform xavier_normal random exponential zeros ones set assign"
)
_READS_SHAPE_ONLY = re.compile(r"new(zeros|ones|full|tensor)|(zeros|ones|full|rand|randn|randint)like")
_RECEIVES_FIRST = re.compile(r"i?recv|broadcast|scatter|allgather.*|reducescatter.*|alltoall.*|batchisendirecv")
_COMMUNICATES = _names("all_reduce all_gather reduce_scatter all_to_all broadcast receive neighbor_exchange")
_BUFFER_KEYWORDS = frozenset({"output", "output_tensor", "output_tensor_list", "tensor_list", "gather_list"})
_LOWEST = (65504.0, 3.3895313892515355e38, 3.4028234663852886e38, 1.7976931348623157e308)


def holds(leaf: Leaf) -> Holds:
    """Mean and Norm are not asked: they overflow for finite data."""
    if not leaf.is_tensor:
        return Holds.NOTHING
    high, low = leaf.number("Max") or 0.0, leaf.number("Min") or 0.0
    if math.isnan(high) or math.isnan(low) or leaf.number("nans"):
        return Holds.NAN
    if high < math.inf and low > -math.inf:
        return Holds.PLUS if leaf.number("infs") else Holds.NOTHING
    return (Holds.PLUS if high == math.inf else Holds.NOTHING) | (Holds.MINUS if low == -math.inf else Holds.NOTHING)


def described(leaf: Leaf) -> str:
    counts = [f"{count:.0f} {word}" for word, key in (("NaN", "nans"), ("Inf", "infs")) if (count := leaf.number(key))]
    if counts:
        return f"{' and '.join(counts)} among {leaf.size} value{'s' * (leaf.size != 1)}"
    return {Holds.NAN: "NaN", Holds.MINUS: "-Inf"}.get(holds(leaf), "Inf")


def is_collective(name: EntryName) -> bool:
    return name.prefix.endswith("Distributed") or (name.prefix == "Primitive" and name.operation in _COMMUNICATES)


def read_inputs(name: EntryName, inputs: Sequence[Leaf]) -> list[Leaf]:
    """Those whose values the call uses: not what it overwrites, nor what only lends its shape."""
    if name.is_module or name.direction != "forward":
        return list(inputs)
    operation, unread = name.operation, {"out"}
    if name.prefix.endswith("Distributed"):
        unread |= _BUFFER_KEYWORDS
        if operation == "gather":
            unread.add("1")
        elif _RECEIVES_FIRST.fullmatch(operation):
            unread |= {"0", "p2p_op_list"} if "gather" in operation else {"0", "p2p_op_list", "tensor"}
    elif operation in _OVERWRITES or _READS_SHAPE_ONLY.fullmatch(operation) or ALLOCATES.fullmatch(operation):
        unread |= {"0", "tensor"}
    elif operation in ("to", "typeas", "viewas", "reshapeas", "expandas"):
        unread |= {"1", "other"}
    elif any(leaf.path == ("beta",) and leaf.number("value") == 0 for leaf in inputs) and operation.endswith("mm"):
        unread |= {"0", "input"}
    return [leaf for leaf in inputs if not (leaf.path and leaf.path[0] in unread)]


def looks_like_mask(leaf: Leaf) -> bool:
    return leaf.number("Max") in (0, -math.inf) and not leaf.get("requires_grad")


def makes_mask(operation: str, inputs: Sequence[Leaf], output: Leaf) -> bool:
    """Whether arithmetic on finite tensors was meant to give this infinity."""
    tensors, made = [leaf for leaf in inputs if leaf.is_tensor], holds(output)
    if made not in (Holds.PLUS, Holds.MINUS):
        return False
    if operation in ELEMENTWISE and any(leaf.number("value") in (math.inf, -math.inf) for leaf in inputs):
        return all(leaf.number("Max") == leaf.number("Min") and not leaf.get("requires_grad") for leaf in tensors)
    if made == Holds.PLUS:
        return False
    if operation in LOGARITHMS:
        return len(tensors) == 1 and _is_zeros_and_ones(tensors[0])
    if operation == "mul" and not all(is_floor(leaf) or _is_zeros_and_ones(leaf) for leaf in tensors):
        return False
    return operation in _ADDS_MASKS and any(map(is_floor, inputs))


def _is_zeros_and_ones(leaf: Leaf) -> bool:
    if leaf.get("requires_grad") or (leaf.number("Min"), leaf.number("Max")) != (0, 1):
        return False
    mean, norm = leaf.number("Mean"), leaf.number("Norm")
    # Between 0 and 1, only those two equal their squares. msprobe takes statistics in the tensor's own precision.
    slack = 0.02 if leaf.dtype.endswith("16") else 1e-4
    return mean is None or norm is None or math.isclose(norm * norm, mean * leaf.size, rel_tol=slack)


def is_floor(leaf: Leaf) -> bool:
    """Whether its least value stands for -Inf: the lowest number of a dtype, or a round one such as -1e9."""
    depth = -(leaf.number("Min" if leaf.is_tensor else "value") or 0.0)
    if not 9e3 < depth < math.inf or (leaf.number("Max") or 0.0) > depth / 100:
        return False
    exponent = math.log10(depth)
    is_round = abs(exponent - round(exponent)) < 0.002 and (exponent > 8.9 or leaf.number("Max") == 0)
    return is_round or any(math.isclose(depth, lowest, rel_tol=0.005) for lowest in _LOWEST)
