"""The built-in names for a model that is ported between PyTorch and MindSpore, from `ports.yaml`."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

from monitor.config.parsing import parse_file
from monitor.records.dump import EntryName


@dataclass(frozen=True)
class PortNames:
    """Each table leads from a name to the one that both frameworks are given."""

    cells: dict[str, str]
    apis: dict[str, str]
    parameters: dict[str, str]
    children: dict[str, str]
    states: dict[str, str]
    keywords: dict[str, str]
    wrappers: list[str]
    arguments: dict[str, dict[str, list[Any]]]
    """By operation and keyword: the position and the default, each None where it does not hold for both."""

    def operation(self, name: EntryName) -> str:
        own = name.operation
        if name.is_module:
            return self.cells.get(own, own)
        return self.apis.get(f"{name.prefix}.{own}") or self.apis.get(own, own)


@cache
def port_names() -> PortNames:
    data = parse_file(Path(__file__).with_name("ports.yaml"))

    def table(key: str, spelt: Any = str) -> dict[str, str]:
        return {spelt(other): spelt(name) for name, others in data[key].items() for other in others}

    return PortNames(
        **{key: table(key, _as_operation) for key in ("cells", "apis")},
        **{key: table(key) for key in ("parameters", "children", "states", "keywords")},
        wrappers=data["wrappers"],
        arguments={_as_operation(name): keywords for name, keywords in data["arguments"].items()},
    )


@lru_cache(maxsize=2**16)
def common_path(path: str) -> str:
    """Of a module or a parameter."""
    names, words = port_names(), path.split(".")
    while words and words[0] in names.wrappers:
        del words[0]
    words = [names.children.get(word, word) for word in words]
    return ".".join([*words[:-1], *(names.parameters.get(word, word) for word in words[-1:])])


def _as_operation(name: str) -> str:
    prefix, dot, word = name.rpartition(".")
    return prefix + dot + EntryName("", word, "", 0).operation
