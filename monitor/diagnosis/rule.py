"""A rule looks for one kind of fault. It knows nothing of hooks, files or other rules' findings."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Set
from typing import Annotated, ClassVar, Generic, TypeVar

from pydantic import BaseModel, ConfigDict, Field

from monitor.diagnosis.anomaly import Anomaly
from monitor.diagnosis.memory import Remembers
from monitor.diagnosis.step import Step

Steps = Annotated[int, Field(ge=1, le=1_000_000)]
Factor = Annotated[float, Field(gt=1, allow_inf_nan=False)]
Fraction = Annotated[float, Field(gt=0, le=1)]


class Options(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, frozen=True, use_attribute_docstrings=True)

    enabled: bool = True


Own = TypeVar("Own", bound=Options)


class Rule(Remembers, Generic[Own]):
    name: str
    Settings: ClassVar[type[Options]] = Options
    needs: ClassVar[tuple[tuple[str, ...], ...]] = ()
    """Each entry lists alternatives, as `kind`, `kind.op` or `scalars.name`; one of them must have been recorded."""
    follows: ClassVar[frozenset[str]] = frozenset()
    """The rules whose faults can bring this one about."""
    yields_to: ClassVar[frozenset[str]] = frozenset()
    """The rules that give a better account of the same fault, whichever is dated first."""
    sudden: ClassVar[bool] = False
    """`check` then changes nothing, since it also runs before the update and after late scalars; `learn` does."""
    sees_thinned_steps: ClassVar[bool] = False
    """Whether it can do with scalars and the outermost modules' rows. If not, such steps pass it by."""
    worsens: ClassVar[bool] = False
    """Whether it can set off a sudden fault at any time while it lasts, and not just when it begins."""
    spreads: ClassVar[bool] = True
    """Whether a finding in another place belongs to the incident that is open."""
    relapse: ClassVar[int] = 200
    """Steps of quiet after which the same finding is a new incident."""
    date_error: ClassVar[int] = 0
    """By how many steps its date for the beginning may be off."""

    def __init__(self, options: Own) -> None:
        self.options = options
        self.wants_detail = False
        """Asks for the costly features in the next step."""
        self.wants_rows = False
        """Asks that the next step is not thinned, since a few more would decide. Each `check` has to ask anew."""

    def check(self, step: Step) -> Iterable[Anomaly]:
        raise NotImplementedError

    def learn(self, step: Step) -> None:
        """Called once for each step, when nothing more can be added to it."""

    def lacks(self, seen: Mapping[str, Set[str]]) -> str | None:
        """`seen` has the ops of each kind that was recorded, and for `scalars` the names."""

        def has(need: str) -> bool:
            kind, _, op = need.partition(".")
            return kind in seen and (not op or op in seen[kind])

        missing = [" or ".join(options) for options in self.needs if not any(map(has, options))]
        return f"needs {'; and '.join(missing)}" if missing else None


SHOCKS = frozenset(
    {"non_finite", "bad_batch", "spike", "divergence", "weight_growth", "state_reset", "gradients_not_zeroed"}
)
"""Faults that can damage any part of a model."""
