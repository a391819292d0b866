"""TrainerMon beside msprobe, wandb.watch and a hand-written SummaryWriter hook. It prints tables in Markdown.

The peers are installed once, in environments of their own that share this one's torch. The tools take steps in turn.
wandb stays offline. Linux only.
"""

import argparse
import sys
import tempfile
from contextlib import ExitStack

from comparison import reading
from comparison.environments import DEFAULT_ROOT, python_of
from comparison.turns import take_turns
from comparison.worker import Worker

COMPARED = ("plain", "ours", "ours, same", "msprobe", "wandb", "SummaryWriter")
MODELS = {
    "gpt2": (300, (*COMPARED, "ours, 2%")),
    "gpt2-bf16": (90, COMPARED),
    "conv": (50, (*COMPARED, "ours, 2%")),
    "tiny": (35, (*COMPARED, "ours, activations", "ours, hooks", "sum()", "ours, 25%")),
    "tiny-x10": (20, ("plain", "ours")),
}
"""The seconds that each gets, and its tools."""
PARTS = (*MODELS, "memory", "reading", "long")
LONG_STEPS = 100_000
TITLES = {
    "ours": "TrainerMon, no config",
    "ours, same": "TrainerMon, msprobe's statistics",
    "ours, activations": "TrainerMon, activations only",
    "ours, hooks": "TrainerMon, activations only, no rules or files",
    "ours, 2%": "TrainerMon, overhead_budget 2%",
    "ours, 25%": "TrainerMon, overhead_budget 25%",
    "msprobe": "msprobe 26.2.0",
    "wandb": "wandb.watch",
    "SummaryWriter": "A hook with SummaryWriter",
    "sum()": "A hook that calls sum()",
    "plain": "Plain training",
}


def table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    print("\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines), end="\n\n", flush=True)


def time_models(names, pythons, scratch, length, targets):
    with ExitStack() as stack:
        workers = {tool: stack.enter_context(Worker(python, scratch)) for tool, python in pythons.items()}
        for tool, worker in workers.items():
            worker.send("load_libraries", tool)
        for worker in workers.values():
            worker.answer()
        found = {}
        for name in names:
            seconds, tools = MODELS[name]
            print(f"Timing {name}", file=sys.stderr)
            chosen = [tool for tool in tools if tool in workers or tool not in ("msprobe", "wandb")]
            found[name] = take_turns(name, {t: workers.get(t, workers["ours"]) for t in chosen}, length * seconds)
            plain, results = found[name]
            print({tool: round(1 + one.added / plain, 3) for tool, one in results.items()}, file=sys.stderr)
    print_times(found)
    targets += time_targets({name: results for name, (_, results) in found.items()}, found)


def print_times(found):
    def by_tool(cell):
        tools = [tool for tool in TITLES if tool != "plain" and any(tool in results for _, results in found.values())]
        cells = ([cell(plain, own[t]) if t in own else "" for plain, own in found.values()] for t in tools)
        return [[TITLES[tool], *row] for tool, row in zip(tools, cells, strict=True)]

    steps = [
        "A plain step",
        *(f"{1000 * plain:.0f} ms, {len(own['plain'].losses)} steps" for plain, own in found.values()),
    ]
    ratios = by_tool(lambda plain, result: f"{1 + result.added / plain:.3f} ± {result.error / plain:.3f}")
    table(["Time / plain", *found], [steps, *ratios])
    table(["kB a step, and files", *found], by_tool(lambda _, one: f"{one.bytes_a_step / 1000:,.1f}, {one.files}"))
    for name, (_, results) in found.items():
        for tool, result in results.items():
            told, losses = result.told, results["plain"].losses
            if tool == "ours":
                rows = sum(told["rows"].values())
                print(f"{name}: {rows:,} rows in the last step; losses as plain training's: {result.losses == losses}")
            if told.get("incidents"):
                print(f"{name}, {tool}: {told['incidents']} incidents, after each of which ten steps took features")
            if told.get("overhead") is not None:
                print(f"{name}, {tool}: the monitor's own figure for its overhead is {told['overhead']:.3f}")
    print()


def time_targets(results, found):
    if "gpt2" in results:
        yield (
            "No config, GPT-2, all threads counted",
            "1.03",
            f"{1 + results['gpt2']['ours'].added / found['gpt2'][0]:.3f}",
        )
    for name, own in results.items():
        if "msprobe" in own:
            times = own["msprobe"].added / max(own["ours, same"].added, own["ours, same"].error)
            yield f"msprobe's added time / ours, same statistics, {name}", 25 if name == "gpt2" else 10, f"{times:.1f}"
    if "tiny" in results:
        for tool, detail in (("ours, activations", ""), ("ours, hooks", ", with no rules or files")):
            ratio = results["tiny"][tool].added / results["tiny"]["sum()"].added
            yield f"A hooked tensor / a hook that calls sum(), tiny layers{detail}", "1.5", f"{ratio:.2f}"
    if "tiny" in results and "tiny-x10" in results:
        yield (
            "Ten times the layers: added time",
            10,
            f"{results['tiny-x10']['ours'].added / results['tiny']['ours'].added:.1f}",
        )


def measure_peaks(pythons, scratch, targets):
    peaks = {}
    for tool, python in ({"plain": sys.executable, "SummaryWriter": sys.executable} | pythons).items():
        # With a fixed threshold, glibc returns each large tensor's memory, and the peak no longer varies by chance.
        with Worker(python, scratch, OMP_NUM_THREADS="1", MALLOC_MMAP_THRESHOLD_="131072") as worker:
            peaks[tool] = worker.ask("peak", "gpt2", tool, 4 if tool == "ours" else 2)  # our fourth has features
    beyond = {tool: peak - libraries for tool, (peak, libraries) in peaks.items()}
    rows = [
        [TITLES[tool], f"{peaks[tool][1] / 2**20:.0f}", f"{own / 2**20:.0f}", f"{own / beyond['plain']:.3f}"]
        for tool, own in beyond.items()
    ]
    table(["GPT-2", "Libraries, MiB", "Peak beyond them, MiB", "/ plain"], rows)
    targets.append(("Peak memory beyond the libraries' / plain", "1.05", f"{beyond['ours'] / beyond['plain']:.3f}"))


def long_run_targets(marks):
    (_, _, start), (early_step, early, tenth), (last_step, late, end) = (
        marks[0],
        marks[max(len(marks) // 10, 1)],
        marks[-1],
    )
    yield f"Memory gained from step {early_step:,} to {last_step:,}", "flat", f"{(late - early) / 2**20:.1f} MiB"
    growth = (end - start) / (tenth - start) * 10 * early_step / last_step
    yield "Ten times the steps: CPU time of a monitored job", 10, f"{growth:.1f}"
    yield "CPU time of a monitored step of one linear layer", "", f"{1000 * (end - start) / last_step:.1f} ms"


def measure_reading(python, scratch, length, targets):
    if python:
        ours, theirs = reading.converters(python, scratch, max(round(40 * length), 2))
        targets.append(("msprobe 8.2.1's converter / csv2tb", 20, f"{theirs / ours:.0f}"))
    for name, ratios in reading.growth(scratch, max(round(50 * length), 2)).items():
        targets.append((f"Ten times the steps, and the ranks: {name}", 10, "{:.1f}, {:.1f}".format(*ratios)))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--length", type=float, default=1.0, help="multiplies the time of each part")
    parser.add_argument("--environments", default=DEFAULT_ROOT, help="where the peers are installed")
    parser.add_argument("--no-peers", action="store_true", help="install and run neither msprobe nor wandb")
    options = parser.parse_args()
    peers = () if options.no_peers else ("msprobe", "wandb", "msprobe-8")
    pythons = {"ours": sys.executable} | {p: python for p in peers if (python := python_of(p, options.environments))}
    converter, targets = pythons.pop("msprobe-8", None), []
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as stack:
        if models := [name for name in MODELS if name in options.only]:
            time_models(models, pythons, scratch, options.length, targets)
        if "long" in options.only:  # on one core, beside the parts that need only the other
            long_run = stack.enter_context(Worker(sys.executable, scratch, OMP_NUM_THREADS="1"))
            long_run.send("long_run", max(round(LONG_STEPS * options.length), 1000))
        if "memory" in options.only:
            measure_peaks(pythons, scratch, targets)
        if "reading" in options.only:
            measure_reading(converter, scratch, options.length, targets)
        if "long" in options.only:
            targets += long_run_targets(long_run.answer())
    table(["What", "Target", "Measured"], targets)


if __name__ == "__main__":
    main()
