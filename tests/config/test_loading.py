import json
import subprocess
import sys

import pytest
from support.models import mlp, sgd
from torch import nn

from monitor import InputError, PrecisionDebugger, TrainerMon
from monitor.config import load_settings


def stored_config(tmp_path, monkeypatch, source, model=None):
    monkeypatch.setenv("MONITOR_OUTPUT_DIR", str(tmp_path / "from environment"))
    TrainerMon(source).monitor(model or mlp()).close()
    (path,) = tmp_path.glob("from environment/*/run.json")
    return json.loads(path.read_text())["config"]


JSON = '{"eps": 1e-6, "ops": ["norm", "max"], "targets": {"0": {}}, "collect_times": 1e3, "xy_distribution": true}'
YAML = "# notes\neps: 1e-6\nops:\n  - norm\n  - max\ntargets:\n  0: {}\ncollect_times: 1e3\nxy_distribution: true\n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(("name", "text"), [("c.json", JSON), ("c.YAML", YAML), ("c.txt", JSON), ("c", YAML)])
def test_a_file_as_people_save_it(tmp_path, monkeypatch, name, text, encoding):
    (tmp_path / name).write_text(text, encoding, newline="\r\n")
    assert stored_config(tmp_path, monkeypatch, tmp_path / name) == json.loads(JSON)


def test_yaml_numbers_mean_what_they_look_like(tmp_path):
    text = "start_step: 010\nrun_id: 0819\ncollect_times: 1_000\neps: 2.5e-3\ntargets: [1:2, 1:2.5]"
    (tmp_path / "c.yaml").write_text(text)
    assert load_settings(tmp_path / "c.yaml").model_dump(exclude_unset=True) == {
        "start_step": 10,
        "run_id": "0819",
        "collect_times": 1000,
        "eps": 0.0025,
        "targets": {"1:2": None, "1:2.5": None},
    }


def test_a_value_of_several_types_is_named_once_by_its_own_place():
    with pytest.raises(InputError, match=r"^config: grad_probe.bounds\[1\]: should be a valid number[^\n]*quotes\.$"):
        PrecisionDebugger({"grad_probe": {"bounds": [0, "0.5"]}})


@pytest.mark.parametrize(
    ("config", "said"),
    [
        ({"xy_distributon": True}, "unknown key 'xy_distributon'. Did you mean 'xy_distribution'"),
        ({"l2_targets": {"linear_hooks": []}}, "'l2_targets.linear_hooks'. Did you mean 'linear_hook'"),
        ({"cc_distribution": {"enabled": True}}, "Did you mean 'enable'"),
        ({"cc_distribution": {"cc_codeline": ["train.py[12"]}}, "no regular expression"),
        ({"alert": {"rules": [{"rule_name": "AnomalyNaN"}]}}, r"alert.rules\[0\].rule_name.*Did you mean 'AnomalyNan'"),
        ({"alert": {"rules": [{"rule_name": "AnomalyNan", "args": {"treshold": 1}}]}}, "Did you mean 'threshold'"),
        ({"ops": ["norm", "nan"]}, r"ops\[1\].*Did you mean 'nans'"),
        ({"format": "tensorbord"}, "Did you mean 'tensorboard'"),
        ({"wg_distribution": "true"}, "wg_distribution.*boolean, not 'true'. Write true or false"),
        ({"step_interval": "5"}, "step_interval.*integer.*without quotes"),
        ({"step_interval": 0}, "step_interval.*greater than or equal to 1"),
        ({"start_step": True}, "start_step.*integer"),
        ({"ndigits": 21}, "ndigits.*20"),
        ({"module_ranks": 0}, "module_ranks.*square brackets"),
        ({"append_output": ["Dec03_21-34-40"]}, "two time stamps"),
        ({"append_output": ["2024-12-03", "Dec03_21-34-40"]}, "'2024-12-03' is not a time stamp"),
        ({"targets": {"fc": 1}}, "targets.fc"),
        ({"targets": ["fc", 0.1]}, "targets: expected names, not 0.1. Put each in quotes"),
        ({"ops": None}, "ops.*not None. Give it a value, or leave it out"),
        ({3: True}, "3"),
        (["norm"], "expected keys with values"),
    ],
)
def test_a_mistake_is_named_with_its_fix(config, said):
    with pytest.raises(InputError, match=said):
        TrainerMon(config)


ALIASES = "a: &a [1, 1, 1, 1, 1, 1, 1, 1]\n" + "".join(
    f"{new}: &{new} [{', '.join(['*' + old] * 8)}]\n" for old, new in zip("abcdefghijk", "bcdefghijkl", strict=True)
)


@pytest.mark.parametrize(
    ("name", "content", "said"),
    [
        ("c.json", b'{\n"eps": 1,\n}', "line [23].*trailing commas"),
        ("c.json", b"", "line 1"),
        ("c.json", b'{"eps": 1, "eps": 2}', "'eps' is given twice"),
        ("c.yaml", b"eps: 1\neps: 2", "line 2: the key 'eps' is given twice"),
        ("c.yaml", b"ops:\n\t- norm", "line 2"),
        ("c.yaml", b"eps:\xc2\xa01\nndigits: 3", r"Line 1 has the character U\+00A0"),
        ("c.yaml", b"eps: !!python/name:os.getcwd", "line 1"),
        ("c.yaml", b"eps: 1\nrun_id: caf\xe9", "line 2 is not valid UTF-8"),
        ("c.yaml", b"just words", "expected keys with values"),
        pytest.param("c.yaml", ALIASES.encode(), "may hold 200000 values", id="aliases"),
        pytest.param("c.yaml", b"ops: " + b"[" * 100_000, "nested at most", id="deep yaml"),
        pytest.param("c.json", b"[" * 100_000, "nested at most", id="deep json"),
        pytest.param("c.json", b" " * 5_000_000, "at most 4 MiB", id="large"),
    ],
)
def test_a_bad_file_is_named_with_the_place(tmp_path, name, content, said):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=f"{name}.*{said}"):
        TrainerMon(config_file_path=str(tmp_path / name))


def test_a_missing_file(tmp_path):
    with pytest.raises(InputError, match=r"absent\.json: No such file"):
        TrainerMon(tmp_path / "absent.json")


@pytest.mark.parametrize(
    ("config", "said"),
    [
        ({"targets": {"encodr": {}}}, "targets: 'encodr' matches no module. Did you mean 'encoder'"),
        ({"targets": {"1:encoder": {}}}, "Did you mean '0:encoder'"),
        ({"l2_targets": {"attention_hook": ["0:encoder.attn"]}}, "l2_targets.attention_hook"),
    ],
)
def test_a_target_that_matches_nothing_fails_before_anything_is_touched(tmp_path, config, said):
    model = nn.ModuleDict({"encoder": nn.Linear(2, 2)})
    with pytest.raises(InputError, match=said):
        TrainerMon({"output_dir": tmp_path / "out", **config}).monitor(model)
    assert not model._forward_hooks
    assert not (tmp_path / "out").exists()


def test_wrong_arguments(tmp_path):
    model, config = mlp(), {"output_dir": tmp_path}
    for arguments, options, said in [
        ((sgd(model), model), {}, "torch.nn.Module.*not a SGD"),
        ((model, "adam"), {}, "torch.optim.Optimizer, not a str"),
        ((model,), {"scaler": 1024.0}, "GradScaler"),
        ((model,), {"grad_acc_steps": 0}, "grad_acc_steps"),
        ((model,), {"start_iteration": 1.5}, "start_iteration"),
    ]:
        with pytest.raises(InputError, match=said):
            TrainerMon(config).monitor(*arguments, **options)
    with TrainerMon(config).monitor(model) as monitor, pytest.raises(InputError, match="attached before"):
        monitor.monitor(model)


def test_an_unusable_output_directory(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match=r"Cannot write to the output directory .*file.*output_dir"):
        TrainerMon({"output_dir": tmp_path / "file"}).monitor(mlp())


@pytest.mark.parametrize("sample", ["monitor-8.2.1", "monitor-26.2"])
def test_msprobes_own_configs_load_and_every_key_has_an_effect(samples, sample, recwarn):
    TrainerMon(samples / sample / "monitor_config.json")
    assert not recwarn.list


@pytest.mark.slow
def test_importing_loads_no_framework():
    script = (
        "import sys, monitor, dumps_to_tb, tb_plugin.plugin; monitor.TrainerMon();"
        "assert not {'torch', 'numba', 'mindspore'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True, timeout=120)
