"""msprobe's top-k analysis: the earliest alerts of all ranks."""

from __future__ import annotations

import heapq
import re
from pathlib import Path

from monitor.messages import InputError
from monitor.records.anomalies import DIRECTORY, FILE_NAME, Anomaly, anomaly_paths, read_anomalies, write_analysis

_STEPS = re.compile(r"(\d{1,18})(?:-(\d{1,18}))?")


def analyse(directory: Path, output: Path | None, count: int, steps: str = "") -> tuple[list[Anomaly], Path]:
    """Returns the alerts, and the file that now holds them. Reads one rank at a time."""
    wanted = _parse_steps(steps)
    paths = anomaly_paths(directory)
    if not paths:
        problem = f"holds no rank<r>/{FILE_NAME}" if directory.is_dir() else "is not a directory"
        raise InputError(
            f"{directory} {problem}. Name the output directory, or its {DIRECTORY}, of a job whose config has "
            'alert rules and "dump": true.'
        )
    found = (one for path in paths for one in read_anomalies(path) if not wanted or any(one.step in r for r in wanted))
    earliest = heapq.nsmallest(count, found, key=lambda anomaly: anomaly.order)
    output = output or (directory if paths[0].parent == directory else paths[0].parent.parent)
    try:
        return earliest, write_analysis(output, earliest)
    except OSError as error:
        raise InputError(f"Cannot write to {output}: {error.strerror}. Name another directory with -o.") from error


def _parse_steps(text: str) -> list[range]:
    ranges = []
    for item in text.strip().removeprefix("[").removesuffix("]").replace(",", " ").split():
        match = _STEPS.fullmatch(item)
        if not match or int(match[2] or match[1]) < int(match[1]):
            raise InputError(f'-s: {item[:40]!r} is not a step or a range. Write a list such as "[3,4]" or "10-20".')
        ranges.append(range(int(match[1]), int(match[2] or match[1]) + 1))
    return ranges
