"""The cost of a statistics dump at level mix, on the overhead benchmark's GPT-2, beside msprobe's.

Each job has a process of its own, since msprobe patches torch for the whole process. They take steps in turn. A dumped
step is timed from `start` to `step`, so it includes all writing.
"""

import argparse
import importlib.util
import itertools
import json
import multiprocessing
import os
import statistics
import tempfile
import time
from pathlib import Path

WARM_UP = 3
JOBS = {
    "plain": None,
    "plain again": None,
    "TrainerMon": ("monitor", {}, True),
    "TrainerMon, no optimizer": ("monitor", {}, False),
    "TrainerMon, other step": ("monitor", {"step": [10**9]}, True),
    "msprobe": ("msprobe.pytorch", {}, True),
    "msprobe, no optimizer": ("msprobe.pytorch", {}, False),
}
"""The package, additions to the config, and whether the optimizer's calls are dumped too."""


def serve(tool, directory, pipe):
    import torch
    import transformers
    from overhead import Job

    transformers.logging.set_verbosity_error()
    job, debugger = Job(), None
    if tool:
        os.environ["MSPROBE_LOG_LEVEL"] = "3"
        config = Path(directory, "config.json")
        config.write_text(
            json.dumps({"task": "statistics", "level": "mix", "dump_path": f"{directory}/dump"} | tool[1])
        )
        debugger = importlib.import_module(tool[0]).PrecisionDebugger(str(config))
        if not tool[2]:
            job.optimizer.register_step_pre_hook(lambda *_: debugger.stop())
    while (seed := pipe.recv()) is not None:
        tokens = torch.randint(4096, (8, 256), generator=torch.Generator().manual_seed(seed))
        start = time.perf_counter()
        if debugger:
            debugger.start(job.model)
        job.step(tokens)
        if debugger:
            if tool[2]:
                debugger.stop()
            debugger.step()
        pipe.send((time.perf_counter() - start, job.losses[-1]))


def entries_in(directory):
    dumps = list(Path(directory).glob(f"dump/step{WARM_UP}/*/dump.json"))
    return len(json.loads(dumps[0].read_text())["data"]) if dumps else 0


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=40)
    steps = parser.parse_args().steps
    jobs = dict(JOBS)
    if importlib.util.find_spec("msprobe") is None:
        print("msprobe is left out: pip install mindstudio-probe")
        jobs = {name: tool for name, tool in jobs.items() if "msprobe" not in name}
    spawn = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as root:
        pipes, processes, results = {}, [], {name: [] for name in jobs}
        directories = {name: tempfile.mkdtemp(dir=root) for name in jobs}
        for name, tool in jobs.items():
            pipes[name], theirs = spawn.Pipe()
            processes.append(spawn.Process(target=serve, args=(tool, directories[name], theirs), daemon=True))
            processes[-1].start()
            theirs.close()
        names = list(jobs)
        for step in range(WARM_UP + steps):
            for name in itertools.islice(itertools.cycle(names), step, step + len(names)):
                pipes[name].send(step)
                results[name].append(pipes[name].recv())
                time.sleep(0.05)  # until its threads have stopped spinning
        for pipe in pipes.values():
            pipe.send(None)
        for process in processes:
            process.join()
        entries = {name: entries_in(directory) for name, directory in directories.items()}
    seconds = {name: [taken for taken, _ in turns[WARM_UP:]] for name, turns in results.items()}
    losses = {name: [loss for _, loss in turns] for name, turns in results.items()}
    plain = [(one + other) / 2 for one, other in zip(seconds["plain"], seconds["plain again"], strict=True)]
    print(f"{steps} steps of {1000 * statistics.mean(plain):.0f} ms")
    print(f"{'':26}{'total':>8}{'median':>8}{'entries':>9}  losses")
    for name, own in seconds.items():
        median = statistics.median(taken / base for taken, base in zip(own, plain, strict=True))
        # Now and then two plain processes differ from each other.
        twin = next(other for other in losses if losses[other] == losses[name])
        ratios = f"{sum(own) / sum(plain):7.3f}x{median:7.3f}x"
        print(f"{name:26}{ratios}{entries[name]:9}  as {twin}")


if __name__ == "__main__":
    main()
