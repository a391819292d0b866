"""The dump routes of a real TensorBoard, on real dumps. `report`, `compare`, `json` and NumPy say what to expect."""

import json
import shutil

import numpy as np
import pytest
import torch
from records.written_dumps import Net, answer, as_msprobe_records, dump, entry_file, trained, transformer
from support.dumps import Files

from monitor import PrecisionDebugger

pytestmark = pytest.mark.slow


@pytest.fixture
def here(board, request):
    return board.logdir / f"dumps-{request.node.name.replace('[', '-').rstrip(']')}"


@pytest.fixture
def ask(board, here):
    def get(route, status=200, **parameters):
        return board.get(route, status, **{"dump": here.name} | parameters)

    return get


def walk(ask, parent=None, **place):
    """Every row, by small pages."""
    rows, total = [], 1
    while len(rows) < total:
        page = ask("dump_calls", start=len(rows), count=7, **place, **({"parent": parent} if parent else {}))
        rows, total = rows + page["rows"], page["total"]
    for row in rows:
        yield parent, row
        if row["children"]:
            yield from walk(ask, row["name"], **place)


def logarithm(hidden):
    unwritten = torch.empty(4096).view(64, 64)
    mask = torch.zeros(32).masked_fill(torch.arange(32) > 20, -torch.inf)
    return torch.log(hidden + unwritten.zero_().sum() * (hidden + mask).softmax(-1))


def test_the_tree_holds_every_call_under_its_module(ask, here):
    model = transformer("gpt2")
    files = Files(trained(here, model, level="mix", optimizer=torch.optim.SGD(model.parameters(), lr=0.1)))
    rows = list(walk(ask))
    assert {row["name"]: parent for parent, row in rows if row["position"] is not None} == {
        name: files.parents[name] for name in files.data
    }
    assert [row["name"] for _, row in rows if row["position"] is None] == ["optimizer"]
    assert ask("dump_verdict")["incidents"] == [] and ask("dump")["entries"] == len(files.data)

    name = "Torch.addmm.1.forward"
    call = ask("dump_call", call=name)["call"]
    assert call["ancestors"][-1] == files.parents[name] and call["related"][0]["name"] == "Torch.addmm.1.backward"
    assert len(call["stack"]) == len(files.frames[name]) and "addmm" in call["code"]
    assert call["slots"][2]["tensor"]["weight"] == "transformer.h.0.attn.c_proj.weight"
    assert call["slots"][-1]["tensor"]["norm"] == files[name]["output"][0]["Norm"]

    found = ask("dump_calls", show="all", search="H.1.MLP addmm backward")["rows"]
    assert [row["name"] for row in found] == ["Torch.addmm.7.backward", "Torch.addmm.6.backward"]
    by_path = ask("dump_call", call="Module.h.1.mlp.*.backward")["call"]
    assert by_path["name"] == "Module.transformer.h.1.mlp.GPT2MLP.backward.0"
    assert ask("dump_call", call="Torch.nothing.0.forward") == {"call": None}


def minified(path):
    entry_file(path).write_text(json.dumps(json.loads(entry_file(path).read_text())))


def from_windows(path):
    entry_file(path).write_text(entry_file(as_msprobe_records(path)).read_text(), "utf-8-sig", newline="\r\n")


@pytest.mark.parametrize("rewrite", [str, as_msprobe_records, minified, from_windows])
def test_the_verdict_is_that_of_report_and_passes_over_masks(ask, here, rewrite):
    rewrite(trained(here, Net(logarithm), level="mix"))
    (incident,) = ask("dump_verdict")["incidents"]
    assert "torch.log(" in incident.pop("code")
    assert [incident] == answer("report", here)["incidents"]
    assert incident["name"] == ask("dump")["origin"] == "Torch.log.0.forward"
    holding = {row["name"]: row["holds"] for row in ask("dump_calls", show="non_finite")["rows"]}
    assert holding["Tensor.masked_fill.0.forward"] == "-Inf" and holding["Torch.log.0.forward"] == "NaN"
    assert "Functional.gelu.0.forward" not in holding


def test_a_cache_that_is_cleared_while_a_dump_is_open_is_made_again(ask, here, cache_directory):
    minified(trained(here, Net(), level="mix"))
    before = set(cache_directory.iterdir())
    rows = ask("dump_calls")["rows"]
    (own,) = set(cache_directory.iterdir()) - before
    shutil.rmtree(own)
    assert ask("dump_compare", other=here.name)["refusal"] is None
    assert ask("dump_calls")["rows"] == rows


def test_garbage_in_unwritten_memory_is_no_origin(ask, here):
    """msprobe takes the statistics of `torch.empty`, and a cast of what lay there may overflow."""
    as_msprobe_records(dump(here, lambda _: torch.log(torch.empty(6).view(2, 3).half().fill_(-1))))
    content = json.loads(entry_file(here).read_text())
    empty, view, half, fill, _ = content["data"].values()
    for value in (empty["output"], view["input_args"], view["output"], half["input_args"]):
        value[0] |= {"Max": 3e30, "Min": 0.0, "Mean": 5e29, "Norm": 3e30}
    for value in (half["output"], fill["input_args"]):
        value[0] |= {"Max": np.inf, "Min": 0.0, "Mean": np.inf, "Norm": np.inf}
    entry_file(here).write_text(json.dumps(content, indent=1))
    assert ask("dump")["origin"] == "Torch.log.0.forward"


def test_the_earliest_step_and_rank_are_blamed_and_damage_hides_nothing(ask, here):
    dump(here, lambda step: torch.log(torch.ones(3) - step).exp(), steps=3)
    for step in here.iterdir():
        (own,) = step.iterdir()
        own.rename(step / "rank1")
    for step in range(3):
        shutil.copytree(here / "step0/rank1", here / f"step{step}/rank0")
    (here / "step0/rank0/dump.json").write_text("<html>")
    cut = here / "step1/rank0/dump.json"
    cut.write_text(cut.read_text().partition('"Tensor.exp.0.forward": ')[0] + '"Tensor.exp.0.forward": {"in')
    (here / "step1/rank1/stack.json").write_text("{")

    verdict = ask("dump_verdict")
    assert verdict["incidents"] == [one | {"code": ""} for one in answer("report", here)["incidents"]]
    assert verdict["damage_count"] >= 3
    assert "dump.json" in ask("dump", step=0, rank=0)["error"] and ask("dump", step=0, rank=1)["entries"] == 4
    assert "cut short" in ask("dump", step=1, rank=0)["caveats"][0] and len(list(walk(ask, step=1, rank=0))) == 3
    assert [ask("dump", step=70, rank=9)[key] for key in ("steps", "ranks", "step", "rank")] == [
        [0, 1, 2],
        [0, 1],
        2,
        1,
    ]


def test_a_tree_that_runs_in_a_circle_still_lists_its_calls(ask, here):
    names = list(Files(dump(here, lambda _: torch.ones(2).exp().sin())).data)
    entry_file(here).with_name("construct.json").write_text(json.dumps(dict(zip(names, names[::-1], strict=True))))
    assert [row["name"] for _, row in walk(ask)] == names


def test_a_dump_is_followed_while_it_is_written(ask, here):
    debugger = PrecisionDebugger(task="statistics", level="L1", dump_path=here)
    debugger.start()
    values = torch.ones(3).neg()
    before = ask("dump")
    assert before["entries"] == 2 and "not complete" in before["caveats"][0] and not ask("dump_verdict")["incidents"]
    values.sqrt()
    debugger.stop()
    after = ask("dump")
    assert (after["entries"], after["caveats"]) == (3, []) and after["revision"] != before["revision"]
    assert ask("dump_verdict")["incidents"][0]["name"] == ask("dump_calls")["rows"][-1]["name"]


@pytest.mark.parametrize("shape", [(), (70,), (3, 50, 40), (4100, 4100)], ids=lambda shape: f"{len(shape)}d")
def test_histogram_and_slice_equal_numpy(ask, here, shape):
    """The largest is mapped, and read in another process."""
    tensor = torch.randn(shape, generator=torch.Generator().manual_seed(0)).bfloat16()
    if shape:
        tensor.view(-1)[-3:] = torch.tensor([torch.nan, torch.inf, 0.0])
    values = tensor.float().numpy().astype(np.float64)
    dump(here, lambda _: tensor.clone(), task="tensor", data_mode=["output"])
    found = ask("dump_tensor", call="Tensor.clone.0.forward", slot="output.0")
    finite = values[np.isfinite(values)]
    edges, counts = found["by_value"].values()
    assert (edges[0], edges[-1]) == (finite.min(), finite.max()) and counts == np.histogram(finite, edges)[0].tolist()
    exponent, counts = found["by_magnitude"].values()
    assert counts == np.histogram(np.abs(finite), 2.0 ** np.arange(exponent, exponent + len(counts) + 1))[0].tolist()
    assert found["counts"] == {"NaN": bool(shape), "Inf": bool(shape), "-Inf": 0, "zero": np.sum(values == 0)}
    assert found["first_non_finite"] == (np.argwhere(np.isnan(values))[0].tolist() if shape else None)
    assert not shape or "NaN" in [cell for row in found["values"] for cell in row]

    corner = [1] * len(shape)
    found = ask("dump_tensor", call="Tensor.clone.0.forward", slot="output.0", at=",".join(map(str, corner)))
    expected = values[(*corner[:-2], *(slice(1, 33) for _ in corner[-2:]))]
    np.testing.assert_array_equal(np.array(found["values"], dtype=float), np.atleast_2d(expected))


def test_tensors_of_every_kind_open(ask, here):
    tensors = [
        torch.tensor([True, False, True]),
        torch.arange(300).view(10, 30).t(),
        torch.tensor([2**62, -(2**62)]),
        torch.tensor([3 + 4j]),
        torch.tensor([-1.7e308, 5e-324, 1.7e308], dtype=torch.float64),
        torch.full((2, 2), torch.nan),
    ]
    dump(here, lambda _: [tensor.clone() for tensor in tensors], task="tensor")
    found = [ask("dump_tensor", call=f"Tensor.clone.{n}.forward", slot="input.0") for n in range(len(tensors))]
    assert [sum(one["by_value"]["counts"]) for one in found] == [3, 300, 2, 1, 3, 0]
    assert found[0]["by_value"] == {"edges": [-0.5, 0.5, 1.5], "counts": [1, 2]}
    assert found[1]["values"] == tensors[1].tolist() and found[2]["values"][0][0] == str(2**62)


def test_nothing_outside_the_log_directory_is_read(ask, here, tmp_path):
    outside = trained(tmp_path / "secret", Net(), level="mix", task="tensor")
    theirs = entry_file(outside).parent
    shutil.copytree(theirs, here / "step0/rank0")
    for name in ("stack.json", "dump_tensor_data/Functional.linear.0.forward.input.0.pt"):
        (here / "step0/rank0" / name).unlink()
        (here / "step0/rank0" / name).symlink_to(theirs / name)
    own = here / "step0/rank0/dump.json"
    stored = "Functional.linear.0.forward.input.1.pt"
    own.write_text(own.read_text().replace(stored, str(theirs / "dump_tensor_data" / stored)))
    (here / "step0/rank1").symlink_to(theirs)
    (here / "step1/rank0").mkdir(parents=True)
    (here / "step1/rank0/dump.json").symlink_to(theirs / "dump.json")
    (here / "linked").symlink_to(outside)

    assert ask("dump")["ranks"] == [0] and "leads out" in ask("dump", step=1)["error"]
    call = "Functional.linear.0.forward"
    assert ask("dump_call", call=call)["call"]["stack"] == []
    for slot in ("input.0", "input.1"):
        assert "outside the dump" in ask("dump_tensor", call=call, slot=slot)["damage"]
    assert ask("dump_tensor", call=call, slot="input.2")["damage"] is None
    assert "leads out" in ask("dump_compare", step=1, other=here.name, other_step=0)["refusal"]
    for name in (f"{here.name}/linked", str(outside), "../secret"):
        assert "There is no dump" in ask("dump", 400, dump=name)["error"]


def test_a_bad_parameter_gets_its_reason(ask, here):
    dump(here, lambda _: torch.ones(2, 2), task="tensor")
    tensor = {"call": "Torch.ones.0.forward", "slot": "output.0"}
    for route, parameters, reason in [
        ("dump", {"step": "-1"}, "whole number"),
        ("dump_calls", {"step": 4}, "has no step 4 of rank 0"),
        ("dump_calls", {"parent": "Module.x"}, "has no call 'Module.x'"),
        ("dump_calls", {"count": 10**6}, "at most 1000"),
        ("dump_calls", {"show": "some"}, "must be one of"),
        ("dump_call", {}, "'call' is missing"),
        ("dump_tensor", tensor | {"slot": "input.0"}, "no stored tensor"),
        ("dump_tensor", tensor | {"at": "0,2"}, "outside the tensor"),
        ("dump_tensor", tensor | {"at": "a"}, "for each axis"),
        ("dump_compare", {"other": "nowhere"}, "There is no dump 'nowhere'"),
    ]:
        assert reason in ask(route, 400, **parameters)["error"]


def test_two_dumps_part_where_compare_says(ask, here):
    changed = Net(torch.clone)
    changed.fc2.weight.data *= 1.01
    trained(here / "a", changed, level="mix", task="tensor", steps=2)
    trained(here / "b", Net(), level="mix", task="tensor", steps=2)
    sides = {"dump": f"{here.name}/a", "other": f"{here.name}/b"}
    found = ask("dump_compare", **sides, count=1000)
    assert found["first"] == answer("compare", here / "a", here / "b")["first"]
    for side in "ab":
        assert sorted(row[side] for row in found["rows"] if row[side]) == sorted(Files(here / side).data)
    first = found["rows"][found["first_index"]]
    assert (first["a"], first["status"]) == ("Functional.linear.1.forward", "first")
    assert {row["status"] for row in found["rows"][: first["index"]]} == {"equal", "only_a"}
    weight = next(pair for pair in first["tensors"] if pair["a"] == "input.1")
    assert weight["is_blamed"] and weight["relative"] == pytest.approx(0.01 / 1.01, rel=1e-3)

    steps = ask("dump_compare", dump=sides["other"], other=sides["other"], step=0, other_step=1)
    assert steps["places"] == [{"step": 0, "rank": 0}, {"step": 1, "rank": 0}] and steps["first"] is None
    shutil.rmtree(here / "a")
    shutil.copytree(here / "b", here / "a")
    assert ask("dump_compare", **sides, fresh=1)["first"] is None


def test_every_sample_of_msprobe_opens(samples_board, samples):
    files = sorted({file.parent: file for file in samples.rglob("*.json") if file.stem in ("dump", "debug")}.values())
    for file in files:
        is_nested = file.parents[1].name.startswith("step")
        place = {"step": int(file.parents[1].name[4:]) if is_nested else 0}
        place["dump"] = file.parents[2 * is_nested].relative_to(samples).as_posix()
        rows = samples_board.get("dump_calls", **place, show="all", count=1000)["rows"]
        assert [row["name"] for row in rows] == list(json.loads(file.read_text())["data"])[:1000]
        call = samples_board.get("dump_call", **place, call=rows[-1]["name"])["call"]
        assert any(slot["tensor"] for slot in call["slots"])
        incidents = samples_board.get("dump_verdict", **place)["incidents"]
        assert bool(incidents) == ("overflow" in place["dump"])
    assert len(files) > 10
