"""Layers: their labels, the modules that they belong to, and their order.

A *layer* is a row's name, with `vp<stage>:` before it from stage 1 and `:head<h>` after it where it has a head.
"""

from __future__ import annotations

import re
from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

from monitor.records.incidents import Incident
from monitor.records.kinds import HISTOGRAM_PREFIX, KINDS, kind_of
from monitor.records.msprobe_rows import COMMUNICATION

Module = tuple[int, str]
"""Stage and path."""

ACTIVATIONS = ("actv", "actv_grad")
_LABEL = re.compile(r"(?:vp(?P<stage>[1-9]\d{0,17}):)?(?P<name>.*?)(?::head(?P<head>\d{1,18}))?", re.DOTALL)
_ROOT = re.compile(r"^(vp\d+:)?(?=\.|:head\d+$|$)")
_ACTIVATION = re.compile(r"(?P<module>.*)\.(?P<side>input|output)(?:_(?P<index>\d{1,9}))?", re.DOTALL)


class Layer(NamedTuple):
    stage: int
    module: str
    """Its whole name, where it belongs to no module."""
    head: int = -1
    is_output: bool = False
    position: int = 0
    """Among the module's inputs, or its outputs."""


def label(stage: int, name: str, head: int = -1) -> str:
    return (f"vp{stage}:" if stage else "") + name + (f":head{head}" if head >= 0 else "")


def layer_title(text: str) -> str:
    """As `layerTitle` on the page: the root module's path is empty, which would read as a mistake."""
    return _ROOT.sub(r"\1(model)", text)


def split_label(text: str) -> tuple[int, str]:
    """Stage and name."""
    return _parse(text, "module")[:2]


def parse(kind: str, text: str) -> Layer:
    is_own = bool(kind_of(kind).suffix) or not has_modules(kind)
    return _parse(text, "activation" if kind in ACTIVATIONS else "module" if is_own else "parameter")


@lru_cache(maxsize=2**16)
def _parse(text: str, names: str) -> Layer:
    match = _LABEL.fullmatch(text)
    assert match
    stage, name, head = int(match["stage"] or 0), match["name"], int(match["head"] or -1)
    if activation := names == "activation" and _ACTIVATION.fullmatch(name):
        return Layer(stage, activation["module"], head, activation["side"] == "output", int(activation["index"] or 0))
    return Layer(stage, name if names == "module" else name.rpartition(".")[0], head)


def has_modules(kind: str) -> bool:
    """Whether its names are paths in the model."""
    return kind not in ("scalars", "adhoc", COMMUNICATION)


def charted_kinds(kinds: Iterable[str]) -> list[str]:
    """The kinds that have numbers to chart, in the order of a training step."""
    present = {kind for kind in kinds if not kind.startswith(HISTOGRAM_PREFIX)}
    return [kind for kind in KINDS if kind in present] + sorted(present - KINDS.keys())


def incident_place(incident: Incident) -> tuple[str, str] | None:
    """The kind and layer whose numbers show the incident."""
    kind, name = incident.evidence.get("kind"), incident.evidence.get("row", incident.name)
    if not (isinstance(kind, str) and isinstance(name, str)):
        return None
    head = incident.evidence.get("head")
    return kind, label(incident.vpp_stage, name, head if isinstance(head, int) else -1)


def matching(labels: Iterable[str], search: str) -> list[str]:
    """Those that contain every word, as the page shows them."""
    words = search.casefold().split()
    if not words:
        return list(labels)
    shown = ((text, layer_title(text).casefold()) for text in labels)
    return [text for text, title in shown if all(word in title for word in words)]


@lru_cache(maxsize=32)
def forward(kind: str, labels: tuple[str, ...], order: tuple[Module, ...]) -> list[str]:
    """As the forward pass meets them: a module's inputs, its parts, then its outputs."""
    spans: dict[Module, tuple[int, int]] = {}
    for position, (stage, module) in enumerate(order):
        parts = module.split(".") if module else []
        for depth in range(len(parts) + 1):
            enclosing = (stage, ".".join(parts[:depth]))
            spans[enclosing] = (spans.get(enclosing, (position,))[0], position)

    def key_of(layer: Layer) -> tuple[int, ...] | None:
        if (layer.stage, layer.module) not in spans:
            return None
        (enters, leaves), length = spans[layer.stage, layer.module], len(layer.module)
        return (leaves, 1, -length, layer.position) if layer.is_output else (enters, 0, length, layer.position)

    keys: dict[str, tuple[int, ...]] = {}
    key: tuple[int, ...] = ()
    for text in labels:
        # A layer whose module was never called stays behind its neighbour.
        key = keys[text] = key_of(parse(kind, text)) or key
    return sorted(keys, key=keys.__getitem__) if has_modules(kind) else list(labels)
