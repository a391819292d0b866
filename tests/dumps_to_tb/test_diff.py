import json
import shutil
import tracemalloc
from math import inf, nan

import numpy as np
import pytest
import torch
from records.written_runs import put, rank_directory, table, write_launch
from support.models import Lambda, gpt2
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from typer.testing import CliRunner

from dumps_to_tb import history
from dumps_to_tb.cli import app
from monitor import TrainerMon
from monitor.records import csv_text
from monitor.records.description import Process


def run_diff(*arguments):
    return CliRunner().invoke(app, ["diff", *map(str, arguments)], catch_exceptions=False)


def diff(*arguments):
    result = run_diff(*arguments, "--json")
    found = json.loads(result.stdout, parse_constant=pytest.fail)
    assert result.exit_code == run_diff(*arguments).exit_code == (found["first"] is not None)
    return found


def first(*arguments, fields=("step", "kind", "name")):
    found = diff(*arguments)["first"]
    return found and tuple(found[field] for field in fields)


class Gate(nn.Module):
    forward_gain = backward_gain = 1.0

    def forward(self, x):
        y = x * self.forward_gain
        y.register_hook(lambda gradient, gain=self.backward_gain: gradient * gain) if y.requires_grad else None
        return y


class Net(nn.Module):
    detach = False

    def __init__(self):
        super().__init__()
        self.fc1, self.gate, self.fc2 = nn.Linear(4, 8), Gate(), nn.Linear(8, 1)

    def forward(self, x):
        hidden = self.gate(self.fc1(x)).tanh()
        return self.fc2(hidden.detach() if self.detach else hidden)


def record(root, fault=None, steps=6, wrap=lambda model: model, **config):
    """Two micro-steps a step. The fault strikes in step 3, in the second where it can."""
    torch.manual_seed(0)
    net = Net()
    model = wrap(net)
    optimizer = torch.optim.Adam(net.parameters(), lr=0.01)
    with TrainerMon({"output_dir": root, **config}).monitor(model, optimizer) as monitor:
        for step in range(steps):
            now = fault if step == 3 else None
            if now == "weight":
                net.fc2.weight.data *= 1.01
            for micro_step in range(2):
                late = now if micro_step else None
                net.gate.forward_gain = 1.01 if late == "forward" else 1.0
                net.gate.backward_gain = 1.01 if now == "backward" or late == "forward" else 1.0
                net.detach = late == "detach"
                inputs = torch.randn(6 if late == "batch" else 5, 4) * (nan if late == "nan" else 1)
                loss = (model(inputs) - float(late == "labels")).square().mean()
                loss.backward()
                monitor.log(loss=loss, tokens_per_sec=np.random.default_rng().random())
            optimizer.param_groups[0]["lr"] = 0.02 if now == "lr" else 0.01
            optimizer.param_groups[0]["weight_decay"] = 0.1 if now == "decay" else 0
            optimizer.step()
            optimizer.zero_grad()
    return root


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return record(tmp_path_factory.mktemp("base"))


@pytest.mark.parametrize("config", [{}, {"ndigits": 2}, {"format": "tensorboard"}, {"monitor_mbs_grad": False}])
def test_the_same_training_gives_null_however_it_was_stored(base, tmp_path, config):
    found = diff(base, record(tmp_path, **config), "--rtol", 0)
    assert (found["first"], found["growth"], found["compared"]["steps"]) == (None, [], 6)
    assert {"step_time", "tokens_per_sec"} <= found["not_compared"].keys()


@pytest.mark.parametrize(
    ("fault", "expected"),
    [
        ("weight", ("param_origin", "fc2.weight", None)),
        ("batch", ("actv", ".input", 1)),
        ("nan", ("actv", ".input", 1)),
        ("forward", ("actv", "gate.output", 1)),
        ("labels", ("scalars", "loss", None)),
        ("detach", ("actv_grad", "fc2.input", 1)),
        ("lr", ("scalars", "lr", None)),
        ("decay", ("update", "fc1.weight", None)),
    ],
)
def test_the_first_difference_is_the_cause(base, tmp_path, fault, expected):
    other = record(tmp_path, fault)
    for runs in ((base, other), (other, base)):
        assert first(*runs, fields=("step", "kind", "name", "micro_step")) == (3, *expected)


def test_a_backward_fault_is_found_in_the_first_micro_step(base, tmp_path):
    found = diff(base, record(tmp_path, "backward"))["first"]
    assert (found["step"], found["kind"], found["micro_step"]) == (3, "actv_grad", 0)
    assert found["name"].startswith("gate.") and found["b"] / found["a"] == pytest.approx(1.01, rel=1e-4)


def test_tolerance_growth_and_ignoring(base, tmp_path):
    other = record(tmp_path, "weight", steps=9)
    found = diff(base, other)
    assert [(point["first_step"], point["last_step"]) for point in found["growth"]] == [(3, 3), (4, 4), (5, 5)]
    assert found["first"]["relative"] == pytest.approx(0.01, rel=0.02)
    assert (found["only_in_b"]["steps"], found["only_in_a"]["steps"]) == ([[6, 8]], [])
    assert "The runs part at step 3, rank 0, param_origin of fc2.weight." in run_diff(base, other).stdout
    loose = diff(base, other, "--rtol", 2)
    assert loose["first"] is None and loose["first_within_tolerance"]["name"] == "fc2.weight"
    assert first(base, other, "--atol", 100) is None
    assert first(base, other, "--ignore", "param_*", "--ignore", "fc2") == (3, "actv", "fc2.output")


@pytest.mark.parametrize("logged", "AB")
def test_the_growth_shows_a_loss_that_only_one_run_logged(tmp_path, logged):
    for side, norm in (("A", 1), ("B", 2)):
        loss = [table("scalars", 0, ["loss"], value=0.625)] if side == logged else []
        written(tmp_path / side, table("actv", 0, ["fc.output"], norm=norm), *loss)
    headings, row = run_diff(tmp_path / "A", tmp_path / "B").stdout.split("each range):\n")[1].splitlines()[:2]
    assert headings.split()[-3:] == ["largest", "loss", logged] and row.split()[-1] == "0.625"


def test_nan_equals_nan(tmp_path):
    assert first(record(tmp_path / "a", "nan"), record(tmp_path / "b", "nan"), "--rtol", 0) is None


def inside(*names):
    def wrap(model):
        for name in reversed(names):
            model = Lambda(lambda self, x, name=name: getattr(self, name)(x), **{name: model})
        return model

    return wrap


def checkpointed(model):
    model.fc1 = checkpoint_wrapper(model.fc1)
    return model


@pytest.mark.parametrize("wrap", [inside("base_model", "model"), inside("net"), inside("a", "b"), checkpointed])
def test_wrappers_do_not_matter(base, tmp_path, wrap):
    assert first(base, record(tmp_path / "same", wrap=wrap)) is None
    found = diff(record(tmp_path / "other", "forward", wrap=wrap), base)
    assert (found["first"]["name"], found["first"]["name_b"]) == ("gate.output", "gate.output")
    assert found["only_in_a"]["names"] == found["only_in_b"]["names"] == {}


def test_attention_comes_before_what_takes_its_result(tmp_path):
    for folder, scale in (("a", True), ("b", False)):
        torch.manual_seed(0)
        model = gpt2(scale_attn_weights=scale)
        optimizer = torch.optim.SGD(model.parameters())
        with TrainerMon({"output_dir": tmp_path / folder}).monitor(model, optimizer):
            tokens = torch.randint(64, (2, 8))
            model(tokens, labels=tokens).loss.backward()
            optimizer.step()
    assert first(tmp_path / "a", tmp_path / "b") == (0, "attention_hook", "transformer.h.0.attn")


def test_runs_and_launches_of_one_directory(tmp_path):
    record(tmp_path, run_id="good")
    assert "holds only the run 'good'" in run_diff(tmp_path).stderr
    record(tmp_path, run_id="again")
    record(tmp_path, "lr", run_id="bad")
    assert [run["run_id"] for run in diff(tmp_path)["runs"].values()] == ["again", "bad"]
    assert first(tmp_path, tmp_path, "--run-id-a", "good", "--run-id-b", "again") is None
    assert first(tmp_path, "--run-id-a", "good") == (3, "scalars", "lr")
    assert "the same run" in run_diff(tmp_path, tmp_path).stderr
    record(tmp_path, "weight", run_id="bad")
    assert first(tmp_path, "--launch-a", 0, "--launch-b", 1) == (3, "param_origin", "fc2.weight")


def written(root, *tables, rank=0, **described):
    return write_launch(rank_directory(root, rank), tables, **described).parent


@pytest.mark.parametrize(
    ("a", "b", "op"),
    [
        ({"mean": 1e-9}, {"mean": -1e-9}, None),
        ({"mean": 0}, {"mean": 1e-3}, "mean"),
        ({"min": 1e-12}, {"min": 2e-12}, None),
        ({"nans": 1e7}, {"nans": 1e7 + 1}, "nans"),
        ({"norm": inf, "mean": -inf}, {"norm": inf, "mean": -inf}, None),
        ({"norm": inf, "max": 1}, {"norm": inf, "max": 2}, "max"),
        ({"norm": inf}, {"norm": nan}, "norm"),
        ({"norm": 1e-30}, {"norm": 2e-30}, "norm"),
        ({"shape": "[3, 2]"}, {}, "shape"),
    ],
)
def test_what_counts_as_a_difference(tmp_path, a, b, op):
    usual = {"norm": 2, "min": -1, "max": 1, "mean": 0.5, "nans": 0}
    runs = [written(tmp_path / str(i), table("actv", 0, ["fc.output"], **usual | own)) for i, own in enumerate((a, b))]
    assert first(*runs, fields=["op"]) == (op and (op,))


def test_the_earliest_rank_and_what_only_one_run_has(tmp_path):
    names = ["fc1.output", "fc2.output"]
    for rank, norms in enumerate([[1, 2], [2, 2]]):
        written(tmp_path / "a", table("actv", 0, names, norm=1), table("buffer", 0, ["b"], norm=1), rank=rank)
        written(tmp_path / "b", table("actv", 0, [*names, "extra.output"], norm=[*norms, 1]), rank=rank)
    written(tmp_path / "b", table("actv", 0, names, norm=9), rank=2)
    found = diff(tmp_path / "a", tmp_path / "b")
    assert (found["first"]["rank"], found["first"]["name"]) == (1, "fc1.output")
    assert found["only_in_a"]["kinds"] == ["buffer"]
    assert (found["only_in_b"]["ranks"], found["only_in_b"]["names"]) == ([2], {"actv": ["extra.output"]})
    assert first(*sorted((tmp_path / "b").iterdir())[:2]) == (0, "actv", "fc1.output")


@pytest.mark.parametrize(("kind", "rank"), [("actv", 0), ("actv_grad", 1)])
def test_pipeline_stages_run_forwards_and_then_backwards(tmp_path, kind, rank):
    for folder, norm in (("a", 1), ("b", 2)):
        for stage in range(2):
            rows = table(kind, 0, ["x.output", "y.output"], norm=[1 if stage == rank else norm, norm])
            written(tmp_path / folder, rows, rank=stage, process=Process(stage, 2, parallel={"pipeline": stage}))
    assert first(tmp_path / "a", tmp_path / "b", fields=["rank"]) == (rank,)


def test_a_killed_jobs_last_step_may_lack_rows(tmp_path):
    whole = [table("actv", step, ["a.output", "b.output"], norm=1) for step in range(2)]
    cut = [whole[0], table("actv", 1, ["a.output"], norm=1)]
    assert first(written(tmp_path / "a", *whole), written(tmp_path / "killed", *cut, closed=False)) is None
    assert first(tmp_path / "a", written(tmp_path / "closed", *cut)) == (1, "actv", "b.output")


def test_msprobes_ranks_part_at_the_models_input(samples):
    ranks = sorted((samples / "monitor-26.2/monitor_output").glob("*-rank*"))
    assert first(*ranks) == (0, "actv", ".input")
    assert first(samples / "monitor-26.2", samples / "monitor-26.2") is None
    # Squashed names meet full ones. The two jobs scale their loss differently.
    found = diff(samples / "monitor-8.2.1", samples / "monitor-26.2")
    assert (found["first"]["kind"], found["first"]["name"]) == ("actv_grad", ".output")
    assert "param_origin" not in found["only_in_a"]["names"]


def test_our_run_agrees_with_the_same_training_as_msprobe_records_it(tmp_path):
    """msprobe's side is computed here: six decimals, state before the update, gradients clipped and cumulative."""
    torch.manual_seed(0)
    model = Net()
    optimizer = torch.optim.Adam(model.parameters())
    files = {}

    def note(kind, step, tensors, *micro_step):
        lines = files.setdefault(kind, [f"vpp_stage,name,step,{'micro_step,' * len(micro_step)}norm,mean,shape,dtype"])
        for (name, _), tensor in zip(model.named_parameters(), tensors, strict=False):
            numbers = (round(value.item(), 6) for value in (tensor.double().norm(), tensor.double().mean()))
            cells = (0, f"module.{name}", step, *micro_step, *numbers, f'"{list(tensor.shape)}"', tensor.dtype)
            lines.append(",".join(map(str, cells)))

    with TrainerMon({"output_dir": tmp_path / "ours"}).monitor(model, optimizer):
        for step in range(4):
            for micro_step in range(2):
                model(torch.randn(5, 4)).square().mean().backward()
                note("grad_unreduced", step, [p.grad for p in model.parameters()], micro_step)
            nn.utils.clip_grad_norm_(model.parameters(), 0.01 if step % 2 else 1e9)
            note("grad_reduced", step, [p.grad for p in model.parameters()])
            for key in ("exp_avg", "exp_avg_sq"):
                note(key, step, [state[key] for state in optimizer.state.values()])
            optimizer.step()
            optimizer.zero_grad()
    directory = rank_directory(tmp_path / "theirs")
    for kind, lines in files.items():
        put(directory, f"{kind}_0-3.csv", "\n".join(lines) + "\n")
    found = diff(tmp_path / "ours", tmp_path / "theirs")
    assert found["first"] is None and found["compared"]["kinds"] == sorted(files)
    files["exp_avg"][-1] = "0,module.fc2.bias,3,9.0,9.0,[1],torch.float32"
    put(directory, "exp_avg_0-3.csv", "\n".join(files["exp_avg"]) + "\n")
    assert first(tmp_path / "theirs", tmp_path / "ours") == (2, "exp_avg", "fc2.bias")


def test_bad_input_exits_with_2(base, tmp_path):
    damaged = shutil.copytree(base, tmp_path / "damaged")
    put(next(damaged.iterdir()), "actv_0-999.csv", "name,step,norm\na,0,oops\n")
    for arguments, message in [
        ((tmp_path / "nowhere",), "does not exist"),
        ((base, "--rtol", "nan"), "--rtol must be"),
        ((base, "--run-id-b", "x"), "has no run 'x'"),
        ((damaged,), "actv_0-999.csv, line 2"),
        ((written(tmp_path / "late", table("actv", 99, ["x.output"], norm=1)),), "only B has 1 step: 99"),
    ]:
        result = run_diff(base, *arguments, "--json")
        assert (result.exit_code, result.stdout) == (2, "") and message in result.stderr


def test_memory_does_not_grow_with_the_run(tmp_path, monkeypatch):
    monkeypatch.setattr(csv_text, "BLOCK_BYTES", 2**16)
    monkeypatch.setattr(history, "_SPOOL_BYTES", 2**16)
    names, peaks = [f"layer{index}.output" for index in range(200)], []
    for steps in (40, 240):
        runs = [
            written(tmp_path / f"{steps}-{norm}", *(table("actv", s, names, norm=norm) for s in range(steps)))
            for norm in (1, 2)
        ]
        tracemalloc.start()
        assert run_diff(*runs).exit_code == 1
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.5 * peaks[0]
