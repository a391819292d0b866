"""Real gloo ranks. Loading torch costs more than any of their jobs, so they are forked from a process that has it."""

import atexit
import datetime
import gc
import importlib
import json
import os
import runpy
import signal
import socket
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path

import torch
import torch.distributed as dist

from monitor import TrainerMon

TESTS = Path(__file__).parents[1]
PATIENCE_SECONDS = 300
"""Only a hang takes this long."""
_listening = None


def launch(function, directory, *arguments, world=1, preload=()):
    """Runs a function of a test file on each rank. The modules in `preload` are imported once for all.

    Returns whether all succeeded, and what they printed. When rank 0 fails, the others are killed.
    """
    server, code = _server(), function.__code__
    request = [code.co_filename, code.co_name, str(directory), list(map(str, arguments)), world, list(preload)]
    try:
        print(json.dumps(request), file=server.stdin, flush=True)
        status = int(server.stdout.readline())
    except BaseException:  # its answer would go to the next request
        _server.cache_clear()
        raise
    return status == 0, (Path(directory) / "ranks.log").read_text(errors="replace")


def join_group():
    rank, world = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    patience, own = datetime.timedelta(seconds=120), None if rank else _listening.fileno()
    store = dist.TCPStore(*_listening.getsockname(), world, not rank, patience, master_listen_fd=own)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=world, timeout=patience)


def torchrun(*arguments):
    """On two workers, which are forked too."""
    from torch.distributed.run import main

    meeting = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    main(["--nproc-per-node=2", *meeting, "--run-path", "--start-method=fork", *arguments])


def unmonitored(*_arguments, **_options):
    return TrainerMon()


def run_scenario(name, scenario):
    """A scenario gets a function that attaches a monitor, and returns plain data. It runs without one, and with."""
    monitors = []

    def attach(*arguments, config=None, **options):
        settings = {"output_dir": name, "feature_interval": 2, "ndigits": 9, **(config or {})}
        monitors.append(TrainerMon(settings).monitor(*arguments, **options))
        return monitors[-1]

    results = {"plain": scenario(unmonitored), "monitored": scenario(attach)}
    for monitor in monitors:
        monitor.close()
    Path(name).mkdir(exist_ok=True)
    torch.save(results, Path(name) / f"rank{dist.get_rank()}.pt")


def run_scenarios(file):
    join_group()
    only = os.environ.get("SCENARIOS")
    for name, scenario in runpy.run_path(file)["SCENARIOS"].items():
        if not only or name in only.split(","):
            run_scenario(name, scenario)
    dist.barrier()


@cache
def _server():
    environment = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    environment |= {"DS_ACCELERATOR": "cpu", "PYTHONPATH": os.pathsep.join([str(TESTS.parent), str(TESTS)])}
    command = [sys.executable, "-c", "from support.ranks import _serve; _serve()"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    return subprocess.Popen(command, env=os.environ | environment, text=True, **pipes)


def _serve():
    for module in ("pytest", "dumps_to_tb.cli"):  # as the test files do
        importlib.import_module(module)
    model = torch.nn.Linear(2, 2)
    optimizer = torch.optim.Adam(model.parameters())
    with tempfile.TemporaryDirectory() as directory:  # loads the kernels, and what torch imports late
        with TrainerMon({"output_dir": directory, "leave_graph_alone": True}).monitor(model, optimizer):
            model(torch.ones(2)).sum().backward()
            optimizer.step()
        gc.freeze()
    for line in sys.stdin:
        if not (leader := os.fork()):
            return _lead(*json.loads(line))
        print(os.waitpid(leader, 0)[1], flush=True)
    os._exit(0)


def _lead(file, name, directory, arguments, world, preload):
    global _listening
    os.chdir(directory)
    log = os.open("ranks.log", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(log, 1), os.dup2(log, 2)
    for module in preload:
        importlib.import_module(module)
    function = (globals() if file == __file__ else runpy.run_path(file))[name]
    _listening, ranks = socket.create_server(("127.0.0.1", 0)), []
    for rank in range(world):
        if not (child := os.fork()):
            os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(world))
            signal.alarm(PATIENCE_SECONDS)
            atexit.register(_leave)
            return function(*arguments)
        ranks.append(child)
    failed = False
    for child in ranks:
        if failed:
            os.kill(child, signal.SIGKILL)
        failed |= os.waitpid(child, 0)[1] != 0
    os._exit(failed)


def _leave():
    """After the monitor's own exit handler. Unloading torch takes a second."""
    sys.stdout.flush()
    os._exit(hasattr(sys, "last_value"))
