"""A user's function as a rule."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any, get_args

import numpy as np
from numpy.typing import NDArray

from monitor.diagnosis.anomaly import Anomaly
from monitor.diagnosis.rule import Options, Rule
from monitor.diagnosis.step import Step
from monitor.records.incidents import Phase, Severity


class StepView:
    """What a user's rule is given."""

    def __init__(self, step: Step) -> None:
        self.step = step.number
        self.is_thinned = step.is_thinned
        """Whether a budget left the step without most of its rows."""
        self._source = step

    def scalar(self, name: str) -> float | None:
        return self._source.scalar(name)

    def stats(self, kind: str) -> dict[str, NDArray[Any]] | None:
        """The columns of the kind's rows, in the order of execution; None if this step has none."""
        rows = self._source.rows(kind)
        if rows is None:
            return None
        table = rows.table
        columns = {"name": table.name, **table.keys, **{op: rows[op] for op in table.values}, **table.objects}
        return {key: np.array(column) for key, column in columns.items()}


RuleFunction = Callable[[StepView], Anomaly | Iterable[Anomaly] | None]


def rule_name(function: RuleFunction) -> str:
    return getattr(function, "__name__", type(function).__name__)


class Custom(Rule[Options]):
    sees_thinned_steps = True
    spreads = False
    relapse = 10

    def __init__(self, function: RuleFunction) -> None:
        super().__init__(Options())
        self.name = rule_name(function)
        self.function = function

    def check(self, step: Step) -> Iterator[Anomaly]:
        result = self.function(StepView(step))
        for anomaly in [result] if isinstance(result, Anomaly) else result or ():
            if not isinstance(anomaly, Anomaly):
                raise TypeError(f"a rule returns an Anomaly, several or None, not {type(anomaly).__name__}")
            for given, known in ((anomaly.phase, get_args(Phase)), (anomaly.severity, get_args(Severity))):
                if given not in known:
                    raise ValueError(f"{given!r} is none of {', '.join(known)}")
            yield anomaly
