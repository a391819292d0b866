"""Where two dumps part."""

from dumps_to_tb.compare.walk import compare_dumps
from dumps_to_tb.naming.mapping import Mapping

__all__ = ["Mapping", "compare_dumps"]
