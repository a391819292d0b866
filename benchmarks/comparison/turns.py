"""Lets the tools take steps of one model in turn, and works out what each adds."""

import itertools
import statistics
import time
from dataclasses import dataclass, field

WARM_UP = 3
FEATURE_INTERVAL = 50
_SLOW = ("msprobe", "wandb", "SummaryWriter")
_SLOW_SHARE = 0.1
"""Of the time, for each. They add so much that a few steps measure it well enough."""
_SETTLING = 10
"""Steps in which a budget finds its plan."""


@dataclass
class Result:
    differences: list = field(default_factory=list)
    """Seconds over the plain step of the same round."""
    losses: list = field(default_factory=list)
    told: dict = field(default_factory=dict)
    added: float = 0.0
    error: float = 0.0
    bytes_a_step: float = 0.0
    files: int = 0


def take_turns(model, workers, seconds):
    """`workers` has one for each tool, `plain` among them. Returns a plain step's seconds, and each tool's result."""
    results, plain, written = {tool: Result() for tool in workers}, [], {}

    def step(tool):
        taken, loss = workers[tool].ask("step", model, tool, len(results[tool].losses))
        results[tool].losses.append(loss)
        if tool in _SLOW:
            time.sleep(0.05)  # until its threads have stopped spinning
        return taken

    for tool, worker in workers.items():
        worker.ask("open", model, tool)
        for _ in range(1 if tool in _SLOW else WARM_UP):
            step(tool)
    start = time.monotonic()
    for number in itertools.count():
        allowed = _SLOW_SHARE * (time.monotonic() - start)
        due = [t for t in workers if t not in _SLOW or number < 2 or sum(results[t].differences) < allowed]
        order = due[number % len(due) :] + due[: number % len(due)]
        taken = {tool: step(tool) for tool in order[:: -1 if number // len(due) % 2 else 1]}
        plain.append(taken["plain"])
        for tool, own in taken.items():
            results[tool].differences.append(own - taken["plain"])
        if number < 2:
            written[number] = {tool: worker.ask("stock", model, tool)[0] for tool, worker in workers.items()}
            start = time.monotonic()  # one step of a slow tool can take longer than all the others need
        elif time.monotonic() - start > seconds:
            break
    for tool, result in results.items():
        result.told = workers[tool].ask("close", model, tool)
        _conclude(tool, result, [written[number][tool] for number in (0, 1)])
    return statistics.mean(plain), results


def _conclude(tool, result, written):
    size, result.files = result.told["stock"]
    samples, features = result.differences, []
    result.bytes_a_step = size / len(result.losses)
    if "%" in tool:
        samples = samples[min(_SETTLING, len(samples) - 2) :]
    elif tool == "ours":
        # Whatever the number of rounds, feature steps weigh as they do in a long run.
        samples, features = [one for n, one in enumerate(samples) if n % FEATURE_INTERVAL], samples[::FEATURE_INTERVAL]
        ordinary = written[1] - written[0]
        extra = (size - ordinary * len(result.losses)) / len(features)
        result.bytes_a_step = ordinary + extra / FEATURE_INTERVAL
    result.added = statistics.mean(samples)
    result.error = statistics.stdev(samples) / len(samples) ** 0.5 if len(samples) > 1 else 0.0
    if features:
        result.added += (statistics.mean(features) - result.added) / FEATURE_INTERVAL
