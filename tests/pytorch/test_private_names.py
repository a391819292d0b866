"""torch's private names are taken away in forked processes, which then train with a monitor and a dump."""

import ast
import logging
import pkgutil
import re
import sys
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from unittest import mock

import pytest
import torch
from support.models import mlp, sgd
from support.oracle import assert_table, gradients
from support.ranks import join_group, launch

import monitor
from dumps_to_tb import load_run
from monitor import PrecisionDebugger, TrainerMon
from monitor.pytorch import private

ADAPTER = Path(private.__file__).parent
LISTED = set(re.findall(r'"(torch\.[\w.()]+)"', Path(private.__file__).read_text()))
KINDS = {"gradients": "grad_reduced", "activations": "actv", "attention": "attention_hook"}
ALIKE = defaultdict(list)
"""Names that the same parts need go together."""
for name in sorted(LISTED - {"torch._disable_dynamo"}):  # torch cannot make a dispatch mode without that one
    ALIKE[tuple(part for part, names in private.NEEDS.items() if name in names)].append(name)


def attributes(source):
    return [node for node in ast.walk(ast.parse(source.read_text())) if isinstance(node, ast.Attribute)]


def test_every_private_name_in_the_source_is_listed_or_has_another_guard():
    sources = [*ADAPTER.rglob("*.py"), *(ADAPTER.parent / "accuracy").rglob("*.py")]
    others = {
        *("_modules", "_parameters", "_buffers"),  # see private.py
        *("_scale", "_per_optimizer_states"),  # tested below
        *("_local_tensor", "_compiled_call_impl", "_dynamo", "_type"),  # after a look, or in a part that fails alone
        "_VF",  # for seed_all, which the user calls
        *("_getframe", "_current_frames", "_exit", "_replace", "_make", "_asdict", "_fields"),  # Python's
    }
    known = others | {part for name in LISTED for part in name.split(".")}
    for source in ADAPTER.parent.rglob("*.py"):  # our own
        known.update(*re.findall(r"def (_\w+)|self\.(_\w+)", source.read_text()))
    for source in sources:
        if source.parent.name != "stacks" and source.name != "accelerate.py":  # these are guarded as a whole
            used = {node.attr for node in attributes(source) if re.match("_[A-Za-z]", node.attr)}
            assert not used - known, source
        imports = re.findall(r"^from torch\S*(?:\._|.* import .*\b_)\w.*", source.read_text(), re.MULTILINE)
        assert not imports or source.is_relative_to(ADAPTER.parent / "accuracy"), source


def test_this_torch_has_every_listed_name():
    assert [name for name in LISTED if private.find(name) is None] == []


def train(before=lambda model, optimizer: None, after_backward=lambda: None):
    torch.manual_seed(0)
    model = torch.nn.TransformerEncoderLayer(8, 2, 16)
    optimizer = torch.optim.AdamW(model.parameters())
    before(model, optimizer)
    for _ in range(2):
        model(torch.randn(3, 2, 8)).square().sum().backward()
        after_backward()
        optimizer.step(), optimizer.zero_grad()
    return [parameter.tolist() for parameter in model.parameters()]


def hiding_from_us(base, hidden):
    """A subclass that lacks the attributes that begin so, except for torch's own code."""

    def look_up(self, name):
        if name.startswith(hidden) and sys._getframe(1).f_globals["__name__"].startswith("monitor."):
            raise AttributeError(name=name, obj=self)
        return base.__getattribute__(self, name)

    return type(base.__name__, (base,), {"__getattribute__": look_up})


def take_away(name, plain):
    """Deletes it if torch can train without it. Else it is only hidden from our look-ups."""
    path, _, attribute = name.rpartition(".")
    with suppress(ValueError, AttributeError, TypeError, KeyError):  # of an instance, or of a class written in C
        real = vars(owner := pkgutil.resolve_name(path))[attribute]
        delattr(owner, attribute)
        with suppress(Exception):
            if train() == plain:
                return
        setattr(owner, attribute, real)


def train_without(*names):
    join_group()
    plain, resolve, opened = train(), pkgutil.resolve_name, []
    for name in names:
        take_away(name, plain)

    def hiding(path):
        if path in names:
            raise AttributeError(path)
        if hidden := tuple(name.partition("().")[2] for name in names if name.startswith(f"{path}().")):
            return hiding_from_us(resolve(path), hidden)
        return resolve(path)

    def attach(model, optimizer):
        opened.append(TrainerMon({"output_dir": "run"}).monitor(model, optimizer))
        opened.append(PrecisionDebugger(task="statistics", level="mix", dump_path="dump"))
        opened[1].start(model)

    for name in [name for name in sys.modules if name.startswith("monitor.pytorch")]:
        del sys.modules[name]
    del monitor.pytorch
    logging.basicConfig()
    with mock.patch.object(pkgutil, "resolve_name", hiding):
        assert train(attach, PrecisionDebugger.stop) == plain
    for one in opened:
        one.close()


@pytest.mark.slow
@pytest.mark.parametrize("parts", ALIKE, ids=lambda parts: ALIKE[parts][0])
def test_without_them_training_is_the_same_and_what_is_missing_is_said(tmp_path, parts):
    succeeded, said = launch(train_without, tmp_path, *ALIKE[parts])
    assert succeeded and "switched off" not in said, said
    run = load_run(tmp_path / "run")
    assert run.stats("param_updated")["step"].unique().tolist() == [0, 1]
    assert run.incidents == []
    for part in (*KINDS, "replay", private.MODULE_CALLS, private.JOINT_RUN, private.COLLECTIVES):
        assert (part in parts) == bool(re.search(f"Not recorded: {part}. torch .* has no torch", said)), part
    for part, kind in KINDS.items():
        assert (kind in run.kinds) == {part, part if part == "gradients" else private.MODULE_CALLS}.isdisjoint(parts)
    assert (private.DUMPS in parts) == ("Nothing is dumped" in said) != any(tmp_path.glob("dump/*/*/dump.json"))


@pytest.mark.parametrize(("hidden", "gaps"), [("_scale", 0), ("_per_optimizer_states", 1)])
def test_without_a_scalers_insides_steps_are_counted_and_gradients_are_true(recording, hidden, gaps):
    model, scaler = mlp(), hiding_from_us(torch.amp.GradScaler, hidden)("cpu")
    recording.start(model, optimizer := sgd(model), scaler=scaler)
    for _ in range(3):
        optimizer.zero_grad()
        scaler.scale(model(torch.randn(5, 8)).square().mean()).backward()
        scaler.step(optimizer), scaler.update()
    assert_table(recording.finish(gaps).stats("grad_reduced"), gradients(model), step=2)


def train_sharded():
    from torch.distributed.fsdp import fully_shard

    join_group()
    model = fully_shard(mlp())
    state = model._get_fsdp_state()
    state.__class__ = hiding_from_us(type(state), "_fsdp_param_group")
    with TrainerMon({"output_dir": "run"}).monitor(model, optimizer := sgd(model)):
        model(torch.randn(5, 8)).sum().backward()
        optimizer.step()


@pytest.mark.slow
def test_without_fsdps_insides_no_shard_passes_for_a_whole_parameter(tmp_path):
    succeeded, said = launch(train_sharded, tmp_path, world=2, preload=["torch.distributed.fsdp"])
    assert succeeded and re.search("Not recorded: parameters.* has no FSDPState._fsdp_param_group", said), said
    run = load_run(tmp_path / "run")
    assert not run.incidents and {kind.removeprefix("histogram_") for kind in run.kinds} == {
        "actv",
        "actv_grad",
        "scalars",
    }
