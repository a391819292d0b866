"""Tasks, levels, filters and the config."""

import csv
import json
import random
import zlib

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support.dumps import assert_value, tensor_values
from support.models import Lambda, gpt2, mlp, sgd, train
from torch import nn

from monitor import InputError, PrecisionDebugger, TrainerMonWarning, seed_all


def nested():
    return nn.Sequential(nn.Linear(8, 8), mlp(), nn.Tanh())


def dump_of(dumping, task="statistics", level="mix", gaps=0, config=None, **options):
    model, x = nested(), torch.randn(5, 8)
    with dumping.step(model, task, level, options, **config or {}):
        model(x).sum().backward()
    return dumping.files(gaps=gaps)


def test_levels(dumping):
    modules, apis, both = (dump_of(dumping, level=level) for level in ("L0", "L1", "mix"))
    assert list(modules.data) == both.names("Module.")
    assert list(apis.data) == [name for name in both.data if name not in modules.data]
    assert apis.parents == {}


def test_structure_has_the_tree_and_no_values(dumping):
    whole, structure = dump_of(dumping), dump_of(dumping, "structure", "L1")
    assert (structure.data, structure.header["level"]) == ({}, "mix")
    assert structure.parents == {name: parent for name, parent in whole.parents.items() if "parameters" not in name}
    assert structure.frames.keys() == whole.frames.keys()


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"list": ["relu"]}, ["Functional.relu.0.forward", "Functional.relu.0.backward"]),
        (
            {"list": ["Module.2."], "data_mode": ["backward"]},
            ["Torch.tanh.0.backward", "Module.2.Tanh.backward.0"],
        ),
        (
            {"scope": ["Functional.relu.0.forward", "Functional.linear.2.forward"]},
            ["Functional.relu.0.forward", "Functional.linear.2.forward"],
        ),
        (
            {"scope": ["Module.1.1.ReLU.forward.0", "Module.1.2.Linear.forward.0"]},
            [
                *("Functional.relu.0.forward", "Module.1.1.ReLU.forward.0"),
                *("Functional.linear.2.forward", "Module.1.2.Linear.forward.0"),
            ],
        ),
        (
            {"scope": ["Tensor.sum.0.forward", "Torch.tanh.0.backward"]},
            ["Tensor.sum.0.forward", "Tensor.sum.0.backward", "Torch.tanh.0.backward"],
        ),
    ],
)
def test_filters(dumping, options, expected):
    files = dump_of(dumping, **options)
    assert [name for name in files.data if name in expected] == expected
    # A module that lies wholly inside a scope of APIs comes along.
    assert set(files.data) - set(expected) <= {"Module.1.1.ReLU.forward.0"} - set(options.get("list", ()))


def test_a_filter_that_matches_nothing_says_so(dumping, caplog):
    assert dump_of(dumping, gaps=1, list=["conv2d"]).data == {}
    assert "conv2d" in caplog.text


def test_data_mode_chooses_sides(dumping):
    files = dump_of(dumping, level="L1", data_mode=["output"])
    assert {key for entry in files.data.values() for key in entry} == {"output", "is_recompute"}
    files = dump_of(dumping, level="L1", data_mode=["forward", "input"])
    assert {key for entry in files.data.values() for key in entry} == {"input_args", "input_kwargs", "is_recompute"}


def test_tensor_list_saves_some_tensors(dumping):
    files = dump_of(dumping, tensor_list=["relu"])
    saved = {name for name, entry in files.data.items() if any("data_name" in value for value in tensor_values(entry))}
    assert saved == set(files.names("relu"))


def test_risk_levels(dumping):
    x, kept = torch.ones(4), {}
    for risk_level in ("ALL", "FOCUS", "CORE"):
        with dumping.step(risk_level=risk_level, extra_info=False):
            (x.view(2, 2).to(torch.float32).to(torch.float16) > 0).sum()
        kept[risk_level] = [name.split(".", 1)[1].removesuffix(".forward") for name in dumping.files().data]
    assert kept == {
        "ALL": ["view.0", "to.0", "to.1", "__gt__.0", "sum.0"],
        "FOCUS": ["to.1", "__gt__.0", "sum.0"],
        "CORE": ["to.1", "sum.0"],
    }
    assert [path.name for path in dumping.files().directory.iterdir()] == ["dump.json"]


def test_several_models_and_a_range_of_tokens(dumping):
    models, debugger = [mlp(), mlp()], dumping.debugger(level="L0")
    debugger.start(models, token_range=[1, 2])
    for token in range(5):
        models[token % 2](torch.full((1, 8), float(token)))
    debugger.stop()
    files = dumping.files()
    assert {name: files[name]["input_args"][0]["Max"] for name in files.names(".0.Linear")} == {
        "Module.1.0.Linear.forward.0": 1,
        "Module.0.0.Linear.forward.0": 2,
    }


def test_overflow_check_keeps_the_first_bad_entries_and_passes_over_masks(dumping):
    debugger = dumping.debugger("overflow_check", "L1", {"overflow_nums": 2})
    for step in range(3):
        debugger.start()
        scores = torch.full((2, 2), torch.nan).fill_(1).masked_fill(torch.eye(2, dtype=torch.bool), -torch.inf)
        x = scores.softmax(1) - 2 * (step > 0)
        before = x.clone()
        x.sqrt_().mul(2).sum()
        debugger.stop()
        debugger.step()
    files = dumping.files(1)
    assert (dumping.files(0).data, list(files.data)) == ({}, ["Tensor.sqrt_.0.forward", "Tensor.mul.0.forward"])
    assert torch.equal(files.tensor(files["Tensor.sqrt_.0.forward"]["input_args"][0]), before)
    assert len(list(files.directory.rglob("*.pt"))) == 4
    assert not (dumping.root / "step2").exists()


def test_save_records_values_and_their_gradients(dumping):
    debugger, x = dumping.debugger("tensor", "debug"), torch.randn(3, requires_grad=True)
    y = x.exp()
    debugger.save({"x": torch.ones(2), "pair": [y, 3]}, "bundle")
    PrecisionDebugger.save(y, "y", save_backward=False)
    debugger.save(y, "y")
    (y * y).sum().backward()
    debugger.step()
    files = dumping.files()
    assert sorted(files.data) == ["bundle.0.debug", "bundle_grad.0.debug", "y.0.debug", "y.1.debug", "y_grad.1.debug"]
    assert files["bundle.0.debug"]["pair"][0]["data_name"] == "bundle.0.debug.pair.0.pt"
    gradients = files["bundle_grad.0.debug"]
    assert (gradients["x"], gradients["pair"][1]) == (None, None)
    assert torch.equal(files.tensor(gradients["pair"][0]), 2 * y)
    assert_value(files["y.1.debug"], y)
    assert {path.name for path in files.directory.iterdir()} == {"debug.json", "dump_tensor_data"}


@pytest.mark.parametrize("level", ["L0", "L1", "L2"])
def test_grad_probe(dumping, level):
    options = {"grad_level": level, "bounds": [-0.01, 0, 0.01], "param_list": ["0.weight", "2.bias"]}
    model, other = mlp(), mlp()
    optimizers = [sgd(model[0]), sgd(other), sgd(model[2])]
    dumping.debugger("grad_probe", "L1", options, step=[1]).monitor(nn.Sequential(*model))
    for step in range(3):
        model.zero_grad()
        model(torch.randn(5, 8)).square().mean().backward()
        if step == 1:
            expected = {name: parameter.grad.numpy().copy() for name, parameter in model.named_parameters()}
        for optimizer in optimizers:
            optimizer.step()
    (path,) = dumping.root.glob("rank0/*.csv")
    assert (path.name, path.read_bytes()[:3]) == ("grad_summary_1.csv", b"\xef\xbb\xbf")
    rows = list(csv.DictReader(path.read_text(encoding="utf-8-sig").splitlines()))
    assert [row["param_name"] for row in rows] == options["param_list"]
    for row in rows:
        values = expected[row["param_name"]]
        found = [float(row[key]) for key in ("max", "min", "norm")]
        np.testing.assert_allclose(found, [values.max(), values.min(), np.linalg.norm(values)], rtol=1e-5)
        assert row["shape"] == str(list(values.shape))
        direction = path.parent / "step1" / f"{row['param_name']}.npy"
        if level == "L0":
            assert (row["MD5"], direction.exists()) == (f"{zlib.crc32(values.tobytes()):08x}", False)
        else:
            assert np.array_equal(np.load(direction), values > 0)
        if level == "L2":
            shares = [np.mean(values <= -0.01), np.mean((values > -0.01) & (values <= 0)), np.mean(values == 0)]
            assert [float(row[key]) for key in ("(-inf, -0.01]", "(-0.01, 0]", "=0")] == pytest.approx(shares)
            assert float(row["(0.01, inf)"]) == pytest.approx(np.mean(values > 0.01))


def test_seed_all_repeats_a_run_and_can_remove_dropout():
    def draw(**options):
        seed_all(7, **options)
        return random.random(), np.random.rand(), torch.rand(1).item()

    recurrent, tokens = nn.LSTM(4, 4, 2, dropout=0.5), torch.randint(64, (2, 8))
    models = [
        (gpt2(), lambda model: model(tokens).logits),
        (nn.TransformerEncoderLayer(8, 2, dropout=0.5), lambda model: model(torch.ones(3, 8).cumsum(1))),
        (recurrent, lambda model: model(torch.ones(3, 4))[0]),
        (Lambda(lambda self, x: F.dropout2d(x, 0.5, self.training)), lambda model: model(torch.ones(9, 9, 1, 1))),
    ]
    try:
        assert draw() == draw(rm_dropout=True)
        for model, call in models:
            torch.testing.assert_close(call(model.train()), call(model.eval()))
    finally:
        seed_all()
    assert not any(torch.allclose(call(model.train()), call(model.eval())) for model, call in models)


def test_a_file_with_dump_enable_is_read_again(dumping, tmp_path, caplog):
    config = tmp_path / "config.json"
    config.write_text(json.dumps({"dump_path": str(dumping.root), "dump_enable": False}))
    debugger = PrecisionDebugger(config)
    edits = {1: config.read_text().replace("false", "true "), 2: "{", 3: config.read_text()}
    for step in range(4):
        if step in edits:
            config.write_text(edits[step] + " " * step)
        debugger.start()
        debugger.step()
    assert sorted(path.name for path in dumping.root.iterdir()) == ["step1", "step2"]
    assert "The edited config is not used" in caplog.text


def test_msprobes_ways_of_calling(dumping):
    model = mlp()
    PrecisionDebugger(None, "statistics", dumping.root, "L0", model, [5])
    PrecisionDebugger.set_init_step(5)
    PrecisionDebugger.start(rank_id=3)
    train(model, sgd(model))
    PrecisionDebugger.forward_backward_dump_end()
    PrecisionDebugger.step()
    assert dumping.files(5, rank="rank3").names("Module.1.ReLU.backward.0")


def test_msprobes_configs_are_accepted(samples, tmp_path):
    configs = [path for path in samples.glob("*/*.json") if "task" in json.loads(path.read_text())]
    assert len(configs) >= 8
    for path in configs:
        PrecisionDebugger(path, dump_path=tmp_path)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"task": "statistic"}, "task: .*Did you mean 'statistics'"),
        ({"statistics": {"lists": []}}, "unknown key 'statistics.lists'. Did you mean 'list'"),
        ({"step": ["6-4"]}, r"step\[0\]: .*rising range"),
        ({"rank": [-1]}, r"rank\[0\]"),
        ({"step": [True]}, r"step\[0\]"),
        ({"task": "diff_check"}, "task: diff_check is not offered"),
        ({"level": "L2"}, "the level L2 needs the task tensor"),
        ({"level": "L2", "task": "tensor", "tensor": {"list": ["linear"]}}, "the full name of one API entry"),
        ({"level": "L2", "task": "tensor", "tensor": {"list": ["Torch.add.0.forward"]}}, "L2 needs an Ascend NPU"),
        ({"task": "nan_check", "level": "L0"}, "nan_check needs the level L1 or mix"),
        ({"task": "nan_check", "nan_check": {"lists": []}}, "unknown key 'nan_check.lists'"),
        ({"task": "nan_check"}, "needs an Ascend NPU: .* use overflow_check"),
        ({"statistics": {"scope": ["relu", "add"]}}, "statistics.scope: 'relu' is no full entry name"),
        ({"statistics": {"scope": ["Module.a.ReLU.forward.0"]}}, "level L1 has no entry such as"),
        ({"grad_probe": {"bounds": [1, 0]}}, "grad_probe.bounds: the numbers must rise"),
        ({"overflow_check": {"overflow_nums": 0}}, "or -1 for no limit"),
        ({"dump_path": __file__}, "is not a directory"),
    ],
)
def test_a_bad_config_is_explained(config, message):
    with pytest.raises(InputError, match=message):
        PrecisionDebugger(config)


def test_bad_calls_are_explained(dumping):
    with pytest.raises(InputError, match="argument: level"):
        PrecisionDebugger(level="l0")
    with pytest.raises(InputError, match=r"level mix needs the model: call start\(model\)"):
        dumping.debugger().start()
    with pytest.raises(InputError, match="token_range must be"):
        dumping.debugger().start(mlp(), [3, 1])
    with pytest.raises(InputError, match=r"has no '0.wieght'\. Did you mean '0.weight'"):
        dumping.debugger("grad_probe", options={"param_list": ["0.wieght"]}).monitor(mlp())
    with pytest.warns(TrainerMonWarning, match="'enable_dataloader' is accepted but has no effect"):
        dumping.debugger(enable_dataloader=True)
