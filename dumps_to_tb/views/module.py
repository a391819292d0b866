"""All that a run holds of one module."""

from __future__ import annotations

from typing import Any

from dumps_to_tb.index.followed import RunState
from dumps_to_tb.layers import ACTIVATIONS, charted_kinds, has_modules, label, matching, parse
from dumps_to_tb.views.order import layers_of, modules_of
from monitor.records.kinds import kind_of

MAX_MODULES = 500
_BY_HEAD = "attention_head"


def companion_kind(kind: str) -> str:
    """What to show beside a layer's rows: a value's gradient, and a gradient's value."""
    return {"actv": "actv_grad", "actv_grad": "actv", "grad_reduced": "param_origin"}.get(kind, "grad_reduced")


def module(run: RunState, place: tuple[str, str] | None, search: str) -> dict[str, Any]:
    """The module of a kind and layer, or else the first with the most kinds, among the `modules` that match."""
    known = run.rows.remembered("tensors", lambda: _tensors(run))
    names = matching(known, search)
    name = label(*parse(*place)[:2]) if place else max(names or known, key=lambda one: len(known[one]), default=None)
    own = known.get(name, {}) if name is not None else {}
    if place and not has_modules(place[0]):
        own = {place[0]: [place[1]]} if place[1] in run.rows.layers.get(place[0], ()) else {}
    start = max(min(names.index(name) - MAX_MODULES // 2, len(names) - MAX_MODULES), 0) if name in names else 0
    return {
        "module": name,
        "type": run.rows.remembered("types", lambda: _types(run)).get(name or ""),
        "tensors": [{"kind": kind, "of": _owner(kind), "layers": layers} for kind, layers in own.items()],
        "modules": [{"module": one, "place": _entry(known[one])} for one in names[start : start + MAX_MODULES]],
        "matched": len(names),
    }


def _tensors(run: RunState) -> dict[str, dict[str, list[str]]]:
    """The layers of each module by kind, all in order."""
    found: dict[str, dict[str, list[str]]] = {label(*one): {} for one in modules_of(run)}
    for kind in charted_kinds(run.rows.kinds):
        for text in run.rows.layers[kind] if has_modules(kind) and kind != _BY_HEAD else ():
            found.setdefault(label(*parse(kind, text)[:2]), {}).setdefault(kind, []).append(text)
    if not any(description.execution_order for description in run.files.descriptions):  # parts came before wholes
        entered = dict.fromkeys(label(*parse("actv", text)[:2]) for text in layers_of(run, "actv"))
        found = {name: found[name] for name in (*entered, *found)}
    return {name: kinds for name, kinds in found.items() if kinds}


def _types(run: RunState) -> dict[str, str]:
    trees = {id(description.modules): description.modules for description in run.files.descriptions}
    return {label(one.vpp_stage, one.name): one.type for tree in trees.values() for one in tree}


def _owner(kind: str) -> str:
    """Kinds with the same owner have the same layers, so that one choice serves them all."""
    if kind in ACTIVATIONS:
        return "activation"
    return "module" if kind_of(kind).suffix or not has_modules(kind) else "buffer" if kind == "buffer" else "parameter"


def _entry(tensors: dict[str, list[str]]) -> dict[str, str]:
    kind, layers = next(iter(tensors.items()))
    return {"kind": kind, "layer": next((text for text in layers if parse(kind, text).is_output), layers[0])}
