"""Judges one device's errors against another's, as msprobe's `api_precision_compare` does."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from monitor.accuracy import sheets
from monitor.accuracy.formats import FORMATS
from monitor.accuracy.results import JOURNAL, ResultFiles, read_verdicts
from monitor.accuracy.verdicts import Output, Verdict, worst
from monitor.messages import InputError, warn
from monitor.records.sheet import read_sheet

MAX_SHEET_BYTES = 2 * 2**30

_RATIO_LIMITS = {"small_value_errors": 2, "rmse": 2, "max_relative": 10, "mean_relative": 2, "balance": 2}
"""msprobe's, in the order of its columns."""
_DECIDING = {"rmse": 2, "max_error": 10}
"""The other ratios hang on the few elements near zero, and differ widely between two sound devices."""
_FEWEST = 32
"""With fewer elements, chance alone makes one error twice another."""
# fmt: off
_COLUMNS = (
    "API Name", "小值域错误比值", "小值域判定结果", "均方根误差比值", "均方根误差判定结果", "相对误差最大值比值",
    "相对误差最大值判定结果", "相对误差平均值比值", "相对误差平均值判定结果", "误差均衡性比值", "误差均衡性判定结果",
    "inf/nan错误率", "inf/nan判定结果", "相对误差错误率", "相对误差判定结果", "绝对误差错误率", "绝对误差判定结果",
    "二进制一致错误率", "二进制一致错误率判定结果", "ULP误差平均值", "ULP误差大于阈值占比", "ULP误差大于阈值占比比值",
    "ULP误差判定结果", "双千指标", "双千指标判定结果", "比对结果", "比对算法", "Message", "Step", "Rank",
)
# fmt: on
_STANDARDS = {"exact": "二进制一致法", "bound": "标杆比对法"}

Key = tuple[int, int, str]
Measures = dict[str, float]


class Measured(NamedTuple):
    dtype: str
    shape: tuple[int, ...] | None
    """Empty and None where a sheet does not say."""
    measures: Measures

    def is_like(self, output: Output) -> bool:
        """Another model, or another precision, has calls of the same names."""
        return self.dtype in ("", output.dtype) and self.shape in (None, output.shape)


class Baseline:
    def __init__(self, outputs: dict[Key, Measured]) -> None:
        """By step, rank and `<entry>.output.<index>`."""
        self._outputs = outputs

    @classmethod
    def of(cls, verdicts: Iterable[Verdict]) -> Baseline:
        outputs = ((_key(verdict, one), one) for verdict in verdicts for one in verdict.outputs)
        return cls({key: Measured(one.dtype, one.shape, one.measures) for key, one in outputs})

    @classmethod
    def read(cls, path: Path) -> Baseline:
        """A check's directory, or a details sheet, ours or msprobe's."""
        if (path / JOURNAL).is_file():
            return cls.of(read_verdicts(path))
        found = sorted(path.glob(sheets.DETAILS.format("*")))[-1:] if path.is_dir() else [path]
        if not found or not found[0].is_file():
            raise InputError(f"Found no results in {path}. --baseline takes the output of a check, or a tensor dump.")
        return cls(dict(_rows(found[0])))

    def judge(self, verdicts: list[Verdict], files: ResultFiles | None) -> list[Verdict]:
        """A call that the baseline lacks keeps its verdict."""
        places, own_places = {key[:2] for key in self._outputs}, {verdict.key[:2] for verdict in verdicts}
        judged, lines, unlike = [], [], []
        for verdict in verdicts:
            outputs = []
            for output in verdict.outputs:
                key = _key(verdict, output)
                # One step of one rank stands for any.
                place = next(iter(places)) if len(places) == 1 and (len(own_places) == 1 or places == {(0, 0)}) else key
                other = self._outputs.get((place[0], place[1], key[2]))
                if other and not other.is_like(output):
                    unlike.append(key[2])
                elif other and other.measures and output.measures:
                    output = _against(output, other.measures)
                    lines.append(sheets.line((key[2], *_cells(output, other.measures), *key[:2])))
                outputs.append(output)
            judged.append(verdict.with_outputs(outputs) if outputs else verdict)
        if not lines:
            raise InputError("The baseline shares no checked call with this dump. Check the same model on both.")
        if unlike:
            warn(
                f"The baseline is not used where it has another shape or dtype ({len(unlike)}), first {unlike[0]}. "
                "Check the same model, in the same precision, on both."
            )
        if files:
            files.write_comparison(_COLUMNS, lines, judged)
        return judged


def _key(verdict: Verdict, output: Output) -> Key:
    return verdict.step, verdict.rank, f"{verdict.name}.output.{output.index}"


def _rows(path: Path) -> Iterator[tuple[Key, Measured]]:
    rows, _ = read_sheet(path, ("API Name", sheets.MEASURES["rmse"]), _title, MAX_SHEET_BYTES)
    if rows is None:
        raise InputError(f"{path} lacks the columns of {sheets.DETAILS.format('<time>')}. Name that file.")
    for cells in rows.cells:
        row = defaultdict(str, zip(rows.header.columns, cells, strict=False))
        numbers = {name: _number(row[_title(heading)]) for name, heading in sheets.MEASURES.items()}
        step, rank = (_number(row[title] or "0") for title in ("step", "rank"))
        if ".output." in row["api name"] and step.is_integer() and rank.is_integer():  # else a total, or a note
            shape = tuple(map(int, re.findall(r"\d{1,18}", row["shape"]))) if row["shape"] else None
            measures = {name: number for name, number in numbers.items() if not math.isnan(number)}
            dtype = row["device dtype"].rpartition(".")[2].lower()
            yield (int(step), int(rank), row["api name"]), Measured(dtype, shape, measures)


def _title(cell: str) -> str:
    return cell.strip().casefold()


def _number(cell: str) -> float:
    """NaN for a word, which msprobe writes where a measure does not apply. No measure has a thousands separator."""
    try:
        return float(cell.replace(",", "."))
    except ValueError:
        return math.nan


def _ratio(output: Output, other: Measures, name: str) -> float | None:
    """A baseline that happens to be exact counts as off by one rounding."""
    if name not in output.measures or name not in other or output.dtype not in FORMATS:
        return None
    floor = FORMATS[output.dtype].roundoff * (output.measures.get("rms", 0) if name in _DECIDING else 1)
    own, theirs = output.measures[name], max(other[name], floor)
    return own / theirs if theirs else math.inf if own else 0.0


def _against(output: Output, other: Measures) -> Output:
    if output.standard == "exact":
        is_shared = output.measures["mismatches"] <= other.get("mismatches", 0)
        return replace(output, status="pass", message=_shared(output)) if is_shared else output
    ratios = {name: ratio for name in _DECIDING if (ratio := _ratio(output, other, name)) is not None}
    if not ratios or output.measures["non_finite_errors"] > other.get("non_finite_errors", 0):
        return output
    name = max(ratios, key=lambda name: ratios[name] / _DECIDING[name])
    if ratios[name] <= _DECIDING[name]:
        return replace(output, status="pass", message=_shared(output))
    if output.status == "pass" and math.prod(output.shape) < _FEWEST:
        return output
    told = f"Its {'RMS' if name == 'rmse' else 'largest'} error is {ratios[name]:.3g} times the baseline's."
    rest = output.message or "Rounding can explain that much."
    return replace(output, status="warning" if output.status == "pass" else "error", message=f"{told} {rest}")


def _shared(output: Output) -> str:
    return "" if output.status == "pass" else "It is outside its bound, and the baseline is as far off."


def _cells(output: Output, other: Measures) -> Iterator[object]:
    own, status = output.measures, sheets.spelt(output.status)
    for name, limit in _RATIO_LIMITS.items():
        ratio = _ratio(output, other, name) if output.standard == "bound" else None
        beyond = worst(["warning", output.status])
        yield from (ratio, None if ratio is None else "pass" if ratio <= limit else beyond)
    gained = own.get("non_finite_errors", 0) > other.get("non_finite_errors", 0)
    yield from (own.get("non_finite_errors"), status if gained else "pass")
    yield from (own.get("relative_errors"), None, own.get("absolute_errors"), None)
    yield from (own["mismatches"], status if output.standard == "exact" else None)
    yield from (own.get("mean_ulp"), own.get("ulp_errors"), _ratio(output, other, "ulp_errors"), None)
    yield from (own.get("within_thousandth"), None, status, _STANDARDS[output.standard], output.message)
