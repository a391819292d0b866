"""What it takes to call a module again."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from monitor.pytorch.inventory import Site
from monitor.pytorch.nested import map_tensors, tensors_in

MEMORY_BUDGET = 256 * 2**20
"""For each of: the inputs and gradients kept in a step, a replay's copies, and the arguments that it keeps."""
SMALL = 2**16
"""Bytes."""
_NUMBERS = (bool, int, float)


def size_of(tensor: Tensor) -> int:
    return tensor.numel() * tensor.itemsize


def version_of(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def detached(tensor: Tensor) -> Tensor:
    """It shares the memory and the version, and holds no graph."""
    return tensor.detach().requires_grad_(tensor.requires_grad)


def _is_small(value: Any) -> bool:
    return type(value) is Tensor and size_of(value) <= SMALL


def _kept(tensor: Tensor) -> Tensor:
    """A small one is copied, so that it may be changed in place."""
    return tensor.detach().clone().requires_grad_(tensor.requires_grad) if _is_small(tensor) else detached(tensor)


def counters_of(modules: Iterable[nn.Module]) -> dict[nn.Module, dict[str, Any]]:
    """Numbers and small tensors as they are now, since a forward may count its calls or keep a running mean."""
    return {
        module: {
            name: _kept(value) if type(value) is Tensor else value
            for table in (vars(module), module._buffers)
            for name, value in table.items()
            if type(value) in _NUMBERS or _is_small(value)
        }
        for module in modules
    }


def random_state(device: torch.device) -> list[Tensor]:
    """Of the CPU, and of the device if there is one. Reading them waits for nothing."""
    on_device = [] if device.type in ("cpu", "meta") else [torch.get_device_module(device).get_rng_state(device)]
    return [torch.get_rng_state(), *on_device]


def set_random_state(device: torch.device, states: list[Tensor]) -> None:
    torch.set_rng_state(states[0])
    for state in states[1:]:
        torch.get_device_module(device).set_rng_state(state, device)


@dataclass(eq=False)
class Moment:
    site: Site
    device: torch.device
    args: Any
    kwargs: dict[str, Any]
    versions: list[int]
    size: int
    random: list[Tensor]
    autocast: dict[str, torch.dtype]
    grad_enabled: bool
    counters: dict[nn.Module, dict[str, Any]] = field(default_factory=dict)
    """Of some of the modules, from the start of the call."""
    key: object = field(default_factory=object)
    """For hooks, since a graph that the user keeps must not keep the inputs."""
    gradients: dict[int, Tensor | float] = field(default_factory=dict)
    """By the place of the output among its tensors. Only the loss scale is kept of one that is past the budget."""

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
            random_state(device),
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
            set_random_state(self.device, self.random)
            yield
