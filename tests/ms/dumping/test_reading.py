"""`report`, csv2tb and the plugin, on MindSpore's dumps."""

import mindspore as ms
import numpy as np
import pytest
from mindspore import mint, nn, ops
from support.board import tensorboard
from support.ms_dumps import Mlp, backward, incidents_in, randn
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from dumps_to_tb import csv2tensorboard_by_step


class SpoilsItsGradient(nn.Cell):
    def construct(self, x):
        return x * 1

    def bprop(self, x, out, gradient):
        return (gradient / 0,)


def masked(h):
    mask = ops.triu(ops.full((5, 4), float("-inf")), 1)
    wide = ops.StridedSlice()(ops.Concat(0)([mask, mask]), (0, 0), (5, 4), (1, 1))
    return ops.softmax(mint.add(h, ops.stop_gradient(wide)).masked_fill(ops.arange(4) > 2, float("-inf")))


def dump(dumping, act, level="mix", task="statistics", x=None):
    model = Mlp(act)
    with dumping.step(model, task, level):
        backward(model, randn(5, 3) if x is None else x)
    return dumping.root


@pytest.mark.parametrize(
    ("act", "level", "name", "phase"),
    [
        (lambda h: ops.log(masked(h) - 1), "mix", "Functional.log.0.forward", "forward"),
        (lambda h: ops.Sqrt()(h - 9), "L1", "Primitive.Sqrt.Sqrt.0.forward", "forward"),
        (lambda h: (h * 1e9).astype(ms.float16).astype(ms.float32), "mix", "Tensor.astype.0.forward", "forward"),
        (lambda h: mint.sqrt(h * 0), "mix", "Mint.sqrt.0.backward", "backward"),
        (SpoilsItsGradient(), "mix", "Tensor.__truediv__.0.forward", "backward"),
        (SpoilsItsGradient(), "L0", "Cell.act.SpoilsItsGradient.backward.0", "backward"),
    ],
)
def test_report_names_the_origin(dumping, act, level, name, phase):
    (incident,) = incidents_in(dump(dumping, act, level))
    assert (incident["name"], incident["phase"]) == (name, phase)
    assert incident["source"].rpartition(":")[0].endswith(("test_reading.py", "ms_dumps.py"))


def test_report_tells_bad_data_and_is_silent_on_masks(dumping):
    assert incidents_in(dump(dumping, masked)) == []
    (incident,) = incidents_in(dump(dumping, masked, x=randn(5, 3) * np.nan))
    assert incident["phase"] == "data"


def test_csv2tb(dumping, tmp_path):
    csv2tensorboard_by_step(dump(dumping, ops.tanh, task="tensor"), output_dirpath=tmp_path / "events")
    events = EventAccumulator(str(tmp_path / "events/rank0/dump")).Reload()
    (tag,) = (tag for tag in events.Tags()["scalars"] if "Functional.tanh.0.forward.output.0" in tag and "max" in tag)
    assert events.Scalars(tag)[0].value == dumping.files()["Functional.tanh.0.forward"]["output"][0]["Max"]
    (tag,) = (tag for tag in events.Tags()["histograms"] if "Cell.fc1.Dense.backward.0.input.0" in tag)
    assert events.Histograms(tag)[0].histogram_value.num == 20


@pytest.mark.slow
def test_the_plugins_dump_view(dumping, tmp_path_factory):
    root = dump(dumping, lambda h: ops.log(h.astype(ms.float32) - 9), task="tensor")
    with tensorboard(root.parent, tmp_path_factory.mktemp("board")) as board:

        def ask(route, **parameters):
            return board.get(route, dump=root.name, **parameters)

        assert ask("dump")["origin"] == ask("dump_verdict")["incidents"][0]["name"] == "Functional.log.0.forward"
        inside = ask("dump_calls", parent="Cell.fc1.Dense.forward.0")["rows"]
        assert [row["name"] for row in inside] == dumping.files().names(".0.forward")[:2]
        assert ask("dump_call", call="Module.fc1.*.backward")["call"]["name"] == "Cell.fc1.Dense.backward.0"
        assert ask("dump_call", call="Tensor.astype.0.forward")["call"]["slots"][1]["value"] == "Float32"
        assert ask("dump_call", call=inside[0]["name"])["call"]["slots"][1]["tensor"]["weight"] == "fc1.weight"
        shown = ask("dump_tensor", call="Cell.fc1.Dense.forward.0", slot="output.0")
        stored = dumping.files().tensor(dumping.files()["Cell.fc1.Dense.forward.0"]["output"][0])
        np.testing.assert_allclose(shown["values"], stored, rtol=1e-6)
