"""Finding and reading dumps, through `load_dump`, `report` and `csv2tb`."""

import json
import os
import random
import shutil

import numpy as np
import pytest
import torch
from records.written_dumps import Net, answer, dump, entry_file, trained, trainermon
from records.written_runs import rank_directory, snapshot, table, write_launch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from dumps_to_tb import csv2tensorboard_by_step, load_dump
from monitor import InputError, TrainerMonWarning

HEALTHY = [
    *("dump-statistics-mix", "dump-statistics-mix-8.2.1", "dump-tensor-L1", "dump-md5", "dump-debug", "compare-b"),
    *(
        "upstream/gpu_dump",
        "upstream/mindspore_vs_pytorch/mindspore_data",
        "upstream/mindspore_vs_pytorch/pytorch_data",
    ),
]


def logarithm(hidden):
    return torch.log(hidden)


@pytest.fixture
def faulty(tmp_path):
    model = Net(torch.nn.Identity())
    model.between.forward = logarithm
    return trained(tmp_path / "dump", model, level="mix", task="tensor")


def rewrite(path, change):
    content = json.loads(path.read_text())
    path.write_text(json.dumps(change(content) or content))


@pytest.mark.parametrize("sample", HEALTHY)
def test_healthy_samples_are_read_whole_and_raise_nothing(samples, sample):
    result = trainermon("report", samples / sample)
    assert (result.exit_code, result.stderr) == (0, "") and "No incidents." in result.stdout
    stats = load_dump(samples / sample).stats()
    text = min((samples / sample).rglob("d*.json")).read_text()
    assert len(stats) == text.count('"Max"')
    assert sample == "dump-debug" or stats.source.notna().any()


def test_an_infinite_weight_in_msprobes_overflow_check(samples):
    (found,) = answer("report", samples / "dump-overflow-8.2.1")["incidents"]
    assert (found["name"], found["source"]) == ("Functional.linear.1.forward", "/srv/job/model.py:64")
    assert (found["evidence"]["cause"], found["evidence"]["slot"]) == ("weight", "input.1")


def test_msprobes_tensors_are_those_that_torch_loads(samples):
    found = load_dump(samples / "compare-a")
    directory = next((samples / "compare-a").rglob("dump_tensor_data"))
    for slot in ("input.0", "input.1", "output.0"):
        expected = torch.load(directory / f"Functional.linear.1.forward.{slot}.pt", weights_only=True)
        np.testing.assert_array_equal(found.tensor("Functional.linear.1.forward", slot), expected.detach().numpy())


def test_the_report_gives_the_call_its_module_and_its_line(faulty, tmp_path):
    before, file = snapshot(faulty), entry_file(faulty)
    line = logarithm.__code__.co_firstlineno + 1
    for path in (tmp_path, faulty, file.parent.parent, file.parent, file):
        (found,) = answer("report", path)["incidents"]
        assert (found["rule"], found["step"], found["rank"], found["phase"]) == ("non_finite", 0, 0, "forward")
        assert (found["name"], found["op"], found["source"]) == (
            "Torch.log.0.forward",
            "Torch.log",
            f"{__file__}:{line}",
        )
        assert found["evidence"]["module"] == "between"
    text = trainermon("report", faulty, "--html", tmp_path / "report.html").stdout
    for shown in (text, (tmp_path / "report.html").read_text()):
        assert all(part in shown for part in ("Torch.log.0.forward", "between", f"test_dumps.py:{line}"))
    assert snapshot(faulty) == before


def test_the_rank_and_step_that_began_it_are_named(faulty, tmp_path):
    def tensor(high):
        return {"type": "torch.Tensor", "dtype": "torch.float32", "shape": [2], "Max": high, "Min": high}

    received = {"Distributed.all_reduce.0.forward": {"input_args": [tensor(1)], "output": [tensor(float("nan"))]}}
    for step, rank in [(2, 0), (10, 0), (2, 1)]:
        (tmp_path / "job" / f"step{step}" / f"rank{rank}").mkdir(parents=True)
        (tmp_path / "job" / f"step{step}" / f"rank{rank}" / "dump.json").write_text(json.dumps({"data": received}))
    assert answer("report", tmp_path / "job")["incidents"][0]["phase"] == "reduce"
    for step, rank in [(2, 3), (10, 1)]:
        shutil.copytree(entry_file(faulty).parent, tmp_path / "job" / f"step{step}" / f"rank{rank}")
    (found,) = answer("report", tmp_path / "job")["incidents"]
    assert (found["step"], found["rank"], found["op"]) == (2, 3, "Torch.log")
    assert list(found["evidence"]["other_ranks"]) == ["0", "1"]
    assert (load_dump(tmp_path / "job").steps, load_dump(tmp_path / "job").ranks) == ([2, 10], [0, 1, 3])


@pytest.mark.parametrize("indent", [None, 1])
def test_a_cut_file_keeps_exactly_its_whole_entries(faulty, indent):
    file = entry_file(faulty)
    text = json.dumps(json.loads(file.read_text()), indent=1) if indent else file.read_text()
    names = list(json.loads(text)["data"])
    for whole in random.Random(0).sample(range(1, len(names)), 8):
        file.write_text(text[: text.index(f'"{names[whole]}"') + len(names[whole]) + 20] + "\0" * (whole % 2))
        with pytest.warns(TrainerMonWarning, match=rf"dump\.json is cut short.* The {whole} entries"):
            assert list(load_dump(faulty).stats().name.unique()) == names[:whole]


def test_damage_is_named_and_hides_nothing_else(faulty):
    file = entry_file(faulty)
    for rank, text in enumerate(["<html>", '{"data": {"loss": 1}}', "[" * 10**5, None], 1):
        (faulty / "step0" / f"rank{rank}").mkdir()
        if text:
            (faulty / "step0" / f"rank{rank}" / "dump.json").write_text(text)
    stacks = file.with_name("stack.json")
    stacks.write_text(stacks.read_text()[:-20])
    file.with_name("construct.json").write_text("[]")
    rewrite(file, lambda content: content.update(complete=False, gaps=["The disk budget was spent."]))
    result = trainermon("report", faulty, "--json")
    assert json.loads(result.stdout)["incidents"][0]["source"]
    for part in ("rank1", "rank2", "rank3", "rank4", "stack.json", "construct.json", "not complete", "disk budget"):
        assert part in result.stderr and part in " ".join(trainermon("report", faulty).stdout.split())
    assert trainermon("report", faulty / "step0" / "rank1").exit_code == 2


def test_any_json_in_any_place_is_read_or_refused(faulty, tmp_path):
    generator, file = random.Random(0), entry_file(faulty)
    text, sound = file.read_text(), shutil.copytree(faulty, tmp_path / "sound")
    strangers = [None, True, -1, 1e308, 10**400, "nan", "", [], {}, [[1]], {"type": "x"}, float("inf"), [-2, 0]]

    def spoilt(value):
        return {k: generator.choice(strangers) if generator.random() < 0.03 else item for k, item in value.items()}

    for _ in range(15):
        file.write_text(json.dumps(json.loads(text, object_hook=spoilt)))
        for command in (
            ["report"],
            ["compare", sound, "--csv", tmp_path / "rows.csv"],
            ["csv2tb", "-o", tmp_path / "e"],
        ):
            assert trainermon(command[0], faulty, *command[1:]).exit_code in (0, 1, 2)


def test_a_file_that_a_formatter_sorted_is_told(faulty):
    file = entry_file(faulty)
    file.write_text(json.dumps(json.loads(file.read_text()), sort_keys=True), encoding="utf-16")
    with pytest.warns(TrainerMonWarning, match="lists its entries by name"):
        load_dump(faulty).stats()


def test_megatrons_parents_and_old_stacks(faulty):
    expected, file = load_dump(faulty).stats(), entry_file(faulty)
    rewrite(
        file.with_name("construct.json"),
        lambda tree: {name: [parent, 0] for name, parent in tree.items()} | {"megatron_micro_step_number": 1},
    )
    rewrite(
        file.with_name("stack.json"), lambda old: {name: frames for names, frames in old.values() for name in names}
    )
    assert load_dump(faulty).stats().equals(expected) and expected.module.notna().any()


def test_a_tensor_file_cannot_lie_outside_the_dump(faulty, tmp_path):
    file, name = entry_file(faulty), "Torch.log.0.forward"
    torch.save(torch.ones(1), tmp_path / "secret.pt")
    (file.parent / "dump_tensor_data" / "link.pt").symlink_to(tmp_path / "secret.pt")
    for path in ("../../../../secret.pt", str(tmp_path / "secret.pt"), "link.pt"):
        rewrite(file, lambda content, path=path: content["data"][name]["output"][0].update(data_name=path))
        with pytest.raises(InputError, match="outside the dump"):
            load_dump(faulty).tensor(name, "output.0")


def test_the_newest_process_is_read(faulty):
    stale = shutil.copytree(entry_file(faulty).parent, faulty / "step0" / "proc1")
    (stale / "dump.json").write_text('{"data": {}}')
    os.utime(stale / "dump.json", (0, 0))
    result = trainermon("report", faulty)
    assert result.exit_code == 1 and "left out proc1" in result.stderr


def test_what_cannot_be_used_is_refused_with_the_fix(faulty, tmp_path):
    structure = trained(tmp_path / "structure", Net(), task="structure", level="mix")
    newer = shutil.copytree(faulty, tmp_path / "newer")
    rewrite(entry_file(newer), lambda content: content.update(format_version=2))
    for arguments, message in [
        (("report", newer), "Upgrade trainermon"),
        (("compare", faulty, newer), "Upgrade trainermon"),
        (("report", structure), "no statistics"),
        (("report", tmp_path), "holds 3 dumps"),
        (("report", faulty, "--replay"), "--replay is for"),
        (("diff", faulty, faulty), "trainermon compare"),
        (("compare", faulty, tmp_path / "nowhere"), "does not exist"),
        (("compare", faulty, faulty, "--csv", tmp_path / "no" / "such.csv"), "Cannot write"),
        (("compare", faulty, faulty, "--rtol", "-1"), "--rtol must be"),
        (("csv2tb", faulty, "-o", entry_file(faulty).parent), "part of the dump"),
    ]:
        result = trainermon(*arguments)
        assert (result.exit_code, result.stdout) == (2, "") and message in result.stderr, arguments
    for call, message in [
        (lambda found: found.stats(step=3), "no step 3"),
        (lambda found: found.tensor("Torch.log.0.forward", "output"), "Did you mean 'output.0'"),
    ]:
        with pytest.raises(InputError, match=message):
            call(load_dump(faulty))


def test_a_run_with_a_dump_inside_stays_a_run(faulty, tmp_path):
    directory = write_launch(rank_directory(tmp_path / "run", 0), [table("grad_reduced", 0, ["w"], norm=1.0)])
    shutil.copytree(faulty, directory / "dumps")
    for path in (tmp_path / "run", directory):
        assert answer("report", path)["incidents"] == [] and answer("diff", path, path)["first"] is None
        assert (csv2tensorboard_by_step(path, output_dirpath=tmp_path / "events") / "rank0" / "grad_reduced").is_dir()
    assert answer("report", directory / "dumps")["incidents"]


def test_tensorboard_loads_scalars_histograms_and_text(tmp_path):
    values = torch.tensor([-3.0, -0.5, 0.0, 0.0, 2.0, 40.0])
    path = dump(tmp_path / "dump", lambda step: torch.log(values * (step + 1)), task="tensor", steps=2)
    before = snapshot(path)
    for _ in range(2):
        target = csv2tensorboard_by_step(path)
    events = EventAccumulator(str(target / "rank0" / "dump"), {"histograms": 0, "tensors": 0}).Reload()
    tag = "vp0:Torch.log.0.forward.input.0"
    assert [(one.step, one.value) for one in events.Scalars(f"{tag}/max")] == [(0, 40), (1, 80)]
    assert [one.value for one in events.Scalars("vp0:Torch.log.0.forward.output.0/nans")] == [2, 2]
    histogram = events.Histograms(f"dump/{tag}")[0].histogram_value
    assert (histogram.min, histogram.max, histogram.num) == pytest.approx((-3, 40, 6))
    buckets = zip(histogram.bucket_limit, histogram.bucket, strict=True)
    assert sum(count for limit, count in buckets if limit < 1) == 4
    texts = {name: events.Tensors(name)[0].tensor_proto.string_val[0].decode() for name in ("calls", "incidents")}
    assert all("Torch.log.0.forward" in text for text in texts.values()) and "test_dumps.py:" in texts["calls"]
    assert snapshot(path) == before
