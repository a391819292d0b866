"""Runs every kernel on a device, and compares with the portable path on the CPU. Importing this loads Triton."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor

from monitor.pytorch.measure import portable
from monitor.pytorch.measure.cuda.pages import StreamPages
from monitor.pytorch.measure.cuda.samples import Samples
from monitor.pytorch.measure.plans import sample
from monitor.pytorch.measure.transfer import fetch, upload
from monitor.stats.cuda import INTERPRETED
from monitor.stats.sampling import UPDATE_EXACT_UP_TO, UPDATE_RUN

_EPS, _SCALE = 0.01, 4.0


class KernelFault(RuntimeError):
    pass


def _examples(values: Tensor, special: Tensor) -> list[Tensor]:
    """Every element type, several chunks, whole and ragged tiles, an odd address, and the ends of the range."""
    tile = values[:4200]
    return [
        values[:17_000],
        (tile * 1e30).bfloat16(),
        tile.half(),
        tile.double(),
        (values[:1100] * 1e-30)[1:],
        torch.cat([tile[:9], special]),
    ]


def _compare(what: str, found: Any, expected: Any, rtol: float = 0.0) -> None:
    if not np.allclose(found, expected, rtol=rtol, atol=0, equal_nan=True):
        raise KernelFault(f"their {what} differ from the portable path's")


def check(device: torch.device) -> None:
    """Raises unless the kernels work here. It waits for the device."""
    if INTERPRETED and device.type != "cpu":
        raise KernelFault("with TRITON_INTERPRET set they cannot read the device's memory")
    values = np.random.default_rng(0).standard_normal(UPDATE_EXACT_UP_TO + UPDATE_RUN, np.float32) + np.float32(0.5)
    arrays = values, np.array([np.nan, np.inf, -np.inf, 0], np.float32), np.array([_SCALE], np.float32)
    here, there = [torch.from_numpy(a) for a in arrays], [upload(a, device) for a in arrays]
    with np.errstate(all="ignore"):
        _check_statistics(_examples(*here[:2]), _examples(*there[:2]), there[2])
        _check_samples(here[0], there[0])


def _check_statistics(here: list[Tensor], there: list[Tensor], scale: Tensor) -> None:
    pages = StreamPages(scale.device, _EPS)
    rows, _ = pages.summarise_each(there, scale)
    pages.summarise(there[0], _SCALE)
    pages.sign_agreements(there[1:3], [there[3].flip(0), there[0][:4200]])
    counts = pages.count_bins(there, scale)
    pages.send()
    found = rows.result()
    summaries = [portable.summarise(tensor, _EPS, _SCALE).tolist() for tensor in (*here, here[0])]
    _compare("statistics", found[:-2], summaries, 1e-4)
    pairs = (here[1], here[3].flip(0)), (here[2], here[0][:4200])
    _compare("sign agreements", found[-2:, 3], [float(portable.sign_agreement(*pair)) for pair in pairs], 1e-4)
    _compare("histograms", [c.result() for c in counts], [portable.count_bins(t, _SCALE).numpy() for t in here])


def _check_samples(here: Tensor, there: Tensor) -> None:
    def weights(values: Tensor) -> list[Tensor]:
        return [values.view(UPDATE_RUN, -1), values[:50].bfloat16()]

    samples = Samples(weights(there))
    samples.subtract_from(weights(there.flip(0)))
    changes = [sample(new) - sample(old) for new, old in zip(weights(here.flip(0)), weights(here), strict=True)]
    expected = torch.cat([change.flatten() for change in changes])
    _compare("update samples", fetch(torch.cat(list(samples.parts()))).result(), expected.numpy())
