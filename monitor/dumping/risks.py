"""How much a call can do to the numbers, judged by its name in either framework's spelling."""

from __future__ import annotations

import re

LEAST_RISK = {"ALL": 0, "FOCUS": 1, "CORE": 2}
"""By `risk_level`."""

_UNWRITTEN = "empty empty_like empty_strided empty_permuted new_empty new_empty_strided resize_ resize_as_"
_SHAPING = f"""{_UNWRITTEN}
    view view_as reshape reshape_as permute transpose t squeeze unsqueeze flatten unflatten expand
    expand_as broadcast_to contiguous detach clone chunk split split_with_sizes unbind narrow select slice __getitem__
    movedim swapaxes as_strided _unsafe_view cpu cuda npu pin_memory to type type_as float double zeros ones full
    zeros_like ones_like full_like new_zeros new_ones new_full arange tensor as_tensor
    expand_dims stop_gradient strided_slice unstack move_to Reshape Transpose Squeeze ExpandDims Flatten BroadcastTo
    Split StridedSlice Slice Unstack StopGradient Identity Zeros Ones ZerosLike OnesLike"""
_SELECTING = """eq ne lt le gt ge __eq__ __ne__ __and__ __or__ __xor__ __invert__ logical_and logical_or logical_not all
    any isnan isinf isfinite cat stack repeat tile flip roll tril triu where argmax argmin argsort nonzero copy_ zero_
    concat Concat Stack Tile Select Equal NotEqual Less LessEqual Greater GreaterEqual Tril Triu Argmax Argmin"""
_RISKS = dict.fromkeys(_SHAPING.split(), 0) | dict.fromkeys(_SELECTING.split(), 1)
_IN_PLACE = re.compile(
    r".*[^_]_|__setitem__|__i(add|sub|mul|matmul|div|truediv|floordiv|mod|pow|and|or|xor|[lr]shift)__"
)


def risk_of(name: str) -> int:
    return _RISKS.get(name, 2)


def works_in_place(name: str) -> bool:
    return bool(_IN_PLACE.fullmatch(name))


def leaves_unwritten(name: str) -> bool:
    """Whether its result is memory that nothing has written yet."""
    return name in _UNWRITTEN.split()
