"""Builds one case: a scenario, a model and a seed."""

import random

import torch

from .answers import is_right as is_right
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
