"""A PyTorch model against its MindSpore port, each recorded in its own environment."""

import json
import os
import runpy
import shutil
import subprocess
from pathlib import Path

import pytest
import torch
from typer.testing import CliRunner

from dumps_to_tb.cli import app
from monitor import PrecisionDebugger

pytestmark = pytest.mark.slow
EXAMPLE = Path(__file__).resolve().parents[2] / "examples" / "porting"
PORTS = """
import os

import numpy as np
import port
from mindspore import Tensor, nn
from monitor import PrecisionDebugger

port.record(mended=False)
port.record(mended=True)

start = dict(np.load("start.npz"))
os.mkdir("epsilon")
os.chdir("epsilon")
np.savez("start.npz", **start | {"batches": start["batches"][:1]})
port.layer_norm = lambda: nn.LayerNorm((port.WIDTH,))
port.record(mended=True)

os.chdir("..")
for name, (momentum, training) in dict(right=(0.9, True), copied=(0.1, True), eval=(0.9, False)).items():
    norm = nn.BatchNorm2d(3, momentum=momentum).set_train(training)
    debugger = PrecisionDebugger(level="mix", dump_path=f"norm-{name}")
    debugger.start(norm)
    norm(Tensor(np.arange(96, dtype=np.float32).reshape(2, 3, 4, 4)))
    debugger.stop()
"""


@pytest.fixture(scope="module")
def recorded(tmp_path_factory, mindspore_python):
    root = tmp_path_factory.mktemp("porting")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(root)
        runpy.run_path(str(EXAMPLE / "original.py"), run_name="__main__")
    path = os.pathsep.join(map(str, (EXAMPLE, EXAMPLE.parents[1])))
    subprocess.run([mindspore_python, "-c", PORTS], cwd=root, env=os.environ | {"PYTHONPATH": path}, check=True)
    return root


def answer(*arguments):
    result = CliRunner().invoke(app, [*map(str, arguments), "--json"], catch_exceptions=False)
    found = json.loads(result.stdout)
    assert result.exit_code == bool(found["first"])
    return found


def only(dump, target, keeps):
    """The dump that a lower level would have given."""
    shutil.copytree(dump, target)
    for path in target.glob("*/*/dump.json"):
        content = json.loads(path.read_text())
        content["data"] = {name: entry for name, entry in content["data"].items() if keeps(name)}
        path.write_text(json.dumps(content))
    return target


def test_the_gelu_is_named_and_the_mended_port_is_clean(recorded):
    original = recorded / "original"
    for dumps in ((original / "dump", recorded / "port/dump"), (recorded / "port/dump", original / "dump")):
        first = answer("compare", *dumps)["first"]
        assert (first["name"], first["cause"], first["module"]) == (
            "Functional.gelu.0.forward",
            "argument",
            "blocks.0.mlp.1",
        )
    first = answer("diff", original / "run", recorded / "port/run")["first"]
    assert (first["step"], first["kind"], first["name"]) == (0, "actv", "blocks.0.mlp.1.output")

    dumps, runs = (
        answer(command, original / part, recorded / "mended" / part)
        for command, part in (("compare", "dump"), ("diff", "run"))
    )
    assert dumps["first"] is None and dumps["compared"]["steps"] == 3 and dumps["compared"]["tensors"] > 900
    assert answer("compare", recorded / "mended/dump", original / "dump")["first"] is None
    assert runs["first"] is None and not runs["only_in_a"]["names"] and not runs["only_in_b"]["names"]


@pytest.mark.parametrize(
    ("modules", "name", "words"),
    [
        (True, "Module.blocks.0.norm1.LayerNorm.forward.0", "epsilon"),
        (False, "Functional.layer_norm.0.forward", "eps is 1e-05 in A and 1e-07"),
    ],
)
def test_the_default_epsilon_is_found_among_modules_or_apis_alone(recorded, tmp_path, modules, name, words):
    original, mended, wrong = (
        only(recorded / side / "dump", tmp_path / side, lambda entry: entry.startswith(("Module", "Cell")) == modules)
        for side in ("original", "mended", "epsilon/mended")
    )
    first = answer("compare", original, wrong)["first"]
    assert first["name"] == name and words in first["message"]
    assert answer("compare", original, mended)["first"] is None


@pytest.mark.parametrize(
    ("options", "training", "port", "words"),
    [
        ({}, True, "right", None),
        ({}, True, "copied", "momentum is 0.1 in A and 0.9 in B"),
        ({}, True, "eval", "training is True in A and False in B."),
        ({"momentum": 0.5}, False, "eval", None),
        ({"track_running_stats": False}, True, "copied", None),
    ],
)
def test_a_batch_norms_momentum_and_mode_are_named(recorded, tmp_path, options, training, port, words):
    norm = torch.nn.BatchNorm2d(3, **options).train(training)
    debugger = PrecisionDebugger(level="mix", dump_path=str(tmp_path / "dump"))
    debugger.start(norm)
    norm(torch.arange(96.0).reshape(2, 3, 4, 4))
    debugger.stop()
    first = answer("compare", tmp_path / "dump", recorded / f"norm-{port}")["first"]
    assert (first["cause"] == "argument" and words in first["message"]) if words else first is None


def test_a_mapping_names_the_ports_own_words_for_both_commands(recorded, tmp_path):
    renamed = shutil.copytree(recorded / "mended", tmp_path / "renamed")
    for path in (*renamed.rglob("*.csv"), *renamed.glob("dump/*/*/*.json")):
        path.write_text(path.read_text().replace("blocks.", "stack.").replace("gamma", "scale"))
    (mapping := tmp_path / "names.yaml").write_text("stack: blocks\nscale: weight\n")

    assert answer("diff", recorded / "original/run", renamed / "run")["only_in_b"]["names"]
    runs = answer("diff", recorded / "original/run", renamed / "run", "--mapping", mapping)
    assert runs["first"] is None and not runs["only_in_b"]["names"]

    pair = "Functional.softmax.0.forward.output.0: Tensor.softmax.1.forward.output.0\n"
    assert answer("compare", recorded / "original/dump", renamed / "dump", "--mapping", mapping)["first"] is None
    mapping.write_text(pair)  # msprobe's data mapping, here of two different layers
    answer(
        "compare", recorded / "original/dump", renamed / "dump", "--mapping", mapping, "--csv", tmp_path / "rows.csv"
    )
    assert (
        "Tensor.softmax.1.forward.input.0,Functional.softmax.0.forward.input.0" in (tmp_path / "rows.csv").read_text()
    )
