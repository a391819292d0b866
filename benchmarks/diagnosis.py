"""Runs the fault zoo, and prints what the rules found beside what msprobe's alert rules found in the same runs.

The alerts are TrainerMon's own implementation of AnomalyTurbulence (threshold 0.5) and AnomalyNan. By default the
models and seeds are those that the thresholds were not set on.
"""

import argparse
import json
import logging
import multiprocessing
import os
import re
import statistics
import tempfile
import warnings
from collections import defaultdict
from pathlib import Path

import torch
import transformers
from zoo import cases, models
from zoo.faults import FAULTS
from zoo.healthy import HEALTHY

ALERTS = [{"rule_name": "AnomalyNan"}, {"rule_name": "AnomalyTurbulence", "args": {"threshold": 0.5}}]


def run(case):
    scenario, model, seed = case
    torch.set_num_threads(1)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    logging.getLogger("trainermon").setLevel(logging.CRITICAL)
    warnings.simplefilter("ignore")
    job, steps, answer = cases.build(scenario, model, seed)
    with tempfile.TemporaryDirectory() as output:
        monitor, losses = job.run(steps, {"output_dir": output, "alert": {"rules": ALERTS, "dump": True}})
        alerts = json.loads(next(Path(output).glob("anomaly_detected/*/anomaly.json")).read_text()).values()
    return case, answer, monitor.incidents, losses, min((alert["step"] for alert in alerts), default=None)


def span(values):
    values = sorted(values)
    return "" if not values else f"{values[0]}" if values[0] == values[-1] else f"{values[0]} to {values[-1]}"


def print_faults(results):
    print("| Fault | Runs | Found | Right place | Dated off by | Reported after | Other incidents | Alerts before it |")
    print("|---|---|---|---|---|---|---|---|")
    for scenario, runs in results.items():
        found = [(answer, incidents[0]) for answer, incidents, _, _ in runs if incidents]
        cells = (
            scenario.replace("_", " "),
            len(runs),
            len(found),
            sum(answer.placed(first) for answer, first in found),
            span(first.step - answer.step for answer, first in found),
            span(first.found_step - answer.step for answer, first in found),
            sum(len(incidents[1:]) for _, incidents, _, _ in runs),
            sum(alert is not None and alert < answer.step for answer, _, _, alert in runs),
        )
        print("|", " | ".join(map(str, cells)), "|")


def print_healthy(results):
    print("\n| Healthy | Runs | Steps | Incidents | Runs with alerts |\n|---|---|---|---|---|")
    every_run = [run for runs in results.values() for run in runs]
    for scenario, runs in (results | {"all": every_run}).items():
        steps, incidents = (sum(len(run[part]) for run in runs) for part in (2, 1))
        alerted = sum(alert is not None for *_, alert in runs)
        print(f"| {scenario.replace('_', ' ')} | {len(runs)} | {steps} | {incidents} | {alerted} |")


def print_warning_time(runs):
    """The loss shows a fault once its median of 10 steps is a tenth above that of the 10 steps before the fault."""
    early = 0
    for answer, incidents, losses, _ in runs:
        before = statistics.median(losses[answer.step - 10 : answer.step])
        ends = range(answer.step, incidents[0].found_step + 1) if incidents else ()
        early += bool(ends) and all(statistics.median(losses[end - 9 : end + 1]) < 1.1 * before for end in ends)
    print(f"\nAttention collapse was reported before the loss showed it in {early} of {len(runs)} runs.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", choices=("held-out", "tuning"), default="held-out")
    parser.add_argument("--seeds", type=int, nargs="+", default=[7, 8])
    parser.add_argument("--only", default="", help="a regular expression for scenario-model")
    options = parser.parse_args()
    chosen = {"held-out": (*models.HELD_OUT.values(), *models.PRETRAINED), "tuning": models.SMALL}[options.models]
    todo = [
        (scenario, model, seed)
        for scenario, (_, suited, _) in (FAULTS | HEALTHY).items()
        for model in suited
        for seed in (options.seeds[:1] if model in models.PRETRAINED else options.seeds)
        if model in chosen and re.search(options.only, f"{scenario}-{model.__name__}")
    ]
    faults, healthy = defaultdict(list), defaultdict(list)
    with multiprocessing.get_context("spawn").Pool(os.cpu_count()) as pool:
        for (scenario, model, seed), answer, incidents, losses, alert in pool.imap(run, todo):
            (faults if answer else healthy)[scenario].append((answer, incidents, losses, alert))
            if not cases.is_right(answer, incidents):
                print(
                    f"{scenario}, {model.__name__}, seed {seed}:",
                    *incidents or ["no incident"],
                    sep="\n    ",
                    flush=True,
                )
    print()
    print_faults(faults)
    print_healthy(healthy)
    if "attention_collapse" in faults:
        print_warning_time(faults["attention_collapse"])


if __name__ == "__main__":
    main()
