"""Where two runs part."""

from dumps_to_tb.diff.grad_probe import compare_probes
from dumps_to_tb.diff.result import Comparison
from dumps_to_tb.diff.tolerance import DEFAULT_RTOL, Tolerance
from dumps_to_tb.diff.walk import compare_runs

__all__ = ["DEFAULT_RTOL", "Comparison", "Tolerance", "compare_probes", "compare_runs"]
