"""How calls are checked."""

from __future__ import annotations

from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

from monitor.accuracy.calls import CannotCheck
from monitor.records.dump import EntryName

MAX_ELEMENTS = 2**28


def too_large(count: float, limit: int) -> CannotCheck:
    return CannotCheck(f"It needs {min(count, 10**30):,.0f} elements, and --max-elements is {limit:,}.")


@dataclass(frozen=True)
class Options:
    device: str = "cpu"
    """Where the calls of a statistics dump run."""
    seed: int = 0
    tf32: bool = False
    """float32 products may round their operands to TF32 or HF32."""
    allow: tuple[str, ...] = ()
    deny: tuple[str, ...] = ()
    references: tuple[Path, ...] = ()
    """Python files that register references."""
    max_elements: int = MAX_ELEMENTS
    """Of a call's tensors together, and of each that it makes."""
    scripts: Path | None = None
    """Where to write a script for each call with an error."""

    def wants(self, entry: str) -> bool:
        """A pattern names the API (`gelu`), with its prefix (`Functional.gelu`), or one call (`Functional.gelu.0`)."""
        name = EntryName.parse(entry)
        spellings = [name.subject, name.subject.rpartition(".")[2], name.label, f"{name.label}.{name.number}"]
        spellings += [str(name.forward), str(name._replace(direction="backward"))]

        def among(patterns: tuple[str, ...]) -> bool:
            return any(fnmatchcase(spelling, pattern) for pattern in patterns for spelling in spellings)

        return (not self.allow or among(self.allow)) and not among(self.deny)
