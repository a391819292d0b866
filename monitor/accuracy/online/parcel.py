"""What is sent: some entries of a dump with their tensors, as one safetensors file. Nothing in it can run code.

Each tensor is stored as its bytes. The member `manifest` is JSON, and says what they are.
"""

from __future__ import annotations

import json
import math
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, StringConstraints

from monitor.accuracy.online.inbox import FORMAT_VERSION, MAX_PARCEL_BYTES
from monitor.messages import InputError
from monitor.records.dump import MAX_NESTING, Entry
from monitor.records.tensor_file import StoredTensor

MAX_MANIFEST_BYTES = 64 * 2**20
MAX_ENTRY_BYTES = 16 * 2**20
"""Of an entry's text."""
MAX_ENTRIES = 1000

_MANIFEST = "manifest"
_NUMBERS = r"^(bool|u?int(8|16|32|64)|float(16|32|64)|complex(64|128))$"

Count = Annotated[int, Field(ge=0, lt=2**63)]
Word = Annotated[str, StringConstraints(max_length=2000)]


class _Part(BaseModel):
    model_config = ConfigDict(strict=True, frozen=True)


class SentTensor(_Part):
    dtype: Word
    elements: Annotated[str, StringConstraints(pattern=_NUMBERS)]
    """NumPy's type, which holds the bits of a `dtype` that it lacks."""
    shape: Annotated[list[Count], Field(max_length=32)]
    crc32: Count


class SentEntry(_Part):
    round: Count
    """Counts the steps that this sender began. A step's number may come again, after `set_init_step`."""
    step: Count
    rank: Count
    framework: Word
    name: Word
    text: Annotated[str, StringConstraints(max_length=MAX_ENTRY_BYTES)]
    """As in `dump.json`. Each `data_name` is a key of the manifest's `tensors`."""
    parent: Word | None
    frames: Annotated[list[str], Field(max_length=2000)]
    awaits_backward: bool

    def entry(self) -> Entry:
        try:
            content = json.loads(self.text)
        except (ValueError, RecursionError) as error:
            raise InputError(f"The entry {self.name[:200]} is not valid JSON.") from error
        if not isinstance(content, dict) or _is_deeper(content, MAX_NESTING):
            raise InputError(f"The entry {self.name[:200]} is no object, or is nested more than {MAX_NESTING} deep.")
        return Entry(self.name, content, self.parent, self.frames)


class Standing(_Part):
    """What holds of a sender once this parcel has arrived."""

    host: Word = ""
    pid: Count = 0
    rank: Count = 0
    rounds_ended: Count = 0
    unsent_forward: Count = 0
    unsent_backward: Count = 0
    finished: bool = False

    def __str__(self) -> str:
        return f"Rank {self.rank} (process {self.pid} on {self.host})"


class Manifest(_Part):
    format_version: Annotated[int, Field(ge=1, le=FORMAT_VERSION)]
    standing: Standing
    entries: Annotated[list[SentEntry], Field(max_length=MAX_ENTRIES)]
    tensors: dict[Word, SentTensor]


def pack(standing: Standing, entries: list[SentEntry], tensors: Mapping[str, StoredTensor]) -> bytes:
    from safetensors.numpy import save

    members = {name: tensor.elements.reshape(-1).view(np.uint8) for name, tensor in tensors.items()}
    described = {
        name: SentTensor(dtype=dtype, elements=array.dtype.name, shape=[*array.shape], crc32=_crc32(members[name]))
        for name, (array, dtype, _) in tensors.items()
    }
    manifest = Manifest(format_version=FORMAT_VERSION, standing=standing, entries=entries, tensors=described)
    return save(members | {_MANIFEST: np.frombuffer(json.dumps(manifest.model_dump()).encode(), np.uint8)})


def read_manifest(path: Path) -> Manifest:
    with _opened(path) as file:
        member = file.get_slice(_MANIFEST)
        if member.get_dtype() != "U8" or math.prod(member.get_shape()) > MAX_MANIFEST_BYTES:
            raise ValueError(f"its manifest is no text within the limit of {MAX_MANIFEST_BYTES >> 20} MiB")
        content = json.loads(file.get_tensor(_MANIFEST).tobytes())
        if (version := content["format_version"]) != FORMAT_VERSION:
            raise ValueError(f"it has format version {version!r:.20}, and this release reads {FORMAT_VERSION}")
        return Manifest.model_validate(content)


def read_sent_tensor(path: Path, name: str, sent: SentTensor) -> np.ndarray:
    """As `read_tensor` gives it: bfloat16 and float8 come back as float32."""
    with _opened(path) as file:
        raw = file.get_tensor(name)
        if _crc32(raw) != sent.crc32:
            raise ValueError("a tensor does not match its checksum")
        return StoredTensor(raw.view(sent.elements).reshape(sent.shape), sent.dtype, {}).part()


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    from safetensors import safe_open

    try:
        if path.is_symlink() or not path.is_file() or path.stat().st_size > MAX_PARCEL_BYTES:
            raise ValueError(f"it is no plain file within the limit of {MAX_PARCEL_BYTES >> 30} GiB")
        with safe_open(path, "np") as file:
            yield file
    except Exception as error:  # a damaged header or manifest can raise anything
        reason = " ".join(str(error).split())[:200].rstrip(".") or type(error).__name__
        raise InputError(f"Cannot read the parcel {path}: {reason}.") from error


def _crc32(raw: np.ndarray) -> int:
    return zlib.crc32(raw.data)


def _is_deeper(value: Any, limit: int) -> bool:
    inner = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return limit < 0 or any(_is_deeper(item, limit - 1) for item in inner)
