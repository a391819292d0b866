"""Where a heatmap marks the incidents, and the anomalies that followed from them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from dumps_to_tb.index.snapshot import Range
from dumps_to_tb.layers import incident_place, label
from monitor.records.incidents import Effect, Incident
from monitor.records.kinds import is_optimizer_state

_PHASES = {
    "actv": ("data", "forward"),
    "attention_hook": ("forward",),
    "actv_grad": ("backward",),
    "grad_unreduced": ("backward",),
    "grad_reduced": ("backward", "reduce"),
    **dict.fromkeys(("param_origin", "param_updated", "update", "linear_hook"), ("update",)),
    "scalars": ("loss",),
}
"""An effect does not say in which kind it was seen, so it is marked in those of its phase."""


def marks(
    incidents: Sequence[Incident],
    kind: str,
    axes: str,
    steps: Range,
    layer_rows: Mapping[str, int],
    rank_lines: Mapping[int, int],
) -> dict[str, list[dict[str, Any]]]:
    """`marks` for where incidents began, and `anomalies` for those and their effects, each with its `text`."""
    found: dict[str, list[dict[str, Any]]] = {"marks": [], "anomalies": []}
    for incident in incidents:
        place = incident_place(incident)
        layers = [place[1] if place and place[0] == kind else None]
        layers += [_layer_of(effect, incident.vpp_stage, kind, layer_rows) for effect in incident.effects]
        events: list[Incident | Effect] = [incident, *incident.effects]
        for event, layer in zip(events, layers, strict=True):
            if incident.rank not in rank_lines or (axes == "layer-rank" and not steps[0] <= event.step <= steps[1]):
                continue
            if layer not in layer_rows and not (axes == "rank-step" and event is incident):
                continue
            row = rank_lines[incident.rank] if axes == "rank-step" else layer_rows[layer or ""]
            where = {"step": event.step, "row": row, "layer": layer}
            where |= {} if axes == "layer-step" else {"rank": incident.rank}
            found["marks"] += [where] if event is incident else []
            found["anomalies"].append(where | {"began": event is incident, "text": f"{event.rule}: {event.message}"})
    return found


def _layer_of(effect: Effect, stage: int, kind: str, shown: Mapping[str, int]) -> str | None:
    if effect.phase not in _PHASES.get(kind, ("update",) if is_optimizer_state(kind) else ()):
        return None
    side = ".input" if effect.phase == "data" or kind == "actv_grad" else ".output"
    names = (label(stage, effect.name + ending) for ending in ("", side, f"{side}_0", ".output", ".weight"))
    return next((name for name in names if name in shown), None)
