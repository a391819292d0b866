import csv
import json
import random
import re
import shutil
import time

import numpy as np
import pytest
import torch
from records.written_dumps import Net, answer, as_msprobe_records, dump, entry_file, trained, trainermon, transformer
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint


def first(a, b, *options):
    return answer("compare", a, b, *options)["first"]


def rows(a, b, tmp_path, *options):
    trainermon("compare", a, b, "--csv", tmp_path / "result.csv", *options)
    with (tmp_path / "result.csv").open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def scaled(model, name="fc2.weight"):
    model.get_parameter(name).data *= 1.01
    return model


class ScaledGradient(torch.autograd.Function):
    @staticmethod
    def forward(context, hidden):
        return hidden.view_as(hidden)

    @staticmethod
    def backward(context, gradient):
        return gradient * 1.3


def test_the_measures_are_msprobes(samples, tmp_path):
    ours = {row["NPU Name"]: row for row in rows(samples / "compare-b", samples / "compare-a", tmp_path)}
    with next((samples / "compare-result-26.2").glob("*.csv")).open(encoding="utf-8-sig", newline="") as file:
        theirs = [row for row in csv.DictReader(file) if row["Cosine"] not in ("unsupported", "N/A")]
    assert len(theirs) > 70
    for row in theirs:
        own = ours[re.sub(r"(parameters_grad\.0)\.(.*)", r"\1.output.\2.0", row["NPU Name"])]
        for column in [*list(row)[8:14], "NPU max", "Bench min"]:
            assert float(own[column]) == pytest.approx(float(row[column]), rel=1e-4, abs=1e-9), (own, column)
    found = first(samples / "compare-b", samples / "compare-a")
    assert (found["name"], found["cause"], found["weight"]) == ("Functional.linear.1.forward", "weight", "fc2.weight")


def test_the_measures_equal_float64_numpy(tmp_path):
    b = torch.randn(1100, 1000, generator=torch.Generator().manual_seed(0))
    a = b.bfloat16()
    paths = [dump(tmp_path / name, lambda _, x=x: x.neg(), task="tensor") for name, x in (("a", a), ("b", b))]
    x, y = a.double().numpy().ravel(), b.double().numpy().ravel()
    relative = np.abs((x - y) / y)
    expected = {
        "Cosine": x @ y / np.linalg.norm(x) / np.linalg.norm(y),
        "EucDist": np.linalg.norm(x - y),
        "MaxAbsErr": np.abs(x - y).max(),
        "MaxRelativeErr": relative.max(),
        "One Thousandth Err Ratio": np.mean(relative < 0.001),
        "Max diff": x.max() - y.max(),
        "MinRelativeErr": abs(x.min() / y.min() - 1),
    }
    row = rows(*paths, tmp_path)[0]
    assert {column: float(row[column]) for column in expected} == pytest.approx(expected, rel=1e-9)
    assert row["Result"] == "differs" and first(*paths) is None


@pytest.mark.parametrize("other", ["dump-md5", "dump-statistics-mix-8.2.1", "dump-tensor-L1"])
def test_msprobes_versions_tasks_and_levels_agree(samples, other):
    assert first(samples / "compare-a", samples / other) is None
    assert first(samples / "compare-b", samples / other)["name"] == "Functional.linear.1.forward"


def test_mindspore_meets_pytorch_through_msprobes_layer_mapping(samples, tmp_path):
    folder = samples / "upstream" / "mindspore_vs_pytorch"
    dumps = folder / "mindspore_data", folder / "pytorch_data"

    def pairs(a, b, *options):
        return {(row["NPU Name"], row["Bench Name"]) for row in rows(a, b, tmp_path, *options)}

    fused = ("Functional.flash_attention_score.0.backward.output.1", "NPU.npu_fusion_attention.0.backward.output.1")
    norm = ("Primitive.norm.RmsNorm.0.forward.output.0", "NPU.npu_rms_norm.0.forward.output.0")
    assert ("Mint.cos.0.forward.output.0", "Torch.cos.0.forward.output.0") in pairs(*dumps)
    assert {fused, norm} <= pairs(*dumps, "--mapping", folder / "layer_mapping.yaml")
    assert fused[::-1] in pairs(*dumps[::-1], "--mapping", folder / "layer_mapping.yaml")


@pytest.mark.parametrize("level", ["L0", "L1", "mix"])
@pytest.mark.parametrize("task", ["statistics", "tensor"])
def test_a_weight_is_found_and_rounding_is_not(tmp_path, task, level):
    def run(name, model, **options):
        return trained(tmp_path / name, model, task=task, level=level, **options)

    reference = run("reference", Net())
    same = answer("compare", run("same", Net()), reference)
    assert same["first"] is same["first_within_rounding"] is None and same["compared"]["tensors"] > 30
    for healthy in (run("autocast", Net(), autocast=True), run("cast", Net().bfloat16())):
        result = answer("compare", healthy, reference)
        assert result["first"] is None and result["first_within_rounding"]
    name = "Module.fc2.Linear.forward.0" if level == "L0" else "Functional.linear.1.forward"
    for faulty in (run("scaled", scaled(Net())), run("scaled-cast", scaled(Net()).bfloat16())):
        found = first(faulty, reference)
        assert (found["name"], found["cause"], found["weight"]) == (name, "weight", "fc2.weight")
    assert first(as_msprobe_records(faulty), as_msprobe_records(reference))["cause"] == "weight"


@pytest.mark.parametrize(
    ("name", "attention", "task", "level"),
    [
        ("gpt2", "eager", "statistics", "mix"),
        ("gpt2", "sdpa", "tensor", "L0"),
        ("llama", "eager", "tensor", "L1"),
        ("llama", "sdpa", "statistics", "L0"),
        ("bert", "eager", "statistics", "L1"),
        ("bert", "sdpa", "tensor", "L0"),
    ],
)
def test_real_models_in_bfloat16(tmp_path, name, attention, task, level):
    def run(label, model, **options):
        return trained(tmp_path / label, model, task=task, level=level, **options)

    reference = run("reference", transformer(name, attention))
    assert first(run("autocast", transformer(name, attention), autocast=True), reference) is None
    assert first(run("cast", transformer(name, attention).bfloat16()), reference) is None
    model = transformer(name, attention)
    path, layer = [pair for pair in model.named_modules() if type(pair[1]).__name__ in ("Linear", "Conv1D")][3]
    layer.forward = lambda hidden, sound=layer.forward: sound(hidden) * 1.1
    found = first(run("faulty", model, autocast=True), reference)
    assert found["module"] == path if level != "L1" else "Tensor.__mul__" in found["message"]


def test_training_in_two_precisions_agrees_over_steps(tmp_path):
    def run(label, **options):
        model = transformer("gpt2")
        return trained(tmp_path / label, model, optimizer=torch.optim.AdamW(model.parameters()), steps=3, **options)

    result = answer("compare", run("autocast", autocast=True), run("reference"))
    assert result["first"] is None and result["compared"]["steps"] == 3


def test_a_wrong_backward_in_bfloat16(tmp_path):
    reference = trained(tmp_path / "reference", Net(nn.Identity()), level="L0")
    model = Net(nn.Identity())
    model.between.forward = ScaledGradient.apply
    found = first(trained(tmp_path / "faulty", model, level="L0", autocast=True), reference)
    assert (found["name"], found["cause"]) == ("Module.between.Identity.backward.0", "call")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("level", ["L0", "L1"])
def test_a_dropout_mask_is_named_as_the_cause(tmp_path, level, dtype):
    def run(seed):
        model = Net(dropout=0.2).to(dtype)
        torch.manual_seed(seed)
        return trained(tmp_path / str(seed), model, level=level)

    found = first(run(1), run(2))
    assert "dropout" in found["name"].lower() and found["cause"] == "dropout"


@pytest.mark.parametrize(
    ("change", "name", "cause"),
    [
        (lambda model: model.batch.mul_(1.01), "Functional.linear.0.forward", "input"),
        (lambda model: setattr(model, "batch", torch.ones(16, 8) * torch.nan), "Functional.linear.0.forward", "input"),
        (lambda model: model.labels.zero_(), "Functional.cross_entropy.0.forward", "input"),
        (lambda model: setattr(model.norm, "eps", 1e-3), "Functional.layer_norm.0.forward", "argument"),
    ],
)
def test_other_causes(tmp_path, change, name, cause):
    model = Net()
    change(model)
    found = first(trained(tmp_path / "a", model), trained(tmp_path / "b", Net()))
    assert (found["name"], found["cause"]) == (name, cause)


def test_another_batch_size_is_told_by_its_shape(tmp_path):
    model = Net(lambda hidden: hidden.clone())
    model.batch, model.labels = model.batch[:8], model.labels[:8]
    found = first(trained(tmp_path / "a", model), trained(tmp_path / "b", Net()))
    assert found["cause"] == "input" and "[8, 8] in A and [16, 8] in B" in found["message"]


def test_checksums_and_elements_see_a_permutation_and_rtol_allows_an_error(tmp_path):
    def pair(label, **options):
        values = torch.arange(12.0).reshape(3, 4)
        return [dump(tmp_path / f"{label}{dim}", lambda _, d=dim: values.flip([d]), **options) for dim in (0, 1)]

    assert first(*pair("plain")) is None
    assert "checksum" in first(*pair("md5", summary_mode="md5"))["message"]
    assert first(*pair("tensor", task="tensor"))["name"] == "Tensor.flip.0.forward"
    paths = trained(tmp_path / "a", scaled(Net())), trained(tmp_path / "b", Net())
    assert first(*paths) and first(*paths, "--rtol", 0.05) is None


def test_spellings_of_one_call_align(tmp_path):
    x, y = torch.randn(5, 3, requires_grad=True), torch.randn(5, 3, requires_grad=True)
    a = dump(tmp_path / "a", lambda _: functional.softmax(2 * x + y, -1).pow(2).sum().backward(), task="tensor")
    b = dump(tmp_path / "b", lambda _: torch.sum(y.add(torch.mul(x, 2)).softmax(dim=-1) ** 2).backward(), task="tensor")
    result = answer("compare", a, b)
    assert result["first"] is None and result["only_in_a"]["count"] == result["only_in_b"]["count"] == 0


@pytest.mark.parametrize("seed", range(6))
def test_extra_calls_on_both_sides_never_move_the_verdict(tmp_path, seed):
    generator, dtype = random.Random(seed), torch.bfloat16 if seed % 2 else torch.float32
    torch.manual_seed(seed)
    weights, start = torch.randn(60, 16, 16) / 4, torch.randn(8, 16)
    layer = generator.randrange(60)

    def run(label, dtype, factor):
        own = [(weight * (factor if index == layer else 1)).to(dtype) for index, weight in enumerate(weights)]
        hidden, aside, names = start.to(dtype), torch.randn(8, 16, dtype=dtype) * 3, []

        def forward(step):
            state, count = hidden, 0
            for index, weight in enumerate(own):
                # Where both had one at the same place, it would be a pair whose data differ.
                while index % 2 == (label == "a") and generator.random() < 0.4:
                    functional.linear(aside * generator.random(), weight)
                    count += 1
                names.append(f"Functional.linear.{count}.forward")
                state, count = functional.layer_norm(functional.linear(state, weight) * 0.1 + state, (16,)), count + 1

        return dump(tmp_path / label, forward), names[layer]

    (a, name_a), (b, name_b) = run("a", dtype, 1.02), run("b", torch.float32, 1)
    found = first(a, b)
    assert (found["cause"], found["name"], found["name_b"]) == ("weight", name_a, name_b)


def test_a_mapping_pairs_other_names(tmp_path):
    x = torch.randn(4, 4)
    a = dump(tmp_path / "a", lambda _: torch.special.expit(x))
    b = dump(tmp_path / "b", lambda _: torch.sigmoid(x))
    result = trainermon("compare", a, b)
    assert result.exit_code == 2 and "--mapping" in result.stderr
    (own,) = json.loads(entry_file(a).read_text())["data"]
    mapping = tmp_path / "names.yaml"
    mapping.write_text(f"{own.rsplit('.', 2)[0]}: Torch.sigmoid\n")
    assert first(a, b, "--mapping", mapping) is None
    for text, message in [
        ("a: [1, 2]", "'a' needs one name"),
        ("a: 0.10", "in quotes"),
        ("a: b\n c: d", "line 2"),
        ("TopLayer:\n  a:\N{NO-BREAK SPACE}b", "plain space after each colon"),
    ]:
        mapping.write_text(text, encoding="utf-8")
        result = trainermon("compare", a, b, "--mapping", mapping)
        assert result.exit_code == 2 and "names.yaml" in result.stderr and message in result.stderr


def test_renamed_and_wrapped_modules(tmp_path):
    class Projection(nn.Linear):
        pass

    model = scaled(Net())
    model.fc2.__class__ = Projection
    wrapper = nn.ModuleDict({"module": nn.ModuleDict({"body": model})})
    wrapper.loss = model.loss
    a, b = trained(tmp_path / "a", wrapper, level="L0"), trained(tmp_path / "b", Net(), level="L0")
    assert first(a, b)["cause"] == "input"
    (tmp_path / "names.yaml").write_text("body.fc2: fc2\n")
    found = first(a, b, "--mapping", tmp_path / "names.yaml")
    assert (found["name_b"], found["weight"]) == ("Module.fc2.Linear.forward.0", "module.body.fc2.weight")


@pytest.mark.parametrize("reentrant", [True, False])
def test_the_backward_of_a_recomputed_call_is_compared(tmp_path, reentrant):
    a = trained(tmp_path / "a", Net(lambda hidden: checkpoint(torch.tanh, hidden, use_reentrant=reentrant)))
    result = answer("compare", a, trained(tmp_path / "b", Net(torch.tanh)))
    assert result["first"] is None and result["only_in_b"]["names"] == []


def test_the_earliest_step_and_rank_come_first(tmp_path):
    sound, faulty = (entry_file(trained(tmp_path / name, m)).parent for name, m in (("s", Net()), ("f", scaled(Net()))))
    for step in range(3):
        for rank in range(2):
            shutil.copytree(faulty if (step, rank) > (1, 0) else sound, tmp_path / "a" / f"step{step}" / f"rank{rank}")
            shutil.copytree(sound, tmp_path / "b" / f"step{step + 1}" / f"rank{rank}")
    result = answer("compare", tmp_path / "a", tmp_path / "b")
    assert (result["first"]["step"], result["first"]["rank"]) == (1, 1)
    assert (result["only_in_a"]["steps"], result["only_in_b"]["steps"]) == ([0], [3])
    assert first(tmp_path / "a" / "step0", tmp_path / "b" / "step3") is None


def test_a_damaged_tensor_is_named_and_its_statistics_stand_in(tmp_path):
    a, b = trained(tmp_path / "a", scaled(Net()), task="tensor"), trained(tmp_path / "b", Net(), task="tensor")
    (damaged,) = a.rglob("Functional.linear.1.forward.input.1.pt")
    damaged.write_bytes(damaged.read_bytes()[:200])
    result = answer("compare", a, b)
    assert result["first"]["cause"] == "weight" and damaged.name in result["caveats"][0]


def test_names_stay_text(tmp_path):
    def written(name, high):
        value = {"type": "torch.Tensor", "dtype": "=1+1", "shape": [2], "Max": high, "Min": 0}
        (tmp_path / name).write_text(json.dumps({"data": {"=cmd|\x1b[2J.0.debug": value}}))
        return tmp_path / name

    a, b = written("a.json", 1), written("b.json", 2)
    (row,) = rows(a, b, tmp_path)
    assert row["NPU Name"].startswith("'=cmd") and row["NPU Dtype"] == "'=1+1" and row["Max diff"] == "-1.0"
    assert "\x1b" not in trainermon("compare", a, b).stdout


def test_time_grows_in_step_with_the_dump(tmp_path):
    def written(count, extra):
        data = {}
        for number in range(count):
            value = {"type": "torch.Tensor", "dtype": "torch.float32", "shape": [4], "Max": 1 + extra * 1e-7, "Min": 0}
            name = f"Torch.{'mul' if number % (5 + extra) else 'add'}.{number}.forward"
            data[name] = {"input_args": [value], "output": [value]}
        (tmp_path / f"{extra}.json").write_text(json.dumps({"data": data}))
        return tmp_path / f"{extra}.json"

    def seconds(count):
        paths, started = (written(count, 0), written(count, 1)), time.process_time()
        assert answer("compare", *paths)["compared"]["entries"] > count * 0.8
        return time.process_time() - started

    assert seconds(8000) < 24 * seconds(1000)
