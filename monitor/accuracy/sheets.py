"""msprobe's result files, under its headings. Our columns follow its own."""

from __future__ import annotations

import codecs
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TextIO

from monitor.accuracy.verdicts import Status, Verdict, worst
from monitor.records.csv_writer import text_cell
from monitor.records.json_file import replace_text

RESULT, DETAILS = "accuracy_checking_result_{}.csv", "accuracy_checking_details_{}.csv"
COMPARED_RESULT, COMPARED_DETAILS = "api_precision_compare_result_{}.csv", "api_precision_compare_details_{}.csv"
NAMES = (RESULT, DETAILS, COMPARED_RESULT, COMPARED_DETAILS)

MEASURES = {
    "cosine": "余弦相似度",
    "max_error": "最大绝对误差",
    "within_hundredth": "双百指标",
    "within_thousandth": "双千指标",
    "within_ten_thousandth": "双万指标",
    "mismatches": "二进制一致错误率",
    "balance": "误差均衡性",
    "rmse": "均方根误差",
    "small_value_errors": "小值域错误占比",
    "max_relative": "相对误差最大值",
    "mean_relative": "相对误差平均值",
    "non_finite_errors": "inf/nan错误率",
    "relative_errors": "相对误差错误率",
    "absolute_errors": "绝对误差错误率",
    "max_ulp": "ULP误差最大值",
    "mean_ulp": "ULP误差平均值",
    "ulp_errors": "ULP误差大于阈值占比",
}
DETAIL_COLUMNS = (
    *("API Name", "Bench Dtype", "DEVICE Dtype", "Shape", *MEASURES.values(), "Status", "Message"),
    *("Step", "Rank", "Standard", "Error / Bound"),
)
_BYTE_ORDER_MARK = codecs.BOM_UTF8.decode()
"""Without it a spreadsheet misreads the headings."""


def line(cells: Iterable[object]) -> str:
    return ",".join(map(_cell, cells)) + "\n"


def _cell(value: object) -> str:
    if isinstance(value, float):  # msprobe's 14 decimals, unless they would lose the number
        return f"{value:.14f}" if value == 0 or 1e-9 < abs(value) < 1e9 else repr(value)
    return "" if value is None else text_cell(str(value).encode(errors="backslashreplace").decode())


def spelt(status: Status) -> str:
    return "SKIP" if status == "skipped" else status


def create(path: Path, columns: Iterable[str]) -> TextIO:
    file = path.open("w", encoding="utf-8", newline="")
    file.write(_BYTE_ORDER_MARK + line(columns))
    return file


def detail_lines(verdict: Verdict) -> Iterator[str]:
    for output in verdict.outputs:
        head = (f"{verdict.name}.output.{output.index}", output.reference_dtype, output.dtype, list(output.shape))
        tail = (verdict.step, verdict.rank, output.standard, output.measures.get("excess"))
        yield line((*head, *map(output.measures.get, MEASURES), spelt(output.status), output.message, *tail))


def write_summary(path: Path, verdicts: Iterable[Verdict], heading: str = "API name") -> None:
    calls: dict[tuple[int, int, str], dict[str, Verdict]] = {}
    for verdict in verdicts:
        name, _, direction = verdict.name.rpartition(".")
        calls.setdefault((verdict.step, verdict.rank, name), {})[direction] = verdict
    lines = [line((heading, "Forward Test Success", "Backward Test Success", "Message", "Step", "Rank"))]
    for (step, rank, name), sides in calls.items():
        statuses = [spelt(sides[side].status) if side in sides else " " for side in ("forward", "backward")]
        gravest = worst(one.status for one in sides.values())
        told = [one.message for one in sides.values() if one.message and (one.status != "pass" or gravest == "pass")]
        lines.append(line((name, *statuses, " ".join(dict.fromkeys(told)), step, rank)))
    replace_text(path, _BYTE_ORDER_MARK + "".join(lines))
