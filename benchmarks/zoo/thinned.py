"""Runs the zoo as if `overhead_budget` allowed only a share of full steps, and features at the longest interval.

    python -m benchmarks.zoo.thinned --share 0.2

The share is fixed and not measured, so that the result does not depend on the machine.
"""

import argparse
import logging
import re
import warnings
from collections import Counter

import torch
import transformers

from monitor.recording import overhead

from . import cases, models
from .faults import FAULTS
from .healthy import HEALTHY


def run(scenario, model, seed):
    """Returns the answer, the incidents, and for each step whether it was thinned."""
    job, steps, answer = cases.build(scenario, model, seed)
    thinned = {}

    def count(step):
        thinned[step.step] = step.is_thinned

    monitor, _ = job.run(steps, {"format": "api", "overhead_budget": 1e-9}, lambda monitor: monitor.add_rule(count))
    return answer, monitor.incidents, thinned.values()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--share", type=float, default=0.2, help="of the steps, those that are planned in full")
    parser.add_argument("--models", choices=("held-out", "first"), default="held-out", help="first: one a scenario")
    parser.add_argument("--seeds", type=int, nargs="+", default=[7])
    parser.add_argument("--only", default="", help="a regular expression for fault-scenario-model or healthy-...")
    options = parser.parse_args()
    overhead.LEAST_SHARE = options.share
    torch.set_num_threads(1)
    transformers.logging.set_verbosity_error()
    logging.getLogger("trainermon").setLevel(logging.CRITICAL)
    warnings.simplefilter("ignore")
    held_out = models.HELD_OUT.values()
    for title, scenarios in (("fault", FAULTS), ("healthy", HEALTHY)):
        todo = [
            (scenario, model, seed)
            for scenario, (_, suited, _) in scenarios.items()
            for model in (suited[:1] if options.models == "first" else [one for one in suited if one in held_out])
            for seed in options.seeds
            if model not in models.PRETRAINED and re.search(options.only, f"{title}-{scenario}-{model.__name__}")
        ]
        totals = Counter(runs=len(todo), right=0)
        for scenario, model, seed in todo:
            answer, incidents, thinned = run(scenario, model, seed)
            is_right = cases.is_right(answer, incidents)
            totals.update(right=is_right, steps=len(thinned), thinned=sum(thinned))
            if not is_right:
                found = [(one.rule, one.step, one.phase, one.name) for one in incidents]
                print(f"{scenario}, {model.__name__}, seed {seed}, from step {answer and answer.step}: {found}")
        print(f"{title}:", ", ".join(f"{count} {what}" for what, count in totals.items()), flush=True)


if __name__ == "__main__":
    main()
