"""Opens a kernel dump that MindSpore wrote without our debugger, by making an ordinary dump of it in the cache."""

from __future__ import annotations

import os
import shutil
from collections import defaultdict
from contextlib import closing
from functools import partial
from itertools import count
from pathlib import Path

import numpy as np

from dumps_to_tb.cache import CacheDirectory
from dumps_to_tb.progress import report_progress
from monitor.messages import InputError, warn
from monitor.records.dump import FORMAT_VERSION, TENSOR_DIRECTORY
from monitor.records.dump_writer import DumpWriter
from monitor.records.kernel_dump import kernel_directories
from monitor.records.kernel_entries import kernel_entries
from monitor.records.layout import file_name

_in_use: dict[object, CacheDirectory] = {}
"""Kept until the process ends, since the dump is read later."""


def converted_kernels(path: Path) -> Path | None:
    """None where there is no kernel dump."""
    if not (found := kernel_directories(path)):
        return None
    try:
        files = (one for directories in found.values() for top in directories for one in (top, top / "statistic.csv"))
        subject = ("kernels", FORMAT_VERSION, *((str(one), one.stat().st_mtime_ns) for one in files if one.exists()))
        if subject not in _in_use:
            _in_use[subject] = CacheDirectory(*subject)
        root, done = (_in_use[subject].path / name for name in ("kernels", "done"))
        if not done.exists():
            shutil.rmtree(root, ignore_errors=True)
            for number, ((step, rank), directories) in enumerate(found.items()):
                report_progress("Reading the kernel dump", number, len(found))
                _convert(directories, root / f"step{step}" / f"rank{rank}")
            done.touch()
    except OSError as error:
        raise InputError(f"Cannot convert the kernel dump in {path}: {error}. Check TRAINERMON_CACHE_DIR.") from error
    warn(f"{path} holds MindSpore's own kernel dump. It is read from {root}, which TensorBoard opens too.")
    return root


def _convert(directories: list[Path], target: Path) -> None:
    header = {"task": "tensor", "level": "L2", "framework": "mindspore", "dump_data_dir": None}
    numbers: defaultdict[str, count[int]] = defaultdict(count)
    damage: list[str] = []
    keep = partial(_keep, target / TENSOR_DIRECTORY)
    with closing(DumpWriter(target, header)) as writer:
        for entry in kernel_entries(
            directories, keep, damage, number=lambda kind: next(numbers[kind]), checksums=False
        ):
            writer.add(*entry)
        for sentence in damage[:20]:
            writer.add_gap(sentence)
        writer.mark(complete=True)


def _keep(directory: Path, stem: str, file: Path, _: np.ndarray) -> str:
    directory.mkdir(exist_ok=True)
    path = directory / file_name(stem, ".npy")
    try:
        os.link(file, path)
    except OSError:  # another file system, or another user's file
        shutil.copyfile(file, path)
    return path.name
