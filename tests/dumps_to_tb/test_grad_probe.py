import csv
import json
import shutil

import numpy as np
import pytest
import torch
from records.written_dumps import Net, answer, trainermon
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from monitor import PrecisionDebugger


def probed(path, level="L2", change=None, wrap=lambda model: model):
    """Three steps. `change` is applied to one gradient from the second on. Returns that gradient in each step."""
    model = Net()
    model.add_module("a/b%41", model.fc2)
    del model.fc2
    model.__dict__["fc2"] = layer = model.get_submodule("a/b%41")
    debugger = PrecisionDebugger({"task": "grad_probe", "dump_path": path, "grad_probe": {"grad_level": level}})
    debugger.monitor(wrapped := wrap(model))
    optimizer, gradients = torch.optim.SGD(wrapped.parameters(), 0.1), []
    for step in range(3):
        optimizer.zero_grad()
        model.loss().backward()
        if change and step:
            layer.weight.grad = change(layer.weight.grad)
        gradients.append(layer.weight.grad.clone())
        optimizer.step()
    return gradients


@pytest.mark.parametrize("level", ["L0", "L1", "L2"])
def test_the_first_gradient_that_differs_is_named(tmp_path, level):
    probed(tmp_path / "a", level)
    probed(tmp_path / "same", level, wrap=lambda model: torch.nn.ModuleDict({"module": model}))
    probed(tmp_path / "b", level, lambda gradient: gradient * 1.001)
    assert answer("diff", tmp_path / "a", tmp_path / "same")["first"] is None
    found = answer("diff", tmp_path / "a", tmp_path / "b")["first"]
    assert (found["step"], found["kind"], found["name"]) == (1, "grad_probe", "a/b%41.weight")
    assert answer("diff", tmp_path / "a", tmp_path / "b", "--rtol", 0.01)["first"] is None
    assert answer("diff", tmp_path / "a", tmp_path / "b", "--ignore", "a/*")["first"]["step"] == 2


def test_directions_show_what_the_statistics_do_not(tmp_path):
    a, b = probed(tmp_path / "a"), probed(tmp_path / "b", change=lambda gradient: gradient.t().contiguous())
    result = answer("diff", tmp_path / "a", tmp_path / "b")
    share = ((a[1] > 0) == (b[1] > 0)).double().mean().item()
    assert (result["first"]["step"], result["first"]["op"], result["first"]["a"]) == (1, "direction", share)
    total = sum(parameter.numel() for parameter in Net().parameters())
    assert [one["agreement"] for one in result["direction"][:2]] == pytest.approx([1, 1 - (1 - share) * 1024 / total])
    assert f"{share:.4f}  a/b%41.weight" in trainermon("diff", tmp_path / "a", tmp_path / "b").stdout


def test_msprobes_output_with_a_damaged_step_and_a_flipped_sign(samples, tmp_path):
    copy = shutil.copytree(samples / "grad-probe" / "dump", tmp_path / "copy", copy_function=shutil.copyfile)
    assert answer("diff", samples / "grad-probe", copy)["first"] is None
    summary, signs = copy / "rank0" / "grad_summary_0.csv", copy / "rank0" / "step2" / "fc2.bias.npy"
    summary.write_bytes(summary.read_bytes().replace(b"0.1441640406847", b"high"))
    np.save(signs, ~np.load(signs))
    result = answer("diff", samples / "grad-probe", copy)
    assert (result["first"]["step"], result["first"]["name"], result["first"]["a"]) == (2, "fc2.bias", 0)
    assert "grad_summary_0.csv, line 3: 'high'" in result["not_compared"]["step 0, rank 0"]


def test_a_summary_that_a_spreadsheet_saved_reads_the_same(tmp_path):
    probed(tmp_path / "a")
    copy = shutil.copytree(tmp_path / "a", tmp_path / "b")
    for path in copy.rglob("*.csv"):
        rows = list(csv.reader(path.read_text(encoding="utf-8-sig").splitlines()))
        rows[1:] = [[row[0], *(cell.replace(".", ",") for cell in row[1:])] for row in rows[1:]]
        with path.open("w", encoding="utf-16", newline="") as file:
            csv.writer(file, delimiter=";").writerows([["Gradients"], *rows])
    result = answer("diff", tmp_path / "a", copy, "--rtol", 0)
    assert result["first"] is None and result["compared"]["rows"] == 24 and not result["not_compared"]


def test_what_cannot_be_compared_is_refused(tmp_path):
    probed(tmp_path / "a")
    newer = shutil.copytree(tmp_path / "a", tmp_path / "newer")
    next(newer.rglob("grad_probe.json")).write_text(json.dumps({"format_version": 2}))
    for arguments, message in [
        (("diff", tmp_path / "a"), "second directory"),
        (("diff", tmp_path / "a", newer), "Upgrade trainermon"),
        (("report", tmp_path / "a"), "trainermon diff"),
        (("compare", tmp_path / "a", tmp_path / "a"), "trainermon diff"),
    ]:
        result = trainermon(*arguments)
        assert result.exit_code == 2 and message in result.stderr


def test_tensorboard_loads_scalars_histograms_and_text(tmp_path):
    gradients = probed(tmp_path / "a")
    assert trainermon("csv2tb", tmp_path / "a", "-o", tmp_path / "events").exit_code == 0
    events = EventAccumulator(str(tmp_path / "events" / "rank0" / "grad_probe"), {"histograms": 0}).Reload()
    norms = [one.value for one in events.Scalars("vp0:a/b%41.weight/norm")]
    assert norms == pytest.approx([gradient.norm().item() for gradient in gradients], rel=1e-5)
    histogram = events.Histograms("grad_probe/vp0:a/b%41.weight")[2].histogram_value
    assert histogram.bucket == [(gradients[2] <= 0).sum().item(), (gradients[2] > 0).sum().item()]
    assert histogram.bucket_limit == pytest.approx([0, gradients[2].max().item()])
    assert b"fc1.weight  [32, 8]" in events.Tensors("parameters")[0].tensor_proto.string_val[0]


def test_csv2tb_takes_either_kind_from_a_dump_path_that_holds_both(tmp_path):
    probed(tmp_path / "a")
    debugger, model = PrecisionDebugger(task="statistics", dump_path=tmp_path / "a"), Net()
    debugger.start(model)
    model.loss()
    debugger.stop()
    debugger.step()
    for kinds in (["dump"], ["grad_probe"], ["dump", "grad_probe"]):
        output = tmp_path / "-".join(kinds)
        assert trainermon("csv2tb", tmp_path / "a", "-o", output, *(f"--kind={kind}" for kind in kinds)).exit_code == 0
        assert sorted(path.name for path in (output / "rank0").iterdir()) == kinds
    result = trainermon("csv2tb", tmp_path / "a", "-k", "dumb")
    assert result.exit_code == 2 and "Its kinds: dump, grad_probe." in result.stderr
