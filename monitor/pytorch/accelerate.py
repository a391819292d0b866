"""Finds the GradScaler that Accelerate keeps out of the user's sight."""

from __future__ import annotations

import gc
import sys
from collections.abc import Sequence
from typing import Any

from torch.amp.grad_scaler import GradScaler

from monitor.pytorch.stacks import is_a


def find_scaler(optimizers: Sequence[Any]) -> GradScaler | None:
    """For optimizers as they were before `prepare` or as it returned them, and also before it has run."""
    try:
        return _search(optimizers)
    except AttributeError:  # a release that keeps these elsewhere; the scaler is then noticed at its first step
        return None


def _search(optimizers: Sequence[Any]) -> GradScaler | None:
    prepared = [one for one in optimizers if is_a(one, "AcceleratedOptimizer")]
    accelerators = [] if prepared or not optimizers else _accelerators()
    own = set(map(id, optimizers))
    prepared += [one for accelerator in accelerators for one in accelerator._optimizers if id(one.optimizer) in own]
    if prepared:
        return next((one.scaler for one in prepared if isinstance(one.scaler, GradScaler)), None)
    # One that is in use belongs to another training, whose scale would falsify our gradients.
    scalers = [one.scaler for one in accelerators if isinstance(one.scaler, GradScaler) and not one._optimizers]
    unused = [scaler for scaler in scalers if getattr(scaler, "_scale", None) is None]
    return unused[0] if len(unused) == 1 else None


def _accelerators() -> list[Any]:
    """Accelerate lists them nowhere, so the collector is asked; but only in a process that trains in float16."""
    library = sys.modules.get("accelerate")
    if library is None or library.state.AcceleratorState._shared_state.get("_mixed_precision") != "fp16":
        return []
    classes = (library.Accelerator, *library.Accelerator.__subclasses__())
    return [one for one in gc.get_referrers(*classes) if type(one) in classes and hasattr(one, "_optimizers")]
