"""Builds one case: a scenario, a model and a seed."""

import random

import torch

from .faults import FAULTS
from .healthy import HEALTHY


def build(scenario, model, seed):
    """Returns the job, its steps, and for a fault the answer."""
    torch.manual_seed(seed)
    random.seed(seed)
    job = model()
    if scenario in HEALTHY:
        prepare, _, steps = HEALTHY[scenario]
        prepare(job)
        return job, steps, None
    prepare, _, steps = FAULTS[scenario]
    answer = prepare(job, random.randint(25, 120))
    return job, answer.step + steps, answer


def is_right(answer, incidents):
    """No incident for a healthy job. For a fault just one: in the right place and, if sudden, at the exact step."""
    if answer is None or len(incidents) != 1:
        return answer is None and not incidents
    return answer.placed(incidents[0]) and (incidents[0].step == answer.step or not answer.sudden)
