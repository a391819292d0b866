"""Which functions are wrapped, from `apis.yaml` and the config, and what each is called in a dump."""

from __future__ import annotations

import inspect
import re
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fnmatch import translate
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import yaml
from mindspore.ops import Primitive

from monitor.config.dump_settings import ApiGroup
from monitor.dumping.risks import leaves_unwritten, risk_of, works_in_place
from monitor.mindspore.dump import mindtorch


@dataclass(frozen=True, slots=True)
class Api:
    label: str
    communicates: bool = False
    risk: int = 2
    in_place: bool = False
    unread_output: bool = False
    """Its result is memory that nothing has written yet."""


class Site(NamedTuple):
    owner: Any
    name: str
    function: Any
    api: Api


@cache
def api_named(prefix: str, name: str, communicates: bool = False) -> Api:
    return Api(f"{prefix}.{name}", communicates, risk_of(name), works_in_place(name), leaves_unwritten(name))


@cache
def _table() -> dict[str, Any]:
    table = yaml.safe_load(Path(__file__).with_name("apis.yaml").read_text(encoding="utf-8"))
    return table | {"groups": [ApiGroup(**group) for group in table["groups"]]}


@cache
def _pattern(names: tuple[str, ...]) -> re.Pattern[str]:
    return re.compile("|".join(map(translate, names)) or "(?!)")


@cache
def is_dumped(primitive: str) -> bool:
    return not _pattern(tuple(_table()["skipped_primitives"])).match(primitive)


def primitive_classes() -> set[type]:
    """Those that have a `__call__` of their own. Not a monitor's, inside which the user's code may run."""
    found, left = set[type](), [Primitive]
    while left:
        if (kind := left.pop()) not in found:
            found.add(kind)
            left += type.__subclasses__(kind)
    others = (kind for kind in found if not kind.__module__.startswith("monitor."))
    return {kind for kind in others if "__call__" in vars(kind) and is_dumped(kind.__name__)}


def sites_of(group: ApiGroup) -> Iterator[Site]:
    """A primitive that stands for a function, such as `ops.tensor_add`, is among them."""
    owner, wanted, skipped = _imported(group.owner), _pattern(tuple(group.names)), _pattern(tuple(group.skip))
    if not isinstance(owner, ModuleType | type):
        return
    bases = owner.__mro__[-2::-1] if isinstance(owner, type) else [owner]
    for name, member in {name: member for base in bases for name, member in vars(base).items()}.items():
        is_function = inspect.isroutine(member) and callable(member) and not isinstance(member, staticmethod)
        if (is_function or isinstance(member, Primitive)) and wanted.match(name) and not skipped.match(name):
            yield Site(owner, name, member, api_named(group.prefix, name, group.communicates))


def all_sites(extra: Sequence[ApiGroup]) -> list[Site]:
    sites: dict[tuple[int, str], Site] = {}
    for group in (*extra, *_table()["groups"]):
        for site in sites_of(group):
            sites.setdefault((id(site.owner), site.name), site)
    return list(sites.values())


def _imported(path: str) -> Any:
    """Nothing is imported for a config's sake, since that would run code."""
    package, *names = path.split(".")
    found = mindtorch.package() if package == "torch" else sys.modules.get(package)
    for name in names:
        found = getattr(found, "__dict__", {}).get(name)
    return found
