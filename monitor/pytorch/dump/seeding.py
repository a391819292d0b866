"""Makes two runs comparable."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from monitor.dumping.seeding import NPU_ENVIRONMENT
from monitor.recording.patches import Patch, remove_all

_DROPOUTS = ("dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout")
_RECURRENT = ("lstm", "gru", "rnn_tanh", "rnn_relu")

_patches: list[Patch] = []


def seed_all(seed: int, deterministic: bool, rm_dropout: bool) -> None:
    torch.manual_seed(seed)  # seeds every device too
    torch.use_deterministic_algorithms(deterministic)
    if torch.cuda.is_available():
        os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
        torch.backends.cudnn.deterministic, torch.backends.cudnn.benchmark = True, False
    if hasattr(torch, "npu"):
        os.environ.update(NPU_ENVIRONMENT)
    remove_all(_patches)
    if rm_dropout:
        _remove_dropout()


def _remove_dropout() -> None:
    """Not a mode, which would hold in one thread only and switch off torch's fused inference path.

    The functions of `torch.nn.functional` all look their kernel up in `torch._VF` at each call, so a name that was
    imported earlier is covered too.
    """
    kernels: Any = torch._VF
    for name in (*_DROPOUTS, *(f"{name}_" for name in _DROPOUTS)):
        _patches.extend(Patch(owner, name, _with_zero(getattr(owner, name), 1, "p")) for owner in (kernels, torch))
    _patches.extend(Patch(kernels, name, _recurrent(getattr(kernels, name))) for name in _RECURRENT)
    attention = _with_zero(F.scaled_dot_product_attention, 4, "dropout_p")
    _patches.append(Patch(F, "scaled_dot_product_attention", attention))


def _with_zero(function: Callable[..., Any], position: int, keyword: str) -> Callable[..., Any]:
    @functools.wraps(function)
    def without_dropout(*args: Any, **kwargs: Any) -> Any:
        if len(args) > position:
            return function(*args[:position], 0.0, *args[position + 1 :], **kwargs)
        return function(*args, **{**kwargs, keyword: 0.0})

    return without_dropout


def _recurrent(function: Callable[..., Any]) -> Callable[..., Any]:
    """The probability is the only float among the arguments, and a packed sequence shifts its place."""
    return lambda *args: function(*(0.0 if type(value) is float else value for value in args))
