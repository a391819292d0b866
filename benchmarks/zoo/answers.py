"""What a scenario's first incident should be. It needs no framework."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Answer:
    step: int
    """When the mechanism starts."""
    phases: tuple[str, ...]
    places: tuple[str, ...] = ("",)
    """The incident's name must start with one of these."""
    sudden: bool = True
    """Whether the step must be exact."""

    def placed(self, incident):
        return incident.phase in self.phases and incident.name.startswith(self.places)


def is_right(answer, incidents):
    """No incident for a healthy job. For a fault just one: in the right place and, if sudden, at the exact step."""
    if answer is None or len(incidents) != 1:
        return answer is None and not incidents
    return answer.placed(incidents[0]) and (incidents[0].step == answer.step or not answer.sudden)
