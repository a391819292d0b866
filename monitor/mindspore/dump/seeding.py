"""Makes two runs comparable."""

from __future__ import annotations

import os
import sys
from typing import Any

import mindspore as ms
from mindspore import mint, nn, ops
from mindspore.common.seed import _get_graph_seed
from mindspore.ops._primitive_cache import _PRIM_CACHE

from monitor.dumping.seeding import NPU_ENVIRONMENT
from monitor.mindspore.arrays import device_target
from monitor.recording.patches import Patch, remove_all

_CELLS = ("Dropout", "Dropout1d", "Dropout2d", "Dropout3d")

_patches: list[Patch] = []


def seed_all(seed: int, deterministic: bool, rm_dropout: bool) -> None:
    ms.set_seed(seed)
    ms.manual_seed(seed)  # mint's generator
    if deterministic != (ms.get_context("deterministic") == "ON"):
        ms.set_deterministic(deterministic)
    if device_target() == "Ascend":
        os.environ.update(NPU_ENVIRONMENT)
    remove_all(_patches)
    _patches.append(Patch(ops.Dropout, "__init__", _seeded(ops.Dropout.__init__)))
    _PRIM_CACHE.clear()  # its kernels would go on from where they were
    if rm_dropout:
        _remove_dropout()


def _seeded(initialise: Any) -> Any:
    """MindSpore's attention makes its dropout with no seed, and the kernel then takes one from the system."""

    def seeded(primitive: Any, keep_prob: Any = 0.5, Seed0: Any = 0, Seed1: Any = 0) -> None:
        seeds = (Seed0, Seed1) if Seed0 or Seed1 else _get_graph_seed(0, "dropout")
        initialise(primitive, keep_prob, *seeds)

    return seeded


def _remove_dropout() -> None:
    """The stand-ins are plain enough to be compiled."""
    cells = [getattr(space, name) for space in (nn, mint.nn) for name in _CELLS if hasattr(space, name)]
    _patches.extend(Patch(cell, "construct", _construct) for cell in cells)
    spaces = (ops, mint.nn.functional)
    functions = {
        id(getattr(space, name.lower())) for space in spaces for name in _CELLS if hasattr(space, name.lower())
    }
    for module in list(sys.modules.values()):
        names = [name for name, value in list(getattr(module, "__dict__", {}).items()) if id(value) in functions]
        _patches.extend(Patch(module, name, _dropout) for name in names)
    for kind in (ops.Dropout, ops.Dropout2D, ops.Dropout3D):
        _patches.append(Patch(kind, "__call__", _keeping_all(kind)))


def _construct(self: Any, x: Any) -> Any:
    return x


def _dropout(input: Any, p: float = 0.5, training: bool = True, seed: Any = None, inplace: bool = False) -> Any:
    return input


def _keeping_all(kind: Any) -> Any:
    call, keeps_all = kind.__call__, kind(keep_prob=1.0)
    return lambda _primitive, *args: call(keeps_all, *args)
