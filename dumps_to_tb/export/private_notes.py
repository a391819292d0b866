"""Takes out of incidents and of a launch's description what may quote the data, or is the job's own business."""

from __future__ import annotations

import re
from dataclasses import replace
from pathlib import PurePath
from typing import Any

from dumps_to_tb.export.private_rows import RowFilter, Secrecy, shown_value
from dumps_to_tb.ranks import RANK_RULES
from monitor.config import Settings
from monitor.diagnosis import RULE_NAMES
from monitor.records.description import Description
from monitor.records.incidents import Incident
from monitor.records.kinds import TENSOR_OPS

_WITHHELD = "[withheld]"
_QUOTE_AN_ELEMENT = ("bad_batch", "overflow_risk")
_NUMBER = re.compile(r"(?<![\w.])(?=(\d+(\.\d+)?(e[+-]?\d+)?))\1(?![\w%])")
_EXCEPTION = re.compile(r"(\w+): .*", re.DOTALL)
_NAMES_THE_ROW = ("kind", "row", "head", "shape", "dtype", "came_back_at")
_OF_THE_CALL = ("entry", "op", "source", "message")
_PRIVATE_SETTINGS = ("output_dir", "append_output", "format", "alert", "cc_distribution")


def shared_incident(incident: Incident, rows: RowFilter, dump: str | None) -> Incident:
    """`dump` is the place of its replay's dump in the slice."""
    is_ours = incident.rule in (*RULE_NAMES, *RANK_RULES)
    evidence = _evidence(incident.evidence, rows) if is_ours else {}
    if isinstance(replay := incident.evidence.get("replay"), dict):
        evidence["replay"] = {key: replay[key] for key in _OF_THE_CALL if key in replay}
        evidence["replay"] |= {"dump": dump} if dump else {}
        evidence["replay"] |= {"failed": "The replay found no call."} if "failed" in replay else {}
    checkpoint = incident.checkpoint
    return replace(
        incident,
        message=_message(incident.rule, incident.message),
        advice=incident.advice if is_ours else "",
        evidence=evidence,
        effects=[replace(effect, message=_message(effect.rule, effect.message)) for effect in incident.effects],
        batch=None,
        checkpoint=checkpoint and {"name": PurePath(str(checkpoint.get("name"))).name, "step": checkpoint.get("step")},
    )


def shared_description(description: Description) -> Description:
    known = Settings.model_fields.keys() - _PRIVATE_SETTINGS
    config = {key: value for key, value in description.config.items() if key in known}
    if isinstance(config.get("targets"), dict):  # its values are free-form
        config["targets"] = list(config["targets"])
    return replace(
        description,
        config=config,
        whereabouts=None,  # what it showed is among the incidents
        gaps=[replace(gap, reason=_without_text(gap.reason)) for gap in description.gaps],
        failure=description.failure and _without_text(description.failure),
    )


def _without_text(exception: str) -> str:
    """That of a `KeyError`, for one, is the key."""
    return _EXCEPTION.sub(rf"\1: {_WITHHELD}", exception, count=1)


def _message(rule: str, message: str) -> str:
    if rule == "stopped_rank":
        return re.sub(
            r"(failed with \w+): .*?(?=\. Its last collective|\. Left waiting|\.$)", rf"\1: {_WITHHELD}", message
        )
    if rule not in (*RULE_NAMES, *RANK_RULES):
        return f"The job's own rule {rule} found this. Its words may quote the data, and are withheld."
    return _NUMBER.sub(_WITHHELD, message) if rule in _QUOTE_AN_ELEMENT else message


def _evidence(evidence: dict[str, Any], rows: RowFilter) -> dict[str, Any]:
    secrecy = rows.secrecy_of(str(evidence.get("kind")), str(evidence.get("row")))
    if secrecy == Secrecy.OPEN:
        return {key: value for key, value in evidence.items() if key not in ("id", "replay")}
    kept = {}
    for key, value in evidence.items():
        if key in _NAMES_THE_ROW or (key in TENSOR_OPS and value in ("nan", "inf", "-inf")):
            kept[key] = value
        elif key in TENSOR_OPS and isinstance(value, int | float):
            kept[key] = shown_value(key, value, secrecy)
    return {key: value for key, value in kept.items() if value is not None}
