"""The process's one DuckDB. It holds no tables, stays within a fixed memory, and never reaches the network."""

from __future__ import annotations

import re
import tempfile
import threading
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import Any

import duckdb
import numpy as np
import pandas as pd

from dumps_to_tb.workers import usable_cores

MEMORY_MB = 600
"""Beyond it, a query goes on through temporary files."""
_MAX_THREADS = 6
"""Each needs its own buffers within that memory."""

_opening = threading.Lock()


def cursor(**frames: pd.DataFrame) -> duckdb.DuckDBPyConnection:
    """For one thread. Each frame is a table under its keyword."""
    with _opening:
        own = _database()[0].cursor()
    for name, frame in frames.items():
        own.register(name, frame)
    return own


def columns(query: str, parameters: Any = None, **frames: pd.DataFrame) -> dict[str, np.ndarray]:
    """The answer, by column. One that holds a NULL is a masked array."""
    with cursor(**frames) as own:
        return own.execute(query, parameters).fetchnumpy()  # type: ignore[return-value]


def quoted(name: str) -> str:
    """A column's name, whatever it holds."""
    return '"' + name.replace('"', '""') + '"'


def literal(text: object) -> str:
    """For the places where SQL takes no parameter."""
    return "'" + str(text).replace("'", "''") + "'"


def files(paths: Iterable[Path]) -> str:
    """A list for a `read_` function, which takes each path for a pattern."""
    return "[" + ", ".join(literal(re.sub(r"[*?\[]", r"[\g<0>]", str(path))) for path in paths) + "]"


def parquet(paths: Iterable[Path]) -> str:
    """The rows of files that have the same columns. A directory such as `lr=0.1` is not taken for one more."""
    return f"read_parquet({files(paths)}, hive_partitioning = false)"


@cache
def _database() -> tuple[duckdb.DuckDBPyConnection, tempfile.TemporaryDirectory[str]]:
    spill = tempfile.TemporaryDirectory(prefix="trainermon-", ignore_cleanup_errors=True)
    settings: dict[str, Any] = {
        "autoinstall_known_extensions": False,
        "autoload_known_extensions": False,
        "python_enable_replacements": False,
        "memory_limit": f"{MEMORY_MB}MB",
        "threads": min(usable_cores(), _MAX_THREADS),
        "temp_directory": spill.name,
    }
    return duckdb.connect(config=settings), spill
