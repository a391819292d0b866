"""msprobe's measures of one result. They inform, and serve `--baseline`; the error bound decides."""

from __future__ import annotations

import math
from collections import defaultdict
from typing import Any

import numpy as np

from monitor.accuracy.bound import blocks, differing, widened
from monitor.accuracy.formats import FORMATS

_LIMITS = {
    "float16": (2.0**-10, 2.0**-16, 2.0**-10, 1),
    "bfloat16": (2.0**-10, 1e-16, 2.0**-8, 1),
    "float32": (2.0**-20, 2.0**-30, 2.0**-20, 32),
}
"""What counts as a small value, the absolute error allowed there, the relative error elsewhere, and the ULPs."""
_WITHIN = {"within_hundredth": 1e-2, "within_thousandth": 1e-3, "within_ten_thousandth": 1e-4}


def measures(actual: np.ndarray, expected: np.ndarray, dtype: str) -> dict[str, float]:
    if not actual.size:
        return {}
    sums: defaultdict[str, float] = defaultdict(float)
    largest: defaultdict[str, float] = defaultdict(float)
    with np.errstate(all="ignore"):
        for ours, theirs in blocks(actual, expected):
            _add(ours, theirs, dtype, sums, largest)

    def share(part: str, whole: str = "finite") -> float:
        return sums[part] / max(sums[whole], 1)

    found = {"mismatches": sums["mismatches"] / actual.size}
    if dtype in FORMATS:
        found["non_finite_errors"] = share("non_finite_errors", "non_finite")
    if sums["finite"]:
        lengths = math.sqrt(sums["actual"]) * math.sqrt(sums["expected"])
        found |= {name: share(name) for name in (*_WITHIN, "mean_ulp", "ulp_errors")} | largest
        found |= {name: share(name, "usual") for name in ("mean_relative", "relative_errors")}
        found |= dict.fromkeys(("small_value_errors", "absolute_errors"), share("small_value_errors", "small"))
        found |= {"rms": math.sqrt(share("expected")), "rmse": math.sqrt(share("error")), "balance": abs(share("sign"))}
        found["scale"] = sums["product"] / sums["expected"] if sums["expected"] else 1.0
        found["cosine"] = sums["product"] / lengths if lengths else float(not largest["max_error"])
    return found


def _add(
    actual: np.ndarray, expected: np.ndarray, dtype: str, sums: dict[str, float], largest: dict[str, float]
) -> None:
    count = np.count_nonzero
    differs = differing(actual, expected, dtype)
    sums["mismatches"] += float(count(differs))
    if dtype not in FORMATS:
        return
    actual, expected = widened(actual), widened(expected)
    finite = np.isfinite(actual) & (np.abs(expected) <= FORMATS[dtype].largest)
    if not finite.all():
        sums["non_finite"] += float(count(~finite))
        sums["non_finite_errors"] += float(count(differs[~finite]))
        actual, expected = actual[finite], expected[finite]
    small, absolute_limit, relative_limit, ulp_limit = _LIMITS.get(dtype, _LIMITS["float32"])
    difference, size = actual - expected, np.abs(expected)
    error, is_small = np.abs(difference), size <= small
    relative, ulps = error / (size + 1e-300), error / FORMATS[dtype].spacing(size)
    usual = np.where(is_small, 0, relative)
    terms: dict[str, Any] = {
        "finite": error.size,
        "small": count(is_small),
        "usual": count(~is_small),
        "actual": np.vdot(actual, actual).real,
        "expected": np.dot(size, size),
        "product": np.vdot(actual, expected).real,
        "error": np.dot(error, error),
        "sign": count(difference.real > 0) - count(difference.real < 0),
        "small_value_errors": count(is_small & (error > absolute_limit)),
        "mean_relative": usual.sum(),
        "relative_errors": count(usual > relative_limit),
        "mean_ulp": ulps.sum(),
        "ulp_errors": count(ulps > ulp_limit),
        **{name: count(relative < limit) for name, limit in _WITHIN.items()},
    }
    for name, term in terms.items():
        sums[name] += float(term)
    for name, values in (("max_error", error), ("max_relative", usual), ("max_ulp", ulps)):
        largest[name] = max(largest[name], float(values.max(initial=0)))
