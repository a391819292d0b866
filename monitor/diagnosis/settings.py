"""The config's `rules`: a section for each rule, or just true or false."""

from __future__ import annotations

from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, create_model

from monitor.diagnosis.rule import Options
from monitor.diagnosis.rules import RULES

RULE_NAMES = tuple(rule.name for rule in RULES)


def _section(value: Any) -> Any:
    return {"enabled": value} if isinstance(value, bool) else value


_FIELDS: dict[str, Any] = {
    rule.name: (Annotated[rule.Settings, BeforeValidator(_section)], rule.Settings()) for rule in RULES
}
RuleSettings: type[BaseModel] = create_model("RuleSettings", __config__=Options.model_config, **_FIELDS)
