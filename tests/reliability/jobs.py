"""Training jobs, each run in a process of its own. As a script, this forks them on request, with torch loaded once.

A job works in its current directory. It says how far it is by lines in the file `marks`, and waits for the test by
`wait_for`. Step n of every job sees the same batch, so any two jobs can be compared bit for bit.
"""

import atexit
import ctypes
import gc
import hashlib
import itertools
import json
import os
import random
import resource
import shutil
import signal
import sys
import tempfile
import time
from contextlib import nullcontext, suppress
from pathlib import Path

import torch
from torch import nn

from monitor import PrecisionDebugger, TrainerMon
from monitor.recording import outages, writer


class Training:
    def __init__(self, lr=0.01):
        torch.manual_seed(0)
        self.model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 2))
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr, momentum=0.5)
        self.next = 0

    def monitored(self, **config):
        self.monitor = TrainerMon({"output_dir": "output", **config}).monitor(self.model, self.optimizer)
        return self

    def run(self, steps=1, batch=None):
        for _ in range(steps):
            x = torch.randn(16, 8, generator=torch.Generator().manual_seed(self.next)) if batch is None else batch
            self.optimizer.zero_grad()
            (self.model(x) - x[:, :2] - x[:, 2:4] * x[:, 4:6]).square().mean().backward()
            self.optimizer.step()
            self.next += 1
        return self

    def digest(self):
        return hashlib.sha256(b"".join(p.detach().numpy().tobytes() for p in self.model.parameters())).hexdigest()

    def save(self):
        parts = {name: getattr(self, name).state_dict() for name in ("model", "optimizer", "monitor")}
        torch.save(parts, "draft.pt")
        os.replace("draft.pt", "checkpoint.pt")

    def load(self):
        for name, state in torch.load("checkpoint.pt", weights_only=True).items():
            getattr(self, name).load_state_dict(state)
        self.next = self.monitor.state_dict()["step"]

    def end(self):
        mark("done", self.next, self.digest())


def mark(*words):
    with open(os.environ["MARKS"], "a") as file:
        file.write(json.dumps(words) + "\n")


def wait_for(name):
    mark("waits", name)
    while not os.path.exists(name):
        time.sleep(0.01)


def resumable(seed=0, steps=None, **config):
    """Goes on from the checkpoint, if there is one. Flushes and saves at random steps."""
    job, rng = Training().monitored(**config), random.Random(seed)
    if os.path.exists("checkpoint.pt"):
        job.load()
    for _ in itertools.count() if steps is None else range(steps):
        job.run()
        time.sleep(0.004)
        if rng.random() < 0.1:
            job.monitor.flush() if rng.random() < 0.6 else job.save()
            mark("safe", job.next)
    job.end()


def never_flushing():
    job = Training().monitored()
    while True:
        job.run()
        time.sleep(0.004)


def crashing(place):
    """Nothing closes the monitor. Step 1 has a NaN, and step 2 raises."""
    job = Training().monitored().run().run(batch=torch.full((16, 8), torch.nan))
    register = {
        "forward": job.model[2].register_forward_pre_hook,
        "backward": job.model[0].weight.register_hook,
        "update": job.optimizer.register_step_pre_hook,
    }
    register[place](lambda *_: {}["the user's own"])
    job.run()


def one_of_two_ranks(rank):
    torch.distributed.init_process_group("gloo", f"file://{os.getcwd()}/store", rank=rank, world_size=2)
    job = Training()
    plain, job.model = job.model, nn.parallel.DistributedDataParallel(job.model)
    job.monitored().run(2)
    x = torch.arange(40.0).view(5, 8) / 40 * (1 + 3 * rank)
    with torch.no_grad():
        mark("own", ((plain(x) - x[:, :2] - x[:, 2:4] * x[:, 4:6]).sum(0) / 5).tolist())
    job.run(batch=x).end()
    torch.distributed.barrier()


def terminated(how):
    job = Training().monitored()

    def save_and_die(*_):
        job.monitor.close()
        mark("safe", job.next)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.raise_signal(signal.SIGTERM)

    def leave(*_):
        mark("safe", job.next)
        sys.exit(143)

    if how in ("exit", "close"):
        signal.signal(signal.SIGTERM, leave if how == "exit" else save_and_die)
    job.run(5).monitor.flush()
    mark("safe", job.next)
    job.run(3).model[0].weight.register_hook(lambda _: wait_for("a signal"))
    with job.monitor if how == "with" else nullcontext():
        job.run()


def limit_file_size(size):
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))


def fill_disk():
    with suppress(OSError), open("disk/filler", "wb", buffering=0) as file:
        for _ in range(1024):  # more than the test's own small disk holds
            file.write(bytes(2**14))


def on_a_full_disk(is_real, recovers):
    outages.FIRST_PAUSE_SECONDS = 0.0 if recovers else 1e9
    outages.LONGEST_PAUSE_SECONDS = 1e9
    job = Training().monitored(output_dir="disk/output")
    job.run(30).monitor.flush()
    fill_disk() if is_real else limit_file_size(2**13)
    for _ in range(4):
        job.run(30).monitor.flush()
    if recovers:
        os.remove("disk/filler") if is_real else limit_file_size(resource.RLIM_INFINITY)
        job.run(10)
    job.monitor.close()
    job.end()


def dump_on_a_full_disk(is_real, task):
    job, debugger = Training(), PrecisionDebugger(task=task, level="mix", dump_path="disk/dump")
    for step in range(3):
        debugger.start(job.model)
        job.run()
        if step == 1:
            fill_disk() if is_real else limit_file_size(os.path.getsize(*Path().glob("disk/dump/step1/*/dump.json")))
        job.run(2)
        debugger.step()
        if step == 1:
            os.remove("disk/filler") if is_real else limit_file_size(resource.RLIM_INFINITY)
    job.end()


def pausing(lr=0.01, name="go", **config):
    job = Training(lr).monitored(**config)
    job.run(10).monitor.flush()
    wait_for(name)
    for _ in range(2):
        job.run(10).monitor.flush()
    job.end()


def stalling(recovers):
    """Opening a pipe that nobody reads blocks in the kernel, as a call to a dead file server does."""
    os.mkfifo("pipe")
    job = Training().monitored(feature_interval=1000)
    job.run(10).monitor.flush()
    file_open = Path.open

    def stalled_open(path, *args, **options):
        os.close(os.open("pipe", os.O_WRONLY))
        return file_open(path, *args, **options)

    Path.open, writer.STALL_SECONDS = stalled_open, 0.5
    job.monitor.adhoc_check(torch.ones(1), "opens", "a_file")
    job.run().monitor.flush()
    job.run(149).monitor.flush()
    if recovers:
        writer.STALL_SECONDS = 1e9
        os.open("pipe", os.O_RDONLY | os.O_NONBLOCK)
        job.run(5)
    job.end()


def with_workers():
    """Workers are forked again and again while rows wait to be written."""
    job = Training().monitored(format=["csv", "tensorboard"], step_count_per_record=7)
    debugger = PrecisionDebugger(level="L0", dump_path="dump")
    debugger.start(job.model)

    def collate(indices):
        job.model(torch.ones(3, 8)).sum().backward()
        job.monitor.log(in_worker=1.0)
        job.monitor.flush(), job.monitor.close(), debugger.step()
        return indices

    for _ in range(4):
        for _ in torch.utils.data.DataLoader(
            range(5), num_workers=2, collate_fn=collate, multiprocessing_context="fork"
        ):
            job.run()
    if not os.fork():  # unlike a worker, this child trains, and runs the handlers at exit
        job.run(2)
        return
    assert os.wait()[1] == 0
    job.end()


def failing_in_a_worker():
    def work():
        Training().monitored().run(3)
        raise KeyError("the user's own")

    worker = torch.multiprocessing.get_context("fork").Process(target=work)
    worker.start(), worker.join()


def dumping(task="tensor", steps=None, rank_id=None, lr=0.01, pause=None):
    job, debugger = Training(lr), PrecisionDebugger(task=task, level="mix", dump_path="dump")
    for step in itertools.count() if steps is None else range(steps):
        debugger.start(job.model, rank_id=rank_id)
        job.run()
        if pause and not step:
            wait_for(pause)
        job.run(pause is not None)
        debugger.step()
        mark("safe", step + 1)
    job.end()


def serve():
    """Returns only in a child, with its request."""
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as directory:  # loads the kernels, and what torch imports late
        Training().monitored(output_dir=directory).run(2).monitor.close()
        debugger = PrecisionDebugger(dump_path=directory)
        debugger.start(), Training().run(), debugger.close()
    gc.freeze()
    for line in sys.stdin:
        request = json.loads(line)
        if "poll" in request:
            pid, status = os.waitpid(request["poll"], os.WNOHANG)
            answer = os.waitstatus_to_exitcode(status) if pid else None
        elif not (answer := os.fork()):
            return request
        print(json.dumps(answer), flush=True)
    sys.exit()


def on_a_small_disk(job):
    """A file system of 8 MiB that only this process sees. What the job leaves on it is copied out."""
    libc, own_mounts, all_private = ctypes.CDLL(None), 0x20000, 0x44000
    if (
        sys.platform != "linux"
        or libc.unshare(own_mounts)
        or libc.mount(None, b"/", None, all_private, None)
        or libc.mount(b"none", b"disk", b"tmpfs", 0, b"size=8m")
    ):
        mark("no small disk")
        return
    job()
    shutil.copytree("disk", "copy")
    libc.umount2(b"disk", 2)
    os.rename("copy", "disk")


if __name__ == "__main__":
    request = serve()
    os.chdir(request["directory"])
    os.environ["MARKS"] = request["marks"]
    log = os.open(request["marks"] + ".log", os.O_WRONLY | os.O_CREAT)
    os.dup2(log, 1), os.dup2(log, 2)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.alarm(900)  # for a job whose test was killed
    run = lambda: globals()[request["job"]](**request["options"])  # noqa: E731
    on_a_small_disk(run) if request["options"].get("is_real") else run()
    if request["job"] != "stalling":  # unloading torch costs more than the job
        atexit._run_exitfuncs()
        os._exit(0)
