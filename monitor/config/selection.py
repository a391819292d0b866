"""Resolves `targets` and `l2_targets` against a model's names, and shortens names as msprobe does."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from monitor.config.settings import L2Targets, Settings
from monitor.messages import did_you_mean
from monitor.records.description import ModuleInfo

Named = tuple[int, str]
"""A virtual pipeline stage and a name in it."""

_SQUASH_AT = [re.compile(rf".*\.({start}.*)") for start in (r"layers?\.", r"embeddings?\.", "final", "output", "norm")]
_WRAPPERS = re.compile(r"^((module|_orig_mod)\.)+")
_STAGE = re.compile(r"(?:(\d{1,9}):)?(.*)", re.DOTALL)


def squash(name: str) -> str:
    return next((match[1] for pattern in _SQUASH_AT if (match := pattern.fullmatch(name))), name)


def parameter_names(modules: Iterable[ModuleInfo]) -> list[Named]:
    return [(m.vpp_stage, f"{m.name}.{own}" if m.name else own) for m in modules for own in m.parameters]


def short_names(names: Sequence[Named], keep: Iterable[str] = ()) -> dict[Named, str]:
    """A name stays whole where its short form is taken, or where it is in `keep`."""
    taken, whole, short = set(names), set(keep), {}
    for stage, name in names:
        candidate = (stage, squash(name))
        if candidate not in taken and name not in whole and f"{stage}:{name}" not in whole:
            taken.add(candidate)
            short[stage, name] = candidate[1]
    return short


@dataclass(frozen=True)
class Selection:
    activations: set[Named]
    """Modules."""
    parameters: set[Named]
    subtrees: set[Named]
    """The targets and all modules inside them."""
    matrices: set[Named]
    attention: set[Named]
    """Modules in which attention is looked for."""
    attention_targets: set[Named]
    """Modules whose first two inputs are q and k, unless attention is seen inside them."""
    router_weights: set[Named]
    router_logits: set[Named]
    unmatched: list[str]
    """A message for each entry that selects nothing."""


def select(settings: Settings, modules: Sequence[ModuleInfo]) -> Selection:
    module_names = [(module.vpp_stage, module.name) for module in modules]
    parameters = parameter_names(modules)
    find = _Matcher(module_names, parameters)

    if settings.targets:
        found = [find.target(target) for target in settings.targets]
        targets, chosen = ({name for pair in found for name in pair[side]} for side in (0, 1))
        subtrees = _inside(targets, module_names) | {(stage, name.rpartition(".")[0]) for stage, name in chosen}
    else:
        targets = subtrees = set(module_names)
        chosen = set(parameters)

    listed = {hook: find.modules(f"l2_targets.{hook}", names or []) for hook, names in settings.l2_targets}
    automatic = settings.l2_targets == L2Targets()
    every_matrix = set(module_names) if settings.l2_targets.linear_hook == [] else listed["linear_hook"]
    return Selection(
        activations=set(module_names) if settings.all_xy else targets,
        parameters=chosen,
        subtrees=subtrees,
        matrices=subtrees if automatic else every_matrix,
        attention=subtrees if automatic else _inside(listed["attention_hook"], module_names),
        attention_targets=listed["attention_hook"],
        router_weights=listed["moe_router_weight_hook"],
        router_logits=listed["moe_router_logit_hook"],
        unmatched=find.unmatched,
    )


def _inside(roots: set[Named], modules: Sequence[Named]) -> set[Named]:
    inside = set(roots)
    for stage, name in modules:  # parents come before their children
        if (stage, name.rpartition(".")[0]) in inside:
            inside.add((stage, name))
    return inside


class _Matcher:
    def __init__(self, modules: Sequence[Named], parameters: Sequence[Named]) -> None:
        self._modules = modules
        self._parameters = parameters
        self._short: dict[str, str] = {}
        self.unmatched: list[str] = []

    def target(self, entry: str) -> tuple[set[Named], set[Named]]:
        """A target names a module exactly, and parameters by the start of their names."""
        modules, parameters = self._find(entry, self._parameters)
        if not modules and not parameters:
            self._report("targets", entry)
        return modules, parameters

    def modules(self, key: str, entries: Iterable[str]) -> set[Named]:
        found: set[Named] = set()
        for entry in entries:
            modules, _ = self._find(entry, [])
            if not modules:
                self._report(key, entry)
            found |= modules
        return found

    def _find(self, entry: str, among: Sequence[Named]) -> tuple[set[Named], set[Named]]:
        """Tries the name as written, then without a wrapper's prefix, and each against short names."""
        stages, written = _split(entry)
        for spell in (str, self._squash):
            for wanted in (written, _WRAPPERS.sub("", written)):
                modules = {n for n in self._modules if stages in (None, n[0]) and spell(n[1]) == wanted}
                parameters = {n for n in among if stages in (None, n[0]) and spell(n[1]).startswith(wanted)}
                if modules or parameters:
                    return modules, parameters
        return set(), set()

    def _squash(self, name: str) -> str:
        if name not in self._short:
            self._short[name] = squash(name)
        return self._short[name]

    def _report(self, key: str, entry: str) -> None:
        stage, _ = _split(entry)
        names = [name if stage is None else f"{own}:{name}" for own, name in self._modules if name]
        hint = did_you_mean(entry[:200], names) if len(self.unmatched) < 10 else ""
        hint = hint or " Names are those of model.named_modules(), with no wildcards."
        self.unmatched.append(f"{key}: {entry!r} matches no module.{hint}")


def _split(entry: str) -> tuple[int | None, str]:
    match = _STAGE.fullmatch(entry)
    assert match is not None
    return (None if match[1] is None else int(match[1])), match[2]
