"""Small results that wait on a device, to leave it together when the step has ended."""

from __future__ import annotations

from typing import Any

from mindspore import Tensor, ops


class Parcel:
    def __init__(self, shape: tuple[int, ...]) -> None:
        self.shape = shape
        self.values: Any = None

    def ready(self) -> bool:
        return self.values is not None

    def result(self) -> Any:
        if self.values is None:
            raise RuntimeError("the numbers never left their device")
        return self.values


class Outbox:
    def __init__(self) -> None:
        self._waiting: dict[Any, list[tuple[Parcel, Tensor]]] = {}

    def add(self, tensor: Tensor) -> Parcel:
        """For a float32 or int32 tensor of our own, which nothing will change."""
        parcel = Parcel(tuple(tensor.shape))
        self._waiting.setdefault(tensor.dtype, []).append((parcel, tensor.reshape((-1,))))
        return parcel

    def send(self) -> None:
        """Waits for the device, once for each type."""
        waiting, self._waiting = self._waiting, {}
        for group in waiting.values():
            values, start = ops.concat([tensor for _, tensor in group]).asnumpy(), 0
            for parcel, tensor in group:
                parcel.values = values[start : start + tensor.size].reshape(parcel.shape).copy()
                start += tensor.size
