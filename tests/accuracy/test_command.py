"""The files and options of `trainermon check`, and what it does with bad input."""

import csv
import json
import os
import re
import runpy
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from accuracy.checked import check, dumped, having, refusal, small_step
from hypothesis import given, settings
from hypothesis import strategies as st
from records.written_dumps import dump, entry_file, trainermon
from support import wrong_kernels as wrong
from support.wrong_kernels import Planted, aten

from monitor.accuracy.calls import Array, Statistics
from monitor.accuracy.formats import FORMATS
from monitor.accuracy.generate import generated

CULPRITS = ["Functional.gelu.0.forward", "Functional.linear.0.backward"]


@pytest.fixture(scope="module")
def faulty(tmp_path_factory):
    step = small_step()
    with Planted(aten.gelu, wrong.other_gelu), Planted(aten.mm, wrong.scaled(1.01), 2):
        return dumped(tmp_path_factory.mktemp("faulty"), step)


def sheet(directory, kind):
    (path,) = directory.glob(f"{kind}_*.csv")
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def written(path, data):
    (path / "dump.json").write_text(json.dumps({"task": "statistics", "level": "L1", "data": data}))
    return path / "dump.json"


def tensor(*shape):
    return {"type": "torch.Tensor", "dtype": "torch.float32", "shape": list(shape), "Max": 1, "Min": 0}


def forward(*args, **kwargs):
    def typed(value):
        return value if isinstance(value, dict | list) else {"type": type(value).__name__, "value": value}

    kwargs = {key: typed(value) for key, value in kwargs.items()}
    return {"input_args": list(map(typed, args)), "input_kwargs": kwargs, "output": [tensor(1)]}


@pytest.mark.parametrize("name", ["dump-tensor-L1", "dump-statistics-mix", "dump-statistics-mix-8.2.1"])
def test_msprobes_dumps_pass(samples, tmp_path, name):
    calls = check(samples / name, "-o", tmp_path, "--unique")
    assert {call["status"] for call in calls.values()} == {"pass"} and "Functional.cross_entropy.0.backward" in calls


def test_a_changed_gradient_in_msprobes_dump_is_found(samples, tmp_path):
    path = shutil.copytree(samples / "dump-tensor-L1", tmp_path / "copy", copy_function=shutil.copyfile)
    (file,) = path.rglob("Functional.linear.1.backward.output.2.pt")
    torch.save(torch.load(file) * 1.001, file)
    assert having("error", check(path, "-o", tmp_path / "out")) == ["Functional.linear.1.backward"]


def test_the_sheets_are_msprobes_and_hold_true_numbers(faulty, tmp_path, samples):
    result = trainermon("check", faulty, "-o", tmp_path)
    assert result.exit_code == 1 and "2 errors, 0 warnings" in result.stdout and "the other GELU" in result.stdout
    check(faulty, "-o", tmp_path, "--baseline", tmp_path)
    described = (samples.parent / "formats.md").read_text()
    for kind in ("accuracy_checking", "api_precision_compare"):
        for part in ("result", "details"):
            assert f"`{','.join(sheet(tmp_path, f'{kind}_{part}')[0]).partition(',Step')[0]}`" in described
    rows = {row["API name"]: list(row.values())[1:3] for row in sheet(tmp_path, "accuracy_checking_result")}
    assert (rows["Functional.gelu.0"], rows["Functional.linear.0"]) == (["error", "pass"], ["pass", "error"])

    details = {row["API Name"]: row for row in sheet(tmp_path, "accuracy_checking_details")}
    x, actual = (torch.load(*faulty.rglob(f"*gelu.0.forward.{side}.0.pt")).double() for side in ("input", "output"))
    expected = x / 2 * (1 + torch.erf(x / 2**0.5))
    error, row = (actual - expected).abs(), details["Functional.gelu.0.forward.output.0"]
    truth = {
        "最大绝对误差": error.max(),
        "均方根误差": error.square().mean().sqrt(),
        "双万指标": (error / expected.abs() < 1e-4).double().mean(),
        "误差均衡性": (actual - expected).sign().mean().abs(),
        "ULP误差平均值": (error / torch.from_numpy(np.spacing(expected.abs().float().numpy()))).mean(),
        "余弦相似度": torch.cosine_similarity(actual.flatten(), expected.flatten(), 0),
    }
    assert {key: float(row[key]) for key in truth} == pytest.approx({key: float(truth[key]) for key in truth}, rel=1e-6)
    assert (row["Bench Dtype"], row["DEVICE Dtype"], row["Status"]) == ("float64", "float32", "error")


def test_results_lie_beside_the_dump_which_stays_as_it_was(tmp_path):
    path = dumped(tmp_path, lambda: torch.ones(3).exp())
    before = sorted(path.rglob("*"))
    check(next(path.glob("step0/*")))
    check(path)
    assert sorted(path.rglob("*")) == before and len(list((tmp_path / "dump-check").iterdir())) == 3
    shutil.rmtree(tmp_path / "dump-check")
    (tmp_path / "dump-check").touch()
    result = trainermon("check", path)
    assert result.exit_code == 0 and "The results are not kept" in result.stderr
    assert "Cannot write" in refusal(path, "-o", tmp_path / "dump-check")


def test_allow_and_deny_lists(faulty, tmp_path):
    names = list(check(faulty, "--allow", "gelu,Functional.lin*", "--deny", "Functional.linear.0"))
    assert {name.rpartition(".")[0] for name in names} == {"Functional.gelu.0", "Functional.linear.1"}
    (tmp_path / "config.json").write_text(json.dumps({"task": "run_ut", "run_ut": {"white_list": ["softmax"]}}))
    assert len(check(faulty, "--config", tmp_path / "config.json")) == 2
    assert "leave no call" in refusal(faulty, "--allow", "nothing")


def test_an_interrupted_check_is_resumed(faulty, tmp_path):
    def interrupt(*_):
        raise KeyboardInterrupt

    def refuse(*_, **__):
        raise RuntimeError("judged twice")

    whole = check(faulty, "-o", tmp_path / "whole")
    with Planted(aten.convolution, interrupt):
        result = trainermon("check", faulty, "-o", tmp_path / "parts")
    assert result.exit_code == 130 and "--resume" in result.stderr
    with (tmp_path / "parts" / "verdicts.jsonl").open("a") as journal:
        journal.write('{"name": "Functional.conv1d.0.for')
    assert "differ from this check in: seed" in refusal(faulty, "-o", tmp_path / "parts", "--resume", "--seed", 1)
    with Planted(aten.gelu, refuse):
        assert check(faulty, "-o", tmp_path / "parts", "--resume") == whole
    for kind in ("accuracy_checking_result", "accuracy_checking_details"):
        assert sheet(tmp_path / "parts", kind) == sheet(tmp_path / "whole", kind)
    os.utime(tmp_path / "parts" / "verdicts.jsonl", (1, 1))
    assert "has changed since" in refusal(faulty, "-o", tmp_path / "parts", "--resume")


def test_a_script_indexes_by_a_list_where_the_call_did(tmp_path, monkeypatch, capsys):
    values = torch.arange(12.0).reshape(3, 4)
    with Planted(aten.index, wrong.scaled(2)):
        path = dumped(tmp_path, lambda: values[[0, 2]])
    message = check(path, "--scripts")["Tensor.__getitem__.0.forward"]["message"]
    monkeypatch.setattr(sys, "argv", [message.rpartition("Script: ")[2]])
    with pytest.raises(SystemExit, match=r"0|False"):
        runpy.run_path(sys.argv[0])
    assert "It is right on cpu." in capsys.readouterr().out


@pytest.mark.slow
def test_workers_find_the_same_and_their_scripts_stand_alone(faulty, tmp_path):
    calls = check(faulty, "-o", tmp_path, "-j", 2, "--scripts")
    assert having("error", calls) == CULPRITS
    assert [(name, one["status"]) for name, one in calls.items()] == [
        (name, one["status"]) for name, one in check(faulty).items()
    ]
    gelu, linear = (calls[name]["message"].rpartition("Script: ")[2] for name in CULPRITS)
    alone = "import runpy, sys; sys.modules['monitor'] = None; runpy.run_path(sys.argv.pop(), run_name='__main__')"
    done = subprocess.run([sys.executable, "-c", alone, linear], capture_output=True, text=True, timeout=300)
    assert done.returncode == 0 and "It is right on cpu." in done.stdout, done.stderr
    assert re.search(r"output 2, as recorded: .*; 10\d\d of 1024 elements are outside", done.stdout)
    for script, fault in ((gelu, (aten.gelu, wrong.other_gelu)), (linear, (aten.mm, wrong.scaled(1.01)))):
        with Planted(*fault), pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit, match="1"):
            patch.setattr(sys, "argv", [script])
            runpy.run_path(script)


def test_a_baseline_forgives_what_it_shares_and_shows_what_it_does_better(tmp_path):
    a, b = torch.randn(2, 64, 64)

    def device(name, *faults):
        with Planted(*faults[0]), Planted(*faults[1]), Planted(*faults[2]):
            return dumped(tmp_path / name, lambda: (a @ b, torch.bmm(a[None], b[None]), a.exp()))

    shared, right = (aten.mm, wrong.half_sums), wrong.scaled(1)
    npu = device("npu", shared, (aten.bmm, wrong.half_sums), (aten.exp, wrong.scaled(1 + 2**-22)))
    gpu = device("gpu", shared, (aten.bmm, wrong.short_operands(11)), (aten.exp, right))
    only = ("--allow", "__matmul__,bmm,exp")
    assert [call["status"] for call in check(npu, *only).values()] == ["error", "error", "pass"]
    check(gpu, *only)
    results = tmp_path / "gpu" / "dump-check"
    (details,), saved_again = results.glob("*details*.csv"), tmp_path / "saved again.csv"
    with saved_again.open("w", encoding="utf-16", newline="") as file:  # by a spreadsheet with a decimal comma
        rows = [list(row.values()) for row in sheet(results, "accuracy_checking_details")]
        rows = [[re.sub(r"^(\d+)\.", r"\1,", cell) for cell in row] for row in rows]
        headings = [f"{heading.upper()} " for heading in sheet(results, "accuracy_checking_details")[0]]
        csv.writer(file, delimiter=";").writerows([["On the GPU"], headings, *rows, ["", ""], ["Total", 3]])
    for baseline in (gpu, results, details, saved_again):
        calls = check(npu, *only, "--baseline", baseline)
        assert [call["status"] for call in calls.values()] == ["pass", "error", "warning"]
    assert [row["比对结果"] for row in sheet(tmp_path / "npu" / "dump-check", "api_precision_compare_details")] == [
        *("pass", "error", "warning")
    ]
    assert "shares no checked call" in refusal(npu, "--allow", "__getitem__", "--baseline", results)
    assert "lacks the columns" in refusal(npu, "--baseline", *results.glob("*result*.csv"))


def test_a_baseline_of_another_shape_or_precision_forgives_nothing(tmp_path):
    def device(name, *matrices):
        with Planted(aten.mm, wrong.half_sums):
            return dumped(tmp_path / name, lambda: [one @ one for one in matrices])

    a = torch.randn(32, 32)
    own, other = device("own", a, a, a), device("other", a, torch.randn(40, 40), a.bfloat16())
    check(other, "--allow", "__matmul__")
    for baseline in (other, *tmp_path.glob("other/dump-check/*details*.csv")):
        result = trainermon("check", own, "--allow", "__matmul__", "--baseline", baseline, "--json")
        assert [call["status"] for call in json.loads(result.stdout)["calls"]] == ["pass", "error", "error"]
        assert "another shape or dtype (2)" in " ".join(result.stderr.split())


def test_only_known_operators_are_called_and_sizes_are_limited(tmp_path):
    target, deep = tmp_path / "made", [tensor(1)]
    for _ in range(40):
        deep = [deep]
    unknown = {
        "Torch.save.0.forward": forward(tensor(1), str(target)),
        "Torch.from_file.0.forward": forward(str(target), shared=True, size=4),
        "Aten.from_file.0.forward": forward(str(target), True, 4),
        "Torch.os.mkdir.0.forward": forward(str(target)),
        "Torch.serialization.add.0.forward": forward(tensor(1), 1),
        "Aten.mul.0.forward": forward([tensor(1)], 10**12),
        "Tensor.__reduce_ex__.0.forward": forward(tensor(1), 2),
    }
    huge = {
        "Torch.exp.0.forward": forward(tensor(10**6, 10**6)),
        "Torch.zeros.0.forward": forward([{"type": "int", "value": 10**12}]),
        "Torch.arange.0.forward": forward(0.0, 1.0, 1e-12),
        "Torch.add.0.forward": forward(tensor(10**6, 1), tensor(10**6)),
        "Torch.mm.0.forward": forward(tensor(10**6, 1), tensor(1, 10**6)),
        "Tensor.repeat.0.forward": forward(tensor(2), 10**12),
        "Tensor.repeat_interleave.0.forward": forward(tensor(2), 10**12),
    }
    others = {
        "Torch.cat.0.forward": (forward(deep), "limit of 16 levels"),
        "Tensor.unbind.0.forward": (forward(tensor(300_000)), "as many tensors"),
        "Torch.mul.0.forward": (forward(tensor(2), tensor(3)), "does not run with these arguments"),
        "Torch.sin.0.forward": (forward(tensor(2) | {"data_name": "../../x.pt"}), "outside the dump"),
        "Torch.cos.0.forward": (forward(tensor(2) | {"data_name": "gone.pt"}), "no such file"),
        "Torch.tan.0.backward": ({"input": [tensor(1)], "output": [tensor(1)]}, "lacks its forward"),
        "=cmd.x.0.forward": (forward(), "no known"),
    }
    data = unknown | huge | {name: entry for name, (entry, _) in others.items()}
    calls = check(written(tmp_path, data), "-o", tmp_path / "out")
    reasons = dict.fromkeys(unknown, "no known tensor operator") | dict.fromkeys(huge, "--max-elements")
    for name, reason in (reasons | {name: reason for name, (_, reason) in others.items()}).items():
        assert calls[name]["status"] == "skipped" and reason in calls[name]["message"], calls[name]
    assert not target.exists()
    assert not sheet(tmp_path / "out", "accuracy_checking_result")[-1]["API name"].startswith("=")


def test_bad_input_is_refused_with_the_fix(faulty, tmp_path):
    model = torch.nn.Sequential(torch.nn.Tanh())
    modules = dump(tmp_path / "modules", lambda _: model(torch.ones(1)), model, level="L0")
    assert "level L1 or mix" in refusal(modules)
    assert "Name a dump" in refusal()
    assert "does not exist" in refusal(tmp_path / "nowhere")
    assert "--device" in refusal(faulty, "--device", "abacus")
    assert "--references" in refusal(faulty, "--references", tmp_path / "none.py")
    entry_file(modules).write_text("[")
    assert "dump.json" in refusal(modules)
    (tmp_path / "verdicts.jsonl").write_text('{"format_version": 2, "stamp": "1", "settings": {}}\n')
    assert "Upgrade" in refusal(faulty, "-o", tmp_path, "--resume")


def test_a_torch_without_the_dispatch_mode_is_refused(faulty, monkeypatch):
    for name in ("limits", "trials", "preparing"):
        monkeypatch.delitem(sys.modules, f"monitor.accuracy.{name}", raising=False)
    monkeypatch.delattr(torch.utils._python_dispatch, "TorchDispatchMode")
    assert "Upgrade torch or trainermon" in " ".join(refusal(faulty).split())


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.sampled_from(["float16", "bfloat16", "float32"]), st.floats(-100, 100), st.floats(1e-3, 100))
def test_generated_inputs_fit_the_statistics(dtype, mean, spread):
    real = torch.randn(4000, generator=torch.Generator().manual_seed(0)) * spread + mean
    real = real.to(getattr(torch, dtype)).double().numpy()
    found = Statistics(real.min(), real.max(), real.mean(), np.linalg.norm(real))
    made = generated(Array(dtype, (40, 100), statistics=found), np.random.default_rng(0))
    assert (made.shape, made.min(), made.max()) == ((40, 100), found.low, found.high)
    assert np.array_equal(made, torch.from_numpy(made).to(getattr(torch, dtype)).float())
    assert abs(made.astype(float).mean() - found.mean) <= 0.5 * real.std() + 1e-12
    assert np.linalg.norm(made) == pytest.approx(found.norm, rel=0.1)


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.sampled_from(["float16", "bfloat16"]), st.floats(width=32))
def test_formats_round_as_torch_does(dtype, value):
    expected = torch.tensor(value).to(getattr(torch, dtype)).item()
    np.testing.assert_array_equal(FORMATS[dtype].rounded(np.float64(value)), expected)
