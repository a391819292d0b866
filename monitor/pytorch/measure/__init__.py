"""From torch tensors to pending numbers, on any device, without waiting for it."""

from monitor.pytorch.measure.layouts import local, readable, widened
from monitor.pytorch.measure.meter import Meter, Scale
from monitor.pytorch.measure.transfer import fetch, fetch_scalar

__all__ = ["Meter", "Scale", "fetch", "fetch_scalar", "local", "readable", "widened"]
