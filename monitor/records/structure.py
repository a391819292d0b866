"""msprobe's two one-off files: `module_struct.json` and `stack_info.csv`."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from monitor.records.csv_writer import text_cell
from monitor.records.json_file import write_json


def write_module_struct(root: Path, rank: int, modules: Mapping[str, Any]) -> Path:
    path = root / "module_struct" / f"rank{rank}" / "module_struct.json"
    path.parent.mkdir(parents=True, exist_ok=True)
    write_json(path, modules)
    return path


def write_stack_info(directory: Path, stacks: Mapping[str, str]) -> None:
    rows = "".join(f"{text_cell(name)},{text_cell(stack)}\n" for name, stack in stacks.items())
    (directory / "stack_info.csv").write_bytes(f"module_name,stack_info\n{rows}".encode("utf-8", "backslashreplace"))
