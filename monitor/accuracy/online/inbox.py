"""The directory in which parcels wait for the checker, and the requests that put them there.

Each sender has a directory, named by a random id. Parcel `n` grows as `n.part`, becomes `n.new` when it is whole,
`n.held` when the checker has read it, and is deleted when its calls are judged. A request may be repeated freely: the
answer says how much of the parcel is there.
"""

from __future__ import annotations

import json
import os
import re
import shutil
import struct
import threading
import uuid
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

FORMAT_VERSION = 1
"""Of requests and of parcels."""
MAX_PARCEL_BYTES = 64 * 2**30
CHUNK_BYTES = 2 * 2**20
MAX_REQUEST_BYTES = CHUNK_BYTES + 1024
MAX_SENDERS = 16384
WINDOW_BYTES = 256 * 2**20
WINDOW_PARCELS = 1024
"""What the checker may be behind one sender, before that has to wait."""
DISK_RESERVE_BYTES = 2**28
"""Left free for the results."""

_PULSE = "pulse"
_HEAD = struct.Struct("<H16sQQQ")
_SENDER = re.compile(r"sender-[0-9a-f]{32}")
_PARCEL = re.compile(r"([0-9]{1,20})\.(part|new|held)")


class Request(NamedTuple):
    """With a `size` of 0 it only says that the sender lives."""

    sender: bytes
    number: int = 0
    size: int = 0
    offset: int = 0
    chunk: bytes | memoryview = b""

    def encode(self) -> bytes:
        return _HEAD.pack(FORMAT_VERSION, self.sender, self.number, self.size, self.offset) + self.chunk

    @classmethod
    def decode(cls, data: bytes) -> Request:
        if (version := int.from_bytes(data[:2], "little")) != FORMAT_VERSION:
            raise ValueError(
                f"the checker speaks version {FORMAT_VERSION}, not {version}; use one release on both sides"
            )
        if not _HEAD.size <= len(data) <= MAX_REQUEST_BYTES:
            raise ValueError(f"a request must have {_HEAD.size} to {MAX_REQUEST_BYTES} bytes")
        _, sender, number, size, offset = _HEAD.unpack_from(data)
        if not offset + len(data) - _HEAD.size <= size <= MAX_PARCEL_BYTES:
            raise ValueError(f"a chunk must lie in its parcel, of at most {MAX_PARCEL_BYTES >> 30} GiB")
        return cls(sender, number, size, offset, memoryview(data)[_HEAD.size :])


class Answer(NamedTuple):
    have: int = 0
    """Bytes of the parcel that are stored."""
    problem: str = ""
    """Why nothing was taken this time."""
    pulse: str = ""
    """Where the checker is behind: text that changes while it lives."""

    def encode(self) -> bytes:
        return json.dumps({"have": self.have, "problem": self.problem[:500], "pulse": self.pulse}).encode()

    @classmethod
    def decode(cls, data: bytes) -> Answer:
        with suppress(ValueError, KeyError, TypeError, OverflowError, RecursionError):
            content = json.loads(data)
            return cls(max(int(content["have"]), 0), str(content["problem"])[:500], str(content["pulse"]))
        return cls(problem="what answers is no checker")


class Inbox:
    def __init__(self, root: Path) -> None:
        self.root = root
        self._locks: defaultdict[bytes, threading.Lock] = defaultdict(threading.Lock)
        """A request that timed out may still be at work when it is repeated."""

    def answer(self, data: bytes) -> bytes:
        try:
            request = Request.decode(data)
            if request.sender not in self._locks and len(self._locks) >= MAX_SENDERS:
                raise ValueError(f"the checker takes at most {MAX_SENDERS} senders")
            with self._locks[request.sender]:
                return self._put(self.root / f"sender-{request.sender.hex()}", request).encode()
        except (ValueError, OSError) as error:
            return Answer(problem=str(error)).encode()

    def senders(self) -> list[Path]:
        with os.scandir(self.root) as found:
            names = [item.name for item in found if _SENDER.fullmatch(item.name) and item.is_dir(follow_symlinks=False)]
        return [self.root / name for name in sorted(names)]

    def _put(self, directory: Path, request: Request) -> Answer:
        if not request.size:
            beat(directory)
            return Answer()
        part = parcel_path(directory, request.number, "part")
        # In the order in which the checker renames them.
        if part.with_suffix(".new").exists() or part.with_suffix(".held").exists():
            return Answer(request.size)
        if not request.offset:
            directory.mkdir(parents=True, exist_ok=True)
            if _is_behind(directory):
                return Answer(problem="it is behind with what was sent before", pulse=pulse_in(self.root))
            if shutil.disk_usage(directory).free < request.size + DISK_RESERVE_BYTES:
                return Answer(problem=f"the disk of {self.root} is nearly full")
        elif not part.exists():
            return Answer(0)
        with open(part, "ab", opener=_open_plainly) as file:
            if file.tell() == request.offset:
                file.write(request.chunk)
            have = file.tell()
        if have >= request.size:
            part.replace(part.with_suffix(".new"))
        return Answer(have)


def beat(directory: Path) -> None:
    """Shows that the directory's owner lives. Its content changes, since clocks of several machines differ."""
    with suppress(OSError), open(_open_plainly(directory / _PULSE, os.O_WRONLY | os.O_CREAT), "wb") as file:
        file.write(uuid.uuid4().bytes)


def pulse_in(directory: Path) -> str:
    with suppress(OSError), open(directory / _PULSE, "rb", opener=_open_plainly) as file:
        return (file.read(16) or b"").hex()
    return ""


def parcel_path(directory: Path, number: int, state: str) -> Path:
    return directory / f"{number}.{state}"


def parcel_numbers(directory: Path, state: str) -> list[int]:
    found = map(_PARCEL.fullmatch, os.listdir(directory))
    return sorted(int(name[1]) for name in found if name and name[2] == state and name[1] == str(int(name[1])))


def _is_behind(directory: Path) -> bool:
    numbers, size = parcel_numbers(directory, "new"), 0
    for number in numbers:
        with suppress(FileNotFoundError):
            size += parcel_path(directory, number, "new").stat().st_size
    return len(numbers) >= WINDOW_PARCELS or size >= WINDOW_BYTES


def _open_plainly(path: str | Path, flags: int) -> int:
    """Follows no link, and waits on no pipe."""
    return os.open(path, flags | os.O_NOFOLLOW | os.O_NONBLOCK, 0o666)
