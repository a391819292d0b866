"""Checks `stop_on` and `skip_on` against the rules and the job."""

from __future__ import annotations

from collections.abc import Sequence

from monitor.config.settings import Settings
from monitor.diagnosis.rules import RULES
from monitor.messages import InputError, did_you_mean


def check_actions(settings: Settings, custom: Sequence[str], has_optimizer: bool) -> None:
    known = ["any", "error", *(rule.name for rule in RULES), *custom]
    too_late = {rule.name for rule in RULES if not rule.sudden}
    for key, names in (("stop_on", settings.stop_on), ("skip_on", settings.skip_on)):
        for name in names:
            if name not in known:
                hint = (
                    did_you_mean(name[:100], known)
                    or " Give a rule's name, error or any. Add a rule of your own before monitor()."
                )
                raise InputError(f"{key}: {name[:100]!r} is no rule.{hint}")
            if not getattr(getattr(settings.rules, name, None), "enabled", True) and name not in custom:
                raise InputError(f"{key}: the rule {name} is switched off under rules. Remove one of the two.")
            if key == "skip_on" and name in too_late:
                timely = ", ".join(rule.name for rule in RULES if rule.sudden)
                raise InputError(f"skip_on: {name} is known only after the update. Use stop_on, or one of: {timely}.")
    if settings.skip_on and not has_optimizer:
        raise InputError("skip_on needs the optimizer. Pass it to monitor(), or use stop_on.")
