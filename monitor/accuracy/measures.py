"""msprobe's measures of one result. They inform, and serve `--baseline`; the error bound decides."""

from __future__ import annotations

import numpy as np

from monitor.accuracy.bound import differing, widened
from monitor.accuracy.formats import FORMATS

_LIMITS = {
    "float16": (2.0**-10, 2.0**-16, 2.0**-10, 1),
    "bfloat16": (2.0**-10, 1e-16, 2.0**-8, 1),
    "float32": (2.0**-20, 2.0**-30, 2.0**-20, 32),
}
"""What counts as a small value, the absolute error allowed there, the relative error elsewhere, and the ULPs."""


def measures(actual: np.ndarray, expected: np.ndarray, dtype: str) -> dict[str, float]:
    if not actual.size:
        return {}
    differs = differing(actual, expected, dtype)
    found = {"mismatches": differs.mean()}
    if dtype in FORMATS:
        actual, expected = widened(actual), widened(expected)
        finite = np.isfinite(actual) & (np.abs(expected) <= FORMATS[dtype].largest)
        found["non_finite_errors"] = _share(differs[~finite])
        if finite.any():
            with np.errstate(all="ignore"):
                found |= _of_finite(actual[finite], expected[finite], dtype)
    return {key: float(value) for key, value in found.items()}


def _of_finite(actual: np.ndarray, expected: np.ndarray, dtype: str) -> dict[str, float]:
    small, absolute_limit, relative_limit, ulp_limit = _LIMITS.get(dtype, _LIMITS["float32"])
    difference, size = actual - expected, np.abs(expected)
    error, is_small = np.abs(difference), size <= small
    relative = np.where(error == 0, 0, error / size)
    usual, ulps = relative[~is_small], error / FORMATS[dtype].spacing(expected)
    lengths = np.linalg.norm(actual) * np.linalg.norm(expected)
    small_errors = _share(error[is_small] > absolute_limit)
    return {
        "cosine": np.vdot(actual, expected).real / lengths if lengths else float(not error.any()),
        "max_error": error.max(),
        "within_hundredth": _share(relative < 1e-2),
        "within_thousandth": _share(relative < 1e-3),
        "within_ten_thousandth": _share(relative < 1e-4),
        "balance": abs(np.sign(difference.real).mean()),
        "rms": np.sqrt(np.mean(size**2)),
        "rmse": np.sqrt(np.mean(error**2)),
        "small_value_errors": small_errors,
        "max_relative": usual.max(initial=0),
        "mean_relative": usual.sum() / max(usual.size, 1),
        "relative_errors": _share(usual > relative_limit),
        "absolute_errors": small_errors,
        "max_ulp": ulps.max(),
        "mean_ulp": ulps.mean(),
        "ulp_errors": _share(ulps > ulp_limit),
    }


def _share(flags: np.ndarray) -> float:
    return np.count_nonzero(flags) / max(flags.size, 1)
