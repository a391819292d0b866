"""Where two dumps part."""

from dumps_to_tb.compare.mapping import Mapping
from dumps_to_tb.compare.walk import compare_dumps

__all__ = ["Mapping", "compare_dumps"]
