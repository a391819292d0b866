"""The task grad_probe, from the gradients that an optimizer is called with."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from mindspore import Tensor

from monitor.config.dump_settings import DumpSettings
from monitor.dumping import grad_probe
from monitor.dumping.disk import Budget
from monitor.messages import InputError, logger
from monitor.mindspore.arrays import device_target, wait
from monitor.mindspore.dump.cells import OPTIMIZERS, parameter_names
from monitor.mindspore.dump.tensors import checksum, elements, measure
from monitor.mindspore.process import in_graph_mode, is_distributed, own_rank
from monitor.recording.patches import Patch
from monitor.recording.readings import Reading


class GradProbe(grad_probe.GradProbe):
    """Given an optimizer, it goes by `Parameter.name`; given a model, by the parameters' paths in it."""

    def __init__(self, settings: DumpSettings, root: Path, budget: Budget, models: Sequence[Any], step: int) -> None:
        if in_graph_mode():
            raise InputError("The task grad_probe needs PyNative mode. In graph mode, TrainerMon records gradients.")
        optimizers = [model for model in models if isinstance(model, OPTIMIZERS)]
        self._names = {id(one): one.name for optimizer in optimizers for one in optimizer.parameters}
        self._names |= parameter_names([model for model in models if not isinstance(model, OPTIMIZERS)])
        super().__init__(settings, root, budget, step, None if is_distributed() else set(self._names.values()))
        self._models = [weakref.ref(model) for model in models]
        self._was_called = False
        # Not a hook, which `jit` would compile.
        self._handles += [Patch(kind, "__call__", self._wrapper(kind)) for kind in OPTIMIZERS]

    def close(self, failure: BaseException | None = None) -> None:
        if not (self._closed or self._was_called or failure):
            logger.warning("grad_probe saw no step: the optimizer was never called, or only in compiled code.")
        super().close()

    def _wrapper(self, kind: Any) -> Callable[..., Any]:
        earlier = vars(kind).get("__call__")

        def call(optimizer: Any, /, *args: Any, **kwargs: Any) -> Any:
            if not self._closed:
                if device_target() == "CPU":
                    wait()
                try:
                    self._record(optimizer, args[0] if args else next(iter(kwargs.values()), ()))
                except Exception as error:
                    self._fail(error)
            if earlier:
                return earlier(optimizer, *args, **kwargs)
            inherited: Any = super(kind, optimizer)
            return inherited.__call__(*args, **kwargs)

        return call

    def _record(self, optimizer: Any, gradients: Sequence[Any]) -> None:
        names = [self._names.get(id(parameter)) for parameter in optimizer.parameters]
        if not any(names) or not any(model() is not None for model in self._models):
            return
        self._was_called = True
        pairs = ((name, one) for name, one in zip(names, gradients, strict=False) if name and self._wants(name))
        arrays = ((name, elements(one)) for name, one in pairs if isinstance(one, Tensor))
        self._add(optimizer, own_rank(), ((name, array) for name, array in arrays if array is not None and array.size))

    def _measure(self, gradient: Any) -> Reading:
        return measure(gradient)

    def _checksum(self, gradient: Any) -> str:
        return checksum(gradient.astype(np.float32), "md5")

    def _is_positive(self, gradient: Any) -> Any:
        return np.asarray(gradient > 0)

    def _comparable(self, gradient: Any) -> Any:
        return gradient.astype(np.float64)
