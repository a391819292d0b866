"""What it takes to call a module again."""

from __future__ import annotations

import copy
import random
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from monitor.pytorch.measure import readable
from monitor.pytorch.nested import map_tensors, tensors_in
from monitor.recording.calls import Site

MEMORY_BUDGET = 256 * 2**20
"""For each of: the inputs and gradients kept in a step, a replay's copies, and the arguments that it keeps."""
SMALL = 2**16
"""Bytes."""
GENERATORS = (random.Random, np.random.Generator, np.random.RandomState, torch.Generator)
_COPIED = {bool, int, float, *GENERATORS}


def size_of(tensor: Tensor) -> int:
    return tensor.numel() * tensor.itemsize


def version_of(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def detached(tensor: Tensor) -> Tensor:
    """It shares the memory and the version, and holds no graph."""
    return tensor.detach().requires_grad_(tensor.requires_grad)


def _is_small(value: Any) -> bool:
    return type(value) is Tensor and size_of(value) <= SMALL and readable(value)  # to copy freed memory would crash


def _kept(tensor: Tensor) -> Tensor:
    """A small one is copied, so that it may be changed in place."""
    return tensor.detach().clone().requires_grad_(tensor.requires_grad) if _is_small(tensor) else detached(tensor)


def counters_of(modules: Iterable[nn.Module]) -> dict[nn.Module, dict[str, Any]]:
    """Numbers, small tensors and generators as they are now, since a forward may move them on."""
    return {
        module: {
            name: _kept(value) if type(value) is Tensor else copy.deepcopy(value)
            for table in (vars(module), module._buffers)
            for name, value in table.items()
            if type(value) in _COPIED or (type(value) is Tensor and _is_small(value))
        }
        for module in modules
    }


class RandomState(NamedTuple):
    """Of all the global generators. Reading them waits for no device."""

    python: Any
    numpy: Any
    cpu: Tensor
    device: torch.device
    on_device: Tensor | None

    @classmethod
    def now(cls, device: torch.device) -> RandomState:
        on_device = None if device.type in ("cpu", "meta") else torch.get_device_module(device).get_rng_state(device)
        return cls(random.getstate(), np.random.get_state(legacy=False), torch.get_rng_state(), device, on_device)

    def restore(self) -> None:
        random.setstate(self.python)
        np.random.set_state(self.numpy)
        torch.set_rng_state(self.cpu)
        if self.on_device is not None:
            torch.get_device_module(self.device).set_rng_state(self.on_device, self.device)


@dataclass(eq=False)
class Moment:
    site: Site
    device: torch.device
    args: Any
    kwargs: dict[str, Any]
    versions: list[int]
    size: int
    random: RandomState
    autocast: dict[str, torch.dtype]
    grad_enabled: bool
    counters: dict[nn.Module, dict[str, Any]] = field(default_factory=dict)
    """Of some of the modules, from the start of the call."""
    key: object = field(default_factory=object)
    """For hooks, since a graph that the user keeps must not keep the inputs."""
    gradients: dict[int, Tensor | float] = field(default_factory=dict)
    """By the place of the output among its tensors. A number is the norm to make up for one that is past the budget."""

    @classmethod
    def now(cls, site: Site, device: torch.device, args: Any, kwargs: Any) -> Moment:
        args, kwargs = map_tensors(_kept, (args, kwargs))
        inputs = tensors_in((args, kwargs))
        kinds = filter(torch.amp.is_autocast_available, {"cpu", device.type})
        return cls(
            site,
            device,
            args,
            kwargs,
            list(map(version_of, inputs)),
            sum(map(size_of, inputs)),
            RandomState.now(device),
            {kind: torch.get_autocast_dtype(kind) for kind in kinds if torch.is_autocast_enabled(kind)},
            torch.is_grad_enabled(),
        )

    @property
    def inputs_changed(self) -> bool:
        return list(map(version_of, tensors_in((self.args, self.kwargs)))) != self.versions

    @contextmanager
    def again(self) -> Iterator[None]:
        """Leaves the random state changed."""
        with ExitStack() as stack:
            stack.enter_context(torch.set_grad_enabled(self.grad_enabled))
            for kind in filter(torch.amp.is_autocast_available, {"cpu", self.device.type}):
                dtype = self.autocast.get(kind)
                stack.enter_context(torch.autocast(kind, dtype, enabled=dtype is not None, cache_enabled=False))
            self.random.restore()
            yield
