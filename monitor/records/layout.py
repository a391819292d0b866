"""Names of directories and files under an output directory. They are msprobe's, and ours add to them."""

from __future__ import annotations

import hashlib
import re
import uuid
from dataclasses import dataclass
from datetime import datetime, timedelta, timezone
from pathlib import Path

_MONTHS = ("Jan", "Feb", "Mar", "Apr", "May", "Jun", "Jul", "Aug", "Sep", "Oct", "Nov", "Dec")
STAMP_ZONE = timezone(timedelta(hours=8))  # msprobe's, so that its time ranges select the same directories
_STAMP = rf"({'|'.join(_MONTHS)})(\d\d)_(\d\d)-(\d\d)-(\d\d)"
_RANK_DIRECTORY = re.compile(rf"(?P<stamp>{_STAMP})-rank(?P<rank>\d{{1,9}})-\w{{8}}")
_CSV_FILE = re.compile(r"(?P<kind>\w+)_(?P<first>\d{1,18})-(?P<last>\d{1,18})(?:\.(?P<part>\d{1,9}))?\.csv")
_MAX_NAME_BYTES = 240
_UNSAFE = re.compile(r"[/\\%\x00-\x1f\x7f]")

Stamp = tuple[int, ...]
"""Month, day, hour, minute and second. A stamp has no year."""


def parse_stamp(text: str) -> Stamp:
    match = re.fullmatch(_STAMP, text)
    if match is None:
        raise ValueError(f"{text!r} is not a time stamp such as 'Dec03_21-34-40'")
    return (_MONTHS.index(match[1]) + 1, *map(int, match.groups()[1:]))


@dataclass(frozen=True)
class RankDirectory:
    """Where one process writes. Launches made with `append_output` share it, numbered from 0."""

    path: Path
    stamp: Stamp
    rank: int

    @classmethod
    def at(cls, path: Path) -> RankDirectory | None:
        match = _RANK_DIRECTORY.fullmatch(path.name)
        return cls(path, parse_stamp(match["stamp"]), int(match["rank"])) if match else None

    @classmethod
    def create(cls, root: Path, rank: int) -> RankDirectory:
        directory = cls.named_now(root, rank)
        directory.path.mkdir(parents=True)
        return directory

    @classmethod
    def named_now(cls, root: Path, rank: int) -> RankDirectory:
        now = datetime.now(STAMP_ZONE)
        stamp = f"{_MONTHS[now.month - 1]}{now:%d_%H-%M-%S}"
        return cls(root / f"{stamp}-rank{rank}-{uuid.uuid4().hex[:8]}", parse_stamp(stamp), rank)

    def within(self, start: Stamp | None, end: Stamp | None) -> bool:
        """Inclusive. A range whose end comes before its start runs over New Year."""
        after_start = start is None or self.stamp >= start
        before_end = end is None or self.stamp <= end
        wraps = start is not None and end is not None and end < start
        return after_start or before_end if wraps else after_start and before_end


def rank_directories(root: Path) -> list[RankDirectory]:
    found = (RankDirectory.at(path) for path in sorted(root.iterdir()))
    return [directory for directory in found if directory and directory.path.is_dir()]


@dataclass(frozen=True, order=True)
class CsvName:
    kind: str
    first: int
    last: int
    part: int = 0
    """From 1 where the plain name was taken: by an earlier launch, or by other columns."""

    @classmethod
    def parse(cls, file_name: str) -> CsvName | None:
        match = _CSV_FILE.fullmatch(file_name)
        return match and cls(match["kind"], int(match["first"]), int(match["last"]), int(match["part"] or 0))

    def __str__(self) -> str:
        return f"{self.kind}_{self.first}-{self.last}{f'.{self.part}' if self.part else ''}.csv"


def launch_file(directory: Path, stem: str, launch: int) -> Path:
    """`run.json` for a directory's first launch, then `run.1.json` and so on."""
    return directory / (f"{stem}.{launch}.json" if launch else f"{stem}.json")


def file_name(stem: str, suffix: str) -> str:
    """Module names and keys are the user's text, and may hold anything."""
    safe = _UNSAFE.sub(lambda found: f"%{ord(found[0]):02X}", stem).encode(errors="backslashreplace")
    if len(safe) > _MAX_NAME_BYTES:
        safe = b"%b~%b" % (safe[:200], hashlib.sha256(safe).hexdigest()[:16].encode())
    return safe.decode(errors="ignore") + suffix
