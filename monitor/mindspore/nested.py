"""Finds the tensors in a cell's arguments or output."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from mindspore import Tensor

from monitor.recording.nested import instances_in

tensors_in: Callable[[Any], list[Tensor]] = partial(instances_in, Tensor)
