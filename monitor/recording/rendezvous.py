"""Gives ranks that share an output directory, but no store, one launch id. None waits for another."""

from __future__ import annotations

import hashlib
import time
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from filelock import FileLock

from monitor.messages import InputError
from monitor.records.json_file import read_versioned, write_json

FORMAT_VERSION = 1
_PATIENCE_SECONDS = 20


@dataclass(frozen=True)
class _Offer:
    launch_id: str
    time: float
    format_version: int = FORMAT_VERSION


def agree_on_launch(root: Path, job: str, started: float, proposal: str) -> str:
    """The first rank leaves its proposal. One from before this process `started` is of an earlier launch."""
    path = root / ".launches" / f"{hashlib.sha256(job.encode()).hexdigest()[:16]}.json"
    with suppress(OSError):  # the launch will say what is wrong with the directory
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_suffix(".lock"), timeout=_PATIENCE_SECONDS):
            with suppress(InputError):
                if (offer := read_versioned(path, _Offer, FORMAT_VERSION)).time >= started:
                    return offer.launch_id
            write_json(path, asdict(_Offer(proposal, time.time())))
    return proposal
