"""A process that holds jobs and steps them when told to. Requests and answers are lines of JSON."""

import gc
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

_ROOT = Path(__file__).resolve().parents[2]


class Worker:
    """The driver's end."""

    def __init__(self, python, scratch, **environment):
        home = tempfile.mkdtemp(dir=scratch)
        environment |= {"PYTHONPATH": os.pathsep.join(map(str, (_ROOT, _ROOT / "benchmarks")))}
        environment |= {"MSPROBE_LOG_LEVEL": "3", "HF_HUB_OFFLINE": "1", "PYTHONWARNINGS": "ignore"}
        environment |= {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
        environment |= {f"WANDB_{name}_DIR": home for name in ("CONFIG", "CACHE", "DATA")}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        command = [python, "-m", "comparison.worker"]
        self._process = subprocess.Popen(command, cwd=home, env=os.environ | environment, **pipes)

    def send(self, *request):
        print(json.dumps(request), file=self._process.stdin, flush=True)

    def answer(self):
        if line := self._process.stdout.readline():
            return json.loads(line)
        raise RuntimeError("A worker has ended; its error is above.")

    def ask(self, *request):
        self.send(*request)
        return self.answer()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._process.communicate()


def _status_bytes(key):
    lines = Path("/proc/self/status").read_text().splitlines()
    return 1024 * next(int(line.split()[1]) for line in lines if line.startswith(key))


class Jobs:
    """The worker's end. Its methods are the requests."""

    def __init__(self):
        from comparison import models, tools

        self._build, self._tools = models.build, tools.TOOLS
        self._open = {}

    def open(self, model, tool):
        job, directory = self._build(model), tempfile.mkdtemp(dir=".")
        directory = str(Path(directory).resolve())
        self._open[model, tool] = job, self._tools[tool](job, directory), Path(directory)
        gc.collect()  # or a later step of any tool would pay for it

    def step(self, model, tool, seed):
        job, watcher, _ = self._open[model, tool]
        batch = job.batch(seed)
        start = time.perf_counter()
        loss = job.step(batch)
        watcher.end_step(loss)
        return time.perf_counter() - start, loss.item()

    def stock(self, model, tool):
        sizes = [path.stat().st_size for path in self._open[model, tool][2].rglob("*") if path.is_file()]
        return sum(sizes), len(sizes)

    def close(self, model, tool):
        told = self._open[model, tool][1].close() | {"stock": self.stock(model, tool)}
        del self._open[model, tool]
        gc.collect()
        return told

    def load_libraries(self, tool):
        """One feature step of small models loads all that the tool needs, and our kernels for each dtype."""
        import torch

        from comparison import models

        for dtype in (torch.float32, torch.bfloat16):
            job = models.small_gpt2(dtype)
            options = {"first_step": 0} if tool.startswith("ours") else {}
            watcher = self._tools[tool](job, str(Path(tempfile.mkdtemp(dir=".")).resolve()), **options)
            for seed in range(2):
                watcher.end_step(job.step(job.batch(seed)))
            watcher.close()
        gc.collect()

    def peak(self, model, tool, steps):
        """Bytes: the most that was resident, and what was before the model was built."""
        self.load_libraries(tool)
        Path("/proc/self/clear_refs").write_text("5")  # starts the peak anew
        libraries = _status_bytes("VmRSS")
        self.open(model, tool)
        for seed in range(steps):
            self.step(model, tool, seed)
        peak = _status_bytes("VmHWM")
        self.close(model, tool)
        return peak, libraries

    def long_run(self, steps):
        """The step, the resident bytes and the CPU seconds, every hundred steps."""
        self.load_libraries("ours")
        self.open("perceptron", "ours")
        job, watcher, _ = self._open["perceptron", "ours"]
        batches, marks = [job.batch(seed) for seed in range(997)], []
        for step in range(steps + 1):
            if step % 100 == 0:
                watcher.monitor.flush()
                marks.append((step, _status_bytes("VmRSS"), time.process_time()))
            watcher.monitor.log(loss=job.step(batches[step % len(batches)]))
        self.close("perceptron", "ours")
        return marks


def main():
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # the peers print
    jobs = Jobs()
    for line in sys.stdin:
        name, *arguments = json.loads(line)
        print(json.dumps(getattr(jobs, name)(*arguments)), file=answers, flush=True)


if __name__ == "__main__":
    main()
