"""Each of torch's private names is taken away in a forked process, which then trains with a monitor and a dump."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from dumps_to_tb import load_run
from monitor.pytorch import private

SOURCES = list(Path(private.__file__).parent.rglob("*.py"))
LISTED = set(re.findall(r'"(torch\.[\w.]+)"', Path(private.__file__).read_text()))
TAKEN_AWAY = sorted(LISTED - {"torch._disable_dynamo"})  # torch cannot make a dispatch mode without that one
KINDS = {"gradients": "grad_reduced", "activations": "actv", "attention": "attention_hook"}

JOB = """
import json, logging, os, pkgutil, sys, warnings
import torch
from monitor import PrecisionDebugger, TrainerMon

def train(before=lambda model, optimizer: None, after_backward=lambda: None):
    torch.manual_seed(0)
    model = torch.nn.TransformerEncoderLayer(8, 2, 16)
    optimizer = torch.optim.AdamW(model.parameters())
    before(model, optimizer)
    for _ in range(2):
        loss = model(torch.randn(3, 2, 8)).square().sum()
        loss.backward()
        after_backward()
        optimizer.step(), optimizer.zero_grad()
    return [parameter.tolist() for parameter in model.parameters()]

def without(name):
    owner, _, attribute = name.rpartition(".")
    owner = pkgutil.resolve_name(owner)
    owner = next(base for base in getattr(owner, "__mro__", [owner]) if attribute in vars(base))
    real, opened = vars(owner)[attribute], []
    delattr(owner, attribute)
    sys.modules.pop(name, None)
    try:
        torch_needs_it = train() != plain
    except Exception:
        torch_needs_it = True

    def attach(model, optimizer):
        if hasattr(owner, attribute):
            delattr(owner, attribute)
        opened.append(TrainerMon({"output_dir": f"{name}/run"}).monitor(model, optimizer))
        opened.append(PrecisionDebugger(task="statistics", level="mix", dump_path=f"{name}/dump"))
        opened[1].start(model)
        if torch_needs_it:
            setattr(owner, attribute, real)

    setattr(owner, attribute, real)
    logging.getLogger("trainermon").addHandler(logging.FileHandler(f"{name}.log"))
    weights = train(attach, PrecisionDebugger.stop)
    for one in opened:
        one.close()
    return weights == plain

torch.set_num_threads(1)
plain, statuses = train(), {}
with TrainerMon({"leave_graph_alone": True}) as warming:  # so that no child has to load the kernels
    train(warming.monitor)
for name in [name for name in sys.modules if name.startswith("monitor.pytorch")]:
    del sys.modules[name]
del sys.modules["monitor"].pytorch
for name in sys.argv[1:]:
    if not (child := os.fork()):
        os._exit(0 if without(name) else 3)
    statuses[name] = os.waitpid(child, 0)[1]
print(json.dumps(statuses))
"""


def test_every_private_name_in_the_source_is_listed_or_looked_up_with_care():
    # These stand under `suppress(AttributeError)`, or in a call that the user makes and that says so itself.
    careful = (
        "torch._dynamo.symbolic_convert",
        "torch._functorch.config",
        "torch._dynamo.OptimizedModule",
        "torch._VF",
    )
    for source in SOURCES:
        code = re.sub(r'""".*?"""|"[^"\n]*"', "", source.read_text(), flags=re.DOTALL)
        assert not re.findall(r"^from torch\S*(?:\._|.* import .*\b_)\w.*", code, re.MULTILINE), source
        for name in re.findall(r"(?<![\w.])torch(?:\.\w+)*\._[A-Za-z][\w.]*", code):
            assert name.startswith((*LISTED, *careful, "torch._C.__file__")), source


@pytest.fixture(scope="module")
def outcome(tmp_path_factory):
    directory = tmp_path_factory.mktemp("without")
    job = subprocess.run([sys.executable, "-c", JOB, *TAKEN_AWAY], cwd=directory, capture_output=True, text=True)
    assert job.returncode == 0, job.stderr
    return directory, json.loads(job.stdout.splitlines()[-1]), job.stderr


@pytest.mark.slow
@pytest.mark.parametrize("name", TAKEN_AWAY)
def test_without_it_training_is_the_same_and_what_is_missing_is_said(outcome, name):
    directory, statuses, errors = outcome
    assert statuses[name] == 0, errors[-3000:]
    run, said = load_run(directory / name / "run"), (directory / f"{name}.log").read_text()
    assert run.stats("param_updated")["step"].unique().tolist() == [0, 1]
    assert run.incidents == []
    for part, kind in KINDS.items():
        if name in private.NEEDS[part]:
            assert re.search(f"Not recorded: {part}. torch .* has no {name}", said) and kind not in run.kinds
        elif part == "gradients" or name not in private.NEEDS[private.MODULE_CALLS]:
            assert kind in run.kinds
    assert (name in private.NEEDS[private.MODULE_CALLS]) == ("Not recorded: module calls. torch" in said)
    assert (name in private.NEEDS[private.DUMPS]) == ("Nothing is dumped" in said)
    assert (name in private.NEEDS[private.DUMPS]) != any((directory / name).glob("dump/*/*/dump.json"))
