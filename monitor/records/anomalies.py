"""msprobe's `anomaly.json`, which holds one rank's alerts, and the order in which its analysis lists them."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from monitor.messages import InputError, warn
from monitor.records.growing_file import GrowingFile
from monitor.records.json_file import MAX_BYTES, write_json

DIRECTORY = "anomaly_detected"
FILE_NAME = "anomaly.json"
ANALYSIS_NAME = "anomaly_analyse.json"

_PHASES = {"actv": 1, "actv_grad": 2, "acc_grad": 2, "pre_grad": 2, "post_grad": 2, "exp_avg": 3, "exp_avg_sq": 3}
_ENTRY_END = b"\n }"


@dataclass(frozen=True)
class Anomaly:
    """One tensor that tripped an alert rule in one step. The fields are msprobe's."""

    rank: int
    step: int
    tag_name: str
    """`<vpp_stage>:<name>[:<micro_step>]/rank<r>/<kind>`"""
    message: str = ""
    micro_step: int = 0
    """Always 0: the analysis sorts by it first, which would put a step's gradients before its second forward."""
    pp_stage: int = 0
    vpp_stage: int = 0
    call_id: int = -1
    """The tensor's place among those of its step; -1 if unknown."""
    group_mates: list[int] = field(default_factory=list)

    @property
    def key(self) -> str:
        return f"{self.tag_name}_step_{self.step}_call_{self.call_id}"

    @property
    def order(self) -> tuple[int, ...]:
        kind = self.tag_name.rpartition("/")[2]
        direction = 1 if kind == "actv" else -1
        stages = (direction * self.vpp_stage, direction * self.pp_stage)
        return (self.step, self.micro_step, _PHASES.get(kind, 0), *stages, self.call_id)


class AnomalyFile:
    """Starts as `{}`. New entries overwrite only the closing brace, so a long file is not written again and again.

    Another launch's file is moved aside, to `anomaly.<n>.json`. A job that still has it open goes on there.
    """

    def __init__(self, root: Path, rank: int) -> None:
        self.path = root / DIRECTORY / f"rank{rank}" / FILE_NAME
        self._batch: list[str] = []
        self._file: GrowingFile | None = None

    def add(self, anomaly: Anomaly) -> int:
        """Returns the number of bytes that it will take."""
        fields = ",\n".join(f'  "{name}": {json.dumps(value)}' for name, value in vars(anomaly).items())
        self._batch.append(f"\n {json.dumps(anomaly.key)}: {{\n{fields}\n }}")
        return len(self._batch[-1]) + len(",")

    def flush(self) -> None:
        if not self._batch:
            return
        entries, self._batch = ",".join(self._batch).encode(), []
        file = self._file or self.open()
        file.append((b"," if file.has_grown else b"") + entries)

    def close(self) -> None:
        file, self._file = self._file, None
        if file:
            file.close()

    def open(self) -> GrowingFile:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with suppress(FileNotFoundError):
            names = (self.path.with_suffix(f".{number}.json") for number in count(1))
            self.path.rename(next(name for name in names if not name.exists()))
        self._file = GrowingFile(self.path, b"{", b"\n}\n")
        return self._file


def anomaly_paths(directory: Path) -> list[Path]:
    """By rank. `directory` is `anomaly_detected`, the output directory above it, or one rank's directory in it."""
    for pattern in (f"rank*/{FILE_NAME}", f"{DIRECTORY}/rank*/{FILE_NAME}", FILE_NAME):
        if paths := list(directory.glob(pattern)):
            return sorted(paths, key=lambda path: (len(path.parent.name), path.parent.name))
    return []


def read_anomalies(path: Path) -> list[Anomaly]:
    restore = "Restore the file from a copy, or move it away to go on without this rank."
    try:
        if not path.is_file():
            raise InputError(f"{path} is not a file. {restore}")
        if path.stat().st_size > MAX_BYTES:
            raise InputError(f"{path} is larger than the limit of {MAX_BYTES >> 20} MiB. {restore}")
        content = _parse(path.read_bytes(), path)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    except (json.JSONDecodeError, UnicodeError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {error}. {restore}") from error
    try:
        return list(TypeAdapter(dict[str, Anomaly]).validate_python(content).values())
    except ValidationError as error:
        first = error.errors()[0]
        raise InputError(": ".join(map(str, (path, *first["loc"], first["msg"]))) + f". {restore}") from error


def write_analysis(directory: Path, anomalies: Iterable[Anomaly]) -> Path:
    path = directory / ANALYSIS_NAME
    directory.mkdir(parents=True, exist_ok=True)
    write_json(path, {anomaly.key: vars(anomaly) for anomaly in anomalies})
    return path


def _parse(raw: bytes, path: Path) -> object:
    try:
        return json.loads(raw)
    except json.JSONDecodeError:
        # Only a file that was cut short lacks the brace in the first column.
        if not raw.startswith(b'{\n "') or re.search(rb"\n}", raw):
            raise
    end = raw.rfind(_ENTRY_END)
    content = json.loads(raw[: end + len(_ENTRY_END)] + b"}") if end > 0 else {}
    warn(f"{path}: left out the last entry, which is half-written.")
    return content
