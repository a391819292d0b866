"""The floating-point formats."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

_EXPONENT_BITS = 0x7FF << 52


class Format(NamedTuple):
    digits: int
    """Bits of the significand, with the hidden one."""
    least_exponent: int
    """Of a normal number."""
    largest: float

    @property
    def roundoff(self) -> float:
        """The largest relative error of one rounding."""
        return 2.0**-self.digits

    def spacing(self, values: np.ndarray) -> np.ndarray:
        """One unit in the last place of each finite value."""
        sizes = np.asarray(np.maximum(np.abs(values), 2.0**self.least_exponent, dtype=np.float64))
        return np.asarray(sizes.view(np.int64) & _EXPONENT_BITS).view(np.float64) * 2.0 ** (1 - self.digits)

    def rounded(self, values: np.ndarray) -> np.ndarray:
        """To the nearest, and to infinity where it overflows."""
        with np.errstate(all="ignore"):
            spacing = np.minimum(self.spacing(values), 2.0**1000)
            nearest = np.round(values / spacing) * spacing
            return np.where(np.abs(nearest) > self.largest, nearest * np.inf, nearest)


SINGLE = Format(24, -126, float(np.finfo(np.float32).max))
DOUBLE = Format(53, -1022, float(np.finfo(np.float64).max))
TF32 = Format(11, -126, SINGLE.largest)

FORMATS = {
    "float64": DOUBLE,
    "complex128": DOUBLE,
    "float32": SINGLE,
    "complex64": SINGLE,
    "float16": Format(11, -14, 65504.0),
    "bfloat16": Format(8, -126, 2.0**128 - 2.0**120),
    "float8_e4m3fn": Format(4, -6, 448.0),
    "float8_e4m3fnuz": Format(4, -7, 240.0),
    "float8_e5m2": Format(3, -14, 57344.0),
    "float8_e5m2fnuz": Format(3, -15, 57344.0),
}
INTEGERS = ("bool", *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)))


def coarsest(dtypes: list[str]) -> str | None:
    return min((one for one in dtypes if one in FORMATS), key=lambda one: FORMATS[one].digits, default=None)
