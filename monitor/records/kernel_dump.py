"""Reads what MindSpore's own kernel dump wrote: a `.npy` file, or a row of `statistic.csv`, for each tensor.

<path>/rank_<r>/<net>/<graph>/<step>/             kernel by kernel
<path>/<time>/<device>/<model>/<id>/<step>/       whole graph
<path>/rank_<r>/<time>/step_<step>/               whole graph, through msprobe's adump
"""

from __future__ import annotations

import csv
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

MAX_DEPTH = 7
_STATISTICS_FILE = "statistic.csv"
_STEP = re.compile(r"(?:step_)?(\d{1,18})")
_RANK = re.compile(r"rank_(\d{1,9})")
_TENSOR_FILE = re.compile(
    r"(?P<kind>[^.]+)\.(?P<name>.+)\.\d+\.\d+\.(?P<time>\d{1,30})\.(?P<side>input|output)\.(?P<slot>\d{1,4})"
    r"\.[^.]+(?:\.(?P<dtype>[^.]+))?\.npy"
)
_COLUMNS = {"Max Value": "Max", "Min Value": "Min", "Avg Value": "Mean", "L2Norm Value": "Norm"}
_NOT_KERNELS = ("Parameter", "ValueNode")
"""Weights and constants, which each kernel that uses them lists again."""
_IR_NAME = re.compile(r"\s*# Fullname with scope: \((.*)-op(\d{1,9})\)")
_NUMBERED = re.compile(r"(.*)-op(\d{1,9})")
_IR_LINE = re.compile(r"\s*# In file (.*?):(\d{1,9})(~\d+)?(?:, [\d~]+)?/(.*)/")

Lines = list[tuple[str, str, str]]
"""The file, number and text of source lines, innermost first."""


class KernelTensor(NamedTuple):
    time: int
    kind: str
    name: str
    side: str
    slot: int
    dtype: str
    file: Path | None
    numbers: dict[str, Any]
    """Where there is no file: its shape and statistics, as an entry holds them."""


@dataclass
class Kernel:
    kind: str
    name: str
    """With its scope, such as `Default/fc-Dense/MatMul-op0`. Without the graph's files, `_` stands for each `/`."""
    lines: Lines
    tensors: dict[tuple[str, int], KernelTensor] = field(default_factory=dict)
    ended_at: int = 0


def kernel_directories(root: Path) -> dict[tuple[int, int], list[Path]]:
    """By step and rank. A step has one for each graph."""
    found: dict[tuple[int, int], list[Path]] = {}
    for name, children, files in os.walk(root := Path(os.path.abspath(root))):
        directory = Path(name)
        children[:] = sorted(children) if len(directory.parts) - len(root.parts) < MAX_DEPTH else []
        step = _STEP.fullmatch(directory.name)
        if step and any(file in (_STATISTICS_FILE, "mapping.csv") or _TENSOR_FILE.fullmatch(file) for file in files):
            found.setdefault((int(step[1]), _rank_of(directory)), []).append(directory)
    return dict(sorted(found.items()))


def read_kernels(directories: Sequence[Path], damage: list[str]) -> list[Kernel]:
    """In the order in which they ran. `damage` gets a sentence for each file that is read only in part."""
    kernels: list[Kernel] = []
    for directory in directories:
        tensors = list(_files(directory, damage)) or list(_rows(directory, damage))
        sources = _sources(directory, {tensor.name for tensor in tensors})
        latest: dict[str, Kernel] = {}
        for tensor in sorted(tensors, key=lambda one: (one.time, one.side, one.slot)):
            if tensor.kind in _NOT_KERNELS:
                continue
            kernel, key = latest.get(tensor.name), (tensor.side, tensor.slot)
            if kernel is None or key in kernel.tensors:  # it ran again
                name, lines = sources.get(tensor.name, (tensor.name, []))
                kernels.append(kernel := Kernel(tensor.kind, name, lines))
                latest[tensor.name] = kernel
            kernel.tensors[key], kernel.ended_at = tensor, tensor.time
    return sorted(kernels, key=lambda kernel: kernel.ended_at)


def _rank_of(directory: Path) -> int:
    named = (found[1] for part in directory.parts[-4:-1] if (found := _RANK.fullmatch(part)))
    device = directory.parts[-4] if len(directory.parts) > 4 else ""
    return int(next(named, device if re.fullmatch(r"\d{1,4}", device) else 0))


def _table(path: Path, damage: list[str]) -> Iterator[list[str]]:
    if path.is_file():
        try:
            with path.open(encoding="utf-8", errors="replace", newline="") as file:
                yield from csv.reader(file)
        except (OSError, csv.Error) as error:
            damage.append(f"{path} was read only in part: {error}.")


def _files(directory: Path, damage: list[str]) -> Iterator[KernelTensor]:
    long_names = {row[0]: row[1] for row in _table(directory / "mapping.csv", damage) if len(row) > 1}
    for name in os.listdir(directory):
        if (found := _TENSOR_FILE.fullmatch(long_names.get(name, name))) and not (directory / name).is_symlink():
            place = (int(found["time"]), found["kind"], found["name"], found["side"], int(found["slot"]))
            yield KernelTensor(*place, found["dtype"] or "", directory / name, {})


def _rows(directory: Path, damage: list[str]) -> Iterator[KernelTensor]:
    rows, bad = _table(path := directory / _STATISTICS_FILE, damage), 0
    header = ["IO" if column == "Input/Output" else column for column in next(rows, [])]
    for cells in rows:
        row = dict(zip(header, cells, strict=False))
        try:
            if len(cells) < len(header) or row["IO"] not in ("input", "output") or len(row["Slot"]) > 4:
                raise ValueError
            place = (int(row["Timestamp"]), row["Op Type"], row["Op Name"], row["IO"], int(row["Slot"]))
            yield KernelTensor(*place, row["Data Type"], None, _numbers(row))
        except (KeyError, ValueError):
            bad += bool(cells)
    if bad:
        damage.append(f"{path}: left out the rows that are cut short or are no tensor's ({bad}).")


def _numbers(row: dict[str, str]) -> dict[str, Any]:
    def number(column: str) -> float | None:
        with suppress(ValueError):
            return float(row.get(column, ""))
        return None

    numbers: dict[str, Any] = {"shape": [int(size) for size in re.findall(r"\d{1,18}", row["Shape"])]}
    numbers |= {key: number(column) for column, key in _COLUMNS.items()}
    nans, infs = number("NaN Count") or 0, (number("Negative Inf Count") or 0) + (number("Positive Inf Count") or 0)
    checksum = row.get("MD5") or row.get("MD5 Value") or row.get("SHA1")
    return numbers | ({"nans": nans, "infs": infs} if nans or infs else {}) | ({"md5": checksum} if checksum else {})


def _sources(directory: Path, names: set[str]) -> dict[str, tuple[str, Lines]]:
    """The full name and the lines of each kernel, from the graph's text, which numbers the kernels of a scope anew."""
    in_text: dict[str, dict[int, tuple[str, Lines]]] = defaultdict(dict)
    lines: Lines = []
    path = directory.parent.parent.parent / "graphs" / f"ms_output_trace_code_graph_{directory.parent.name}.ir"
    if path.is_file():
        with suppress(OSError), path.open(encoding="utf-8", errors="replace") as file:
            for text in file:
                if name := _IR_NAME.match(text):
                    in_text[name[1].replace("/", "_")][int(name[2])] = name[1], (lines := [])
                elif (line := _IR_LINE.match(text)) and not line[4].lstrip().startswith("def "):
                    place = (line[1], line[2], line[4].strip())
                    lines[:0] = [] if place in lines[:1] else [place]
    in_files: dict[str, dict[int, str]] = defaultdict(dict)
    for found in filter(None, map(_NUMBERED.fullmatch, names)):
        in_files[found[1].replace("/", "_")][int(found[2])] = found[0]
    sources = {}
    for scope in in_files.keys() & in_text.keys():
        known = [in_text[scope][number] for number in sorted(in_text[scope])]
        for position, number in enumerate(sorted(in_files[scope])):
            full, lines = known[position] if len(known) == len(in_files[scope]) else (known[0][0], [])
            sources[in_files[scope][number]] = f"{full}-op{number}", lines
    return sources
