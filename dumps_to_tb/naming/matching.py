"""Matches the names of two runs whose models are wrapped differently."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Set
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import product

from dumps_to_tb.layers import ACTIVATIONS, has_modules
from dumps_to_tb.naming.mapping import Mapping
from dumps_to_tb.naming.ports import common_path
from monitor.config.selection import squash

Row = tuple[str, str]
"""A kind and a name."""
Rows = frozenset[Row]

_WRAPPERS = re.compile(
    r"(?:^|(?<=\.))(?:module|_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module|base_model\.model)(?:\.|$)"
    r"|^base_model$|(?<=\.)base_layer\.(?=weight$|bias$)"
)
_MAX_DEPTH = 8


@dataclass(frozen=True)
class Naming:
    """What is taken off one run's names."""

    wrappers: bool = False
    prefix: str = ""
    squashed: bool = False
    ported: bool = False
    """Whether MindSpore's words become PyTorch's."""
    mapping: Mapping | None = None

    def __str__(self) -> str:
        parts = ["wrappers"] * self.wrappers + [f"the prefix {self.prefix!r}"] * bool(self.prefix)
        parts += ["what squash_name drops"] * self.squashed + ["MindSpore's own words"] * self.ported
        return " and ".join(parts + ["what the mapping replaces"] * bool(self.mapping))

    def common(self, kind: str, name: str) -> str:
        return _common(self, kind in ACTIVATIONS, name) if has_modules(kind) else name


@lru_cache(maxsize=2**18)
def _common(naming: Naming, is_activation: bool, name: str) -> str:
    module, dot, side = name.rpartition(".") if is_activation else (name, "", "")
    if naming.mapping:
        module = naming.mapping.replaced(module)
    if naming.ported:
        module = common_path(module)
    if naming.wrappers:
        module = _WRAPPERS.sub("", module).rstrip(".")
    if naming.prefix:
        encloses = is_activation and naming.prefix.startswith(f"{module}.")
        module = "" if encloses else f"{module}.".removeprefix(naming.prefix).removesuffix(".")
    return (squash(module) if naming.squashed else module) + dot + side


def match_names(a: Set[Row], b: Set[Row], mapping: Mapping | None = None) -> tuple[Naming, Naming]:
    """The least change under which most rows find a partner. The mapping goes to whichever run has its names."""
    if a == b:
        return Naming(), Naming()

    def shared(pair: tuple[Naming, Naming]) -> int:
        return len(_renamed(a, pair[0]) & _renamed(b, pair[1]))

    mappings = [(None, None), *([(mapping, None), (None, mapping)] if mapping else [])]
    ports = [(False, False), (True, False), (False, True), (True, True)]
    wordings = [
        (Naming(ported=ported[0], mapping=mapped[0]), Naming(ported=ported[1], mapping=mapped[1]))
        for mapped, ported in product(mappings, ports)
    ]
    by_result = {(_renamed(a, pair[0]), _renamed(b, pair[1])): pair for pair in reversed(wordings)}
    found = []
    for rows, pair in reversed(by_result.items()):
        trimmed = zip(_best_trimming(*rows), pair, strict=True)
        one, other = (replace(trim, ported=words.ported, mapping=words.mapping) for trim, words in trimmed)
        found.append((one, other))
    return max(found, key=lambda pair: (shared(pair), -len(str(pair[0])) - len(str(pair[1]))))


def _renamed(rows: Set[Row], naming: Naming) -> Rows:
    return frozenset((kind, naming.common(kind, name)) for kind, name in rows)


def _best_trimming(a: Rows, b: Rows) -> tuple[Naming, Naming]:
    if a == b:
        return Naming(), Naming()

    def renamed(rows: Rows) -> list[tuple[Naming, Rows]]:
        return [(one, _renamed(rows, one)) for one in _candidates(rows)]

    def is_plausible(one: Naming, other: Naming) -> bool:
        # Taking a different part off each model could pair any two layers.
        return not (one.prefix and other.prefix) or (one.prefix in whole[0] and other.prefix in whole[1])

    whole = (_prefixes(a, share=1.0), _prefixes(b, share=1.0))
    pairs = (pair for pair in product(renamed(a), renamed(b)) if is_plausible(pair[0][0], pair[1][0]))
    best = max(pairs, key=lambda p: (len(p[0][1] & p[1][1]), -len(str(p[0][0])) - len(str(p[1][0]))))
    return best[0][0], best[1][0]


def _candidates(rows: Rows) -> Iterator[Naming]:
    yield from (Naming(), Naming(wrappers=True), Naming(squashed=True), Naming(wrappers=True, squashed=True))
    wrapped = any(_WRAPPERS.search(name) for _, name in rows)
    yield from (Naming(wrapped, prefix) for prefix in _prefixes(rows, share=0.5))


def _prefixes(rows: Iterable[tuple[str, str]], share: float) -> list[str]:
    """Those of at least this share of the names, leaving out the modules that enclose them."""
    paths = [Naming(wrappers=True).common(kind, name).split(".") for kind, name in rows]
    found = []
    for depth in range(1, _MAX_DEPTH + 1):
        starts = Counter(tuple(path[:depth]) for path in paths if len(path) > depth and path[0])
        for start, count in starts.most_common(1):
            enclosing = sum(len(path) <= depth and tuple(path[:-1]) == start[: len(path) - 1] for path in paths)
            enclosing += sum(not path[0] for path in paths)
            if count >= share * (len(paths) - enclosing):
                found.append(".".join(start) + ".")
    return found
