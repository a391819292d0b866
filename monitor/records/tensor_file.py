"""Reads a stored tensor as a NumPy array, with no framework. Nothing in a file can run code.

A `.pt` file is a zip of a pickle and the raw bytes. The pickle may name only the few things that describe a plain
tensor, and each name leads to a stand-in of ours. bfloat16 and float8 come back as float32.
"""

from __future__ import annotations

import io
import math
import pickle
import pickletools
import struct
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from monitor.messages import InputError

MAX_TENSOR_BYTES = 16 * 2**30
_MAX_PICKLE_BYTES = 2**16
_MAX_INFLATED_BYTES = 2**28
"""torch does not compress, but a tool that packed the file again may have."""
_LOCAL_HEADER = struct.Struct("<26xHH")
"""Of a zip's member. It ends with the lengths of the name and the padding, which stand before the data."""

_STORAGES = {
    "Double": "float64",
    "Float": "float32",
    "Half": "float16",
    "BFloat16": "bfloat16",
    "Long": "int64",
    "Int": "int32",
    "Short": "int16",
    "Char": "int8",
    "Byte": "uint8",
    "Bool": "bool",
    "ComplexFloat": "complex64",
    "ComplexDouble": "complex128",
}
_FLOAT8 = {
    "float8_e4m3fn": (3, 7),
    "float8_e4m3fnuz": (3, 8),
    "float8_e5m2": (2, 15),
    "float8_e5m2fnuz": (2, 16),
    "float8_e8m0fnu": (0, 127),
}
"""Bits of mantissa, and the exponent's bias."""
_STORED_AS = {"bfloat16": "uint16"} | dict.fromkeys(_FLOAT8, "uint8")
_DTYPES = {*_STORAGES.values(), *_FLOAT8, "uint16", "uint32", "uint64"}
_REFUSED_OPCODES = frozenset({"BUILD", "INST", "OBJ", "NEWOBJ", "NEWOBJ_EX", "EXT1", "EXT2", "EXT4"})


class _Storage(NamedTuple):
    dtype: str
    key: str


class _Tensor(NamedTuple):
    storage: _Storage
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: str
    flags: dict[str, bool] | None


def _typed(storage: _Storage, offset: int, shape: Any, strides: Any, _: bool, __: Any, flags: Any = None) -> _Tensor:
    return _Tensor(storage, offset, shape, strides, storage.dtype, flags)


def _untyped(storage: _Storage, offset: int, shape: Any, strides: Any, _: bool, __: Any, *rest: Any) -> _Tensor:
    return _Tensor(storage, offset, shape, strides, rest[0], rest[1] if len(rest) > 1 else None)


_STAND_INS: dict[str, Any] = {
    "torch._utils._rebuild_tensor_v2": _typed,
    "torch._utils._rebuild_tensor_v3": _untyped,
    "torch._utils._rebuild_parameter": lambda tensor, *_: tensor,
    "torch._utils._rebuild_parameter_with_state": lambda tensor, *_: tensor,
    "torch._tensor._rebuild_from_type_v2": lambda rebuild, _, arguments, __: rebuild(*arguments),
    "collections.OrderedDict": lambda: {},  # noqa: PIE807 (unlike dict, it takes no arguments)
    "torch.Tensor": None,
    "torch.storage.UntypedStorage": "uint8",
    **{f"torch.{name}Storage": dtype for name, dtype in _STORAGES.items()},
    **{f"torch.{dtype}": dtype for dtype in _DTYPES},
}


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if f"{module}.{name}" not in _STAND_INS:
            raise ValueError(f"it asks for {module}.{name}, which is no part of a plain tensor and was not run")
        return _STAND_INS[f"{module}.{name}"]

    def persistent_load(self, identity: Any) -> _Storage:
        return _Storage(identity[1], identity[2])


class StoredTensor(NamedTuple):
    """Only the part that is asked for is converted, and of a mapped file only that is read."""

    elements: np.ndarray
    dtype: str
    flags: dict[str, bool]

    def part(self, index: Any = ...) -> np.ndarray:
        array = _widened(np.asarray(self.elements[index]), self.dtype)
        array = np.conj(array) if self.flags.get("conj") else array
        return np.asarray(-array if self.flags.get("neg") else array)


def read_tensor(path: Path) -> np.ndarray:
    with _told(path):
        return open_tensor(path, map_from=math.inf).part()


def open_tensor(path: Path, map_from: float) -> StoredTensor:
    """A file of `map_from` bytes or more is mapped, which leaves its checksum unchecked."""
    with _told(path):
        if not path.is_file():
            raise ValueError("there is no such file")
        return _open_npy(path) if path.suffix == ".npy" else _open_pt(path, map_from)


@contextmanager
def _told(path: Path) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # a damaged zip, pickle or header can raise anything
        reason = error.strerror if isinstance(error, OSError) and error.strerror else str(error) or type(error).__name__
        raise InputError(f"Cannot read the tensor {path}: {reason[:200].rstrip('.')}. Dump it again.") from error


def _open_npy(path: Path) -> StoredTensor:
    # Mapping refuses pickled objects, and a header that claims more than the file holds.
    mapped = np.lib.format.open_memmap(path, mode="r")
    if mapped.dtype.kind not in "biufc":
        raise ValueError(f"it holds {mapped.dtype}, not numbers")
    _check_size(mapped.nbytes)
    return StoredTensor(mapped, mapped.dtype.name, {})


def _open_pt(path: Path, map_from: float) -> StoredTensor:
    if not zipfile.is_zipfile(path):
        raise ValueError("it is cut short, or torch.save did not write it")
    with zipfile.ZipFile(path) as archive:
        members = {member.filename.partition("/")[2]: member for member in archive.infolist()}
        if "data.pkl" not in members or members["data.pkl"].file_size > _MAX_PICKLE_BYTES:
            raise ValueError("it holds something other than one tensor")
        tensor = _unpickle(archive.read(members["data.pkl"]))
        member = members[f"data/{tensor.storage.key}"]
        _check_size(member.file_size, _MAX_INFLATED_BYTES if member.compress_type else MAX_TENSOR_BYTES)
        is_big_endian = "byteorder" in members and archive.open(members["byteorder"]).read(3) == b"big"
        is_mapped = member.file_size >= map_from and not member.compress_type
        raw = _mapped(path, member) if is_mapped else archive.read(member)
    dtype = np.dtype(_STORED_AS.get(tensor.dtype, tensor.dtype)).newbyteorder(">" if is_big_endian else "<")
    size = math.prod(tensor.shape)
    _check_size(size * dtype.itemsize)
    strides = [stride * dtype.itemsize for stride in tensor.strides]
    if size and not len(raw):
        raise ValueError("its data is missing")
    # The constructor checks that every element lies inside the buffer.
    view = np.ndarray(tensor.shape, dtype, raw, tensor.offset * dtype.itemsize, strides) if size else None
    return StoredTensor(np.zeros(tensor.shape, dtype) if view is None else view, tensor.dtype, dict(tensor.flags or {}))


def _mapped(path: Path, member: zipfile.ZipInfo) -> np.ndarray:
    with path.open("rb") as file:
        file.seek(member.header_offset)
        lengths = _LOCAL_HEADER.unpack(file.read(_LOCAL_HEADER.size))
        return np.memmap(file, np.uint8, "r", file.tell() + sum(lengths), member.file_size)


def _unpickle(data: bytes) -> _Tensor:
    for opcode, argument, _ in pickletools.genops(data):
        # These would change the stand-ins, and the unpickler allocates its memo up to any index that it is given.
        if opcode.name in _REFUSED_OPCODES or (opcode.name.endswith("PUT") and int(str(argument)) > len(data)):
            raise ValueError("it holds an object that is no plain tensor, which was not built")
    tensor = _Unpickler(io.BytesIO(data)).load()
    if not isinstance(tensor, _Tensor) or tensor.dtype not in _DTYPES:
        raise ValueError("it holds something other than one tensor")
    if not all(type(number) is int and number >= 0 for number in (tensor.offset, *tensor.shape, *tensor.strides)):
        raise ValueError("its shape is damaged")
    return tensor


def _check_size(size: int, limit: int = MAX_TENSOR_BYTES) -> None:
    if size > limit:
        raise ValueError(f"it is larger than the limit of {limit >> 20} MiB")


def _widened(array: np.ndarray, dtype: str) -> np.ndarray:
    if dtype == "bfloat16":
        return np.asarray(array.astype(np.uint32) << np.uint32(16)).view(np.float32)
    return _float8_values(dtype)[array] if dtype in _FLOAT8 else array.astype(dtype, order="C")


@cache
def _float8_values(dtype: str) -> np.ndarray:
    """What each of the 256 bytes means."""
    bits, bias = _FLOAT8[dtype]
    codes = np.arange(256)
    if not bits:
        return np.where(codes == 255, np.nan, 2.0 ** (codes - bias)).astype(np.float32)
    exponent, fraction = (codes & 127) >> bits, (codes % 2**bits) / 2**bits
    values = np.where(exponent, (1 + fraction) * 2.0 ** (exponent - bias), fraction * 2.0 ** (1 - bias))
    if dtype.endswith("fnuz"):
        values[128] = np.nan
    elif dtype.endswith("fn"):
        values[[127, 255]] = np.nan
    else:
        values = np.where(exponent == 31, np.where(fraction, np.nan, np.inf), values)
    return np.where(codes > 127, -values, values).astype(np.float32)
