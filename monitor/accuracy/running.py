"""Runs one call with torch, forward and backward."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from monitor.accuracy.calls import Array, Call, CannotCheck, Symbol, leaves_in, mapped
from monitor.accuracy.formats import FORMATS, INTEGERS

_CONSTANTS = {
    "dtype": (*FORMATS, *INTEGERS),
    "layout": ("strided",),
    "memory_format": ("contiguous_format", "preserve_format", "channels_last", "channels_last_3d"),
}
_DROPPED_KEYWORDS = ("pin_memory", "non_blocking", "requires_grad")
_NO_MODE = nullcontext()


@dataclass(frozen=True)
class Setting:
    """In what precision a call runs, and where."""

    wide: str | None = None
    """The dtype that every float takes. None keeps them as recorded."""
    narrow: str | None = None
    """The dtype to which its inputs are rounded before they are widened, as autocast did."""
    autocast: str | None = None
    device: str = "cpu"

    def dtype(self, name: str) -> torch.dtype:
        if self.wide and name in FORMATS:
            name = "complex128" if "complex" in name else self.wide
        return constant(Symbol("dtype", name))


def constant(symbol: Symbol) -> Any:
    if symbol.name not in _CONSTANTS.get(symbol.kind, ()):
        raise CannotCheck(f"The {symbol.kind} {symbol.name[:60]} is not supported.")
    return getattr(torch, symbol.name)


def dtype_name(tensor: Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def as_numpy(tensor: Tensor) -> np.ndarray:
    tensor = tensor.detach().cpu().resolve_conj().resolve_neg()
    tensor = tensor if tensor.layout is torch.strided else tensor.to_dense()
    return (tensor.float() if tensor.is_floating_point() and tensor.element_size() < 4 else tensor).numpy()


def as_array(value: Any) -> Any:
    return Array(dtype_name(value), tuple(value.shape), as_numpy(value)) if isinstance(value, Tensor) else value


class Run:
    """`mode` is on while the operator runs, and not while its arguments are made."""

    def __init__(
        self,
        function: Callable[..., Any],
        call: Call,
        setting: Setting,
        mode: AbstractContextManager[Any] = _NO_MODE,
        *,
        with_graph: bool = False,
    ) -> None:
        self._setting, self._with_graph = setting, with_graph
        self.leaves: list[Tensor] = []
        """One for each of the call's tensors."""
        self._copies: set[Any] = set()
        args, kwargs = mapped(placed(call), self._argument)
        autocast = setting.autocast and torch.autocast(
            torch.device(setting.device).type, setting.dtype(setting.autocast)
        )
        with torch.set_grad_enabled(with_graph), autocast or _NO_MODE, self._plain_kernels(), mode:
            result = function(*args, **kwargs)
        if result is None and args:
            result = args[0]
        self.outputs: list[Any] = list(leaves_in(result))

    def overwrite(self, recorded: Sequence[Any]) -> None:
        """A backward reads the results that its forward saved, and will find these."""
        for output, array in zip(self.outputs, recorded, strict=False):
            if isinstance(output, Tensor) and isinstance(array, Array) and array.shape == output.shape:
                output.data.copy_(self._tensor(array))

    def gradients(
        self, given: Sequence[Array | None], mode: AbstractContextManager[Any] = _NO_MODE, *, are_totals: bool = False
    ) -> list[Tensor | None]:
        """That of each of the call's tensors, and then those that leave its last autograd node.

        With `are_totals`, a result that another is computed from was given that one's share too.
        """
        pairs = [
            (output, self._tensor(gradient).to(output.dtype).reshape(output.shape))
            for output, gradient in zip(self.outputs, given, strict=False)
            if gradient is not None and isinstance(output, Tensor) and output.requires_grad
        ]
        if not pairs:
            raise CannotCheck("The reference has no backward for the gradients that were recorded.")
        outputs, gradients = zip(*pairs, strict=True)
        last: list[Tensor | None] = []
        hooks = [outputs[0].grad_fn.register_hook(lambda results, _: last.extend(mapped(results, _copied)))]
        hooks += [output.register_hook(lambda _, total=total: total) for output, total in pairs if are_totals]
        wanted = [leaf for leaf in self.leaves if leaf.requires_grad]
        with self._plain_kernels(), mode:
            found = iter(torch.autograd.grad(outputs, wanted, gradients, retain_graph=True, allow_unused=True))
        for hook in hooks:
            hook.remove()
        return [*(next(found) if leaf.requires_grad else None for leaf in self.leaves), *last]

    def node_order(self) -> list[int] | None:
        """Where the call made one autograd node: the numbers of its tensors, in that node's order."""
        nodes: set[Any] = {one.grad_fn for one in self.outputs if isinstance(one, Tensor) and one.grad_fn}
        targets = [target for node in nodes for target, _ in node.next_functions if target]
        if len(nodes) != 1 or not self._copies.issuperset(targets):
            return None
        numbers = {id(leaf): number for number, leaf in enumerate(self.leaves)}
        return [numbers[id(target.next_functions[0][0].variable)] for target in targets]

    @contextmanager
    def _plain_kernels(self) -> Iterator[None]:
        """oneDNN may be set to less precision, and it hides the steps of a recurrent layer."""
        onednn: Any = torch.backends.mkldnn
        before = onednn.enabled
        onednn.enabled = before and not self._setting.wide
        try:
            yield
        finally:
            onednn.enabled = before

    def _argument(self, value: Any) -> Any:
        if isinstance(value, Symbol):
            if value.kind == "device":
                return torch.device(self._setting.device)
            return self._setting.dtype(value.name) if value.kind == "dtype" else constant(value)
        if not isinstance(value, Array):
            return value
        setting, leaf = self._setting, self._tensor(value)
        if setting.narrow and leaf.is_floating_point() and leaf.dim():
            leaf = leaf.to(constant(Symbol("dtype", setting.narrow))).to(leaf.dtype)
        self.leaves.append(leaf)
        if not (self._with_graph and value.requires_grad and value.is_inexact):
            return leaf
        with torch.enable_grad():
            copy = leaf.requires_grad_().clone()  # a leaf may not be changed in place
        self._copies.add(copy.grad_fn)
        return copy

    def _tensor(self, array: Array) -> Tensor:
        if array.values is None:
            raise CannotCheck("The dump lacks the values of one of its tensors.")
        held = torch.from_numpy(np.array(array.values, order="C"))
        return held.to(self._setting.dtype(array.dtype)).to(self._setting.device)


def _copied(gradient: Tensor | None) -> Tensor | None:
    return None if gradient is None else gradient.detach().clone()


def placed(call: Call) -> tuple[list[Any], dict[str, Any]]:
    """Its arguments, with each way to name a device made a `Symbol`."""
    here, args = Symbol("device", ""), list(call.args)
    kwargs = {key: here if key == "device" else value for key, value in call.kwargs.items()}
    if call.label == "Tensor.to" and len(args) > 1 and type(args[1]) in (str, int):
        args[1] = here
    if call.label == "Tensor.type" and len(args) > 1 and isinstance(args[1], str):
        args[1] = args[1].replace(".cuda.", ".").replace(".npu.", ".")
    return args, {key: value for key, value in kwargs.items() if key not in _DROPPED_KEYWORDS}
