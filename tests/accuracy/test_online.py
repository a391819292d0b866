"""Online checking in this process, but for the couriers. The offline check of the same training is the oracle."""

import json
import logging
import re
import shutil
import socket
from contextlib import nullcontext

import pytest
import torch
from support.online import judged, make_certificates, wait_for
from support.online_training import WrongGelu, run
from typer.testing import CliRunner

from dumps_to_tb.cli import app
from monitor import InputError, PrecisionDebugger
from monitor.accuracy.online import arrivals, inbox, listener
from monitor.accuracy.online.inbox import Answer, Inbox, Request
from monitor.accuracy.online.link import Link
from monitor.accuracy.online.parcel import read_manifest
from monitor.accuracy.online.rpc import connect, serving
from monitor.accuracy.results import ResultFiles

pytestmark = pytest.mark.slow


def command(*arguments):
    return CliRunner().invoke(app, ["check", *map(str, arguments)], catch_exceptions=False)


def check(place, output, *options, senders=1):
    result = command("--listen", place, "-o", output, "--json", "--senders", senders, *options)
    assert result.stdout, result.stderr
    return result.exit_code, json.loads(result.stdout)


def online(**keys):
    return PrecisionDebugger({"task": "run_ut", "run_ut": {"wait_seconds": 240} | keys})


def counted(caplog):
    """Sent and not sent, forward and backward."""
    last = [record.getMessage() for record in caplog.records if record.getMessage().startswith("Sent ")][-1]
    return [*map(int, re.findall(r"(\d+) (?:forward|backward)", last)), 0, 0][:4]


@pytest.fixture(scope="module")
def offline(tmp_path_factory):
    """Two steps with a wrong kernel."""
    root = tmp_path_factory.mktemp("offline")
    with WrongGelu():
        run(PrecisionDebugger(task="tensor", dump_path=root / "dump"))
    assert command(root / "dump", "-o", root / "results").exit_code == 1
    return root / "results"


@pytest.fixture(scope="module")
def sent(tmp_path_factory):
    """The same in many parcels, and the weights that it gave. Tests copy the directory."""
    shared = tmp_path_factory.mktemp("sent")
    with WrongGelu():
        weights = run(online(nfs_path=shared, queue_mb=0.1))
    return shared, weights


@pytest.fixture
def shared(sent, tmp_path):
    return shutil.copytree(sent[0], tmp_path / "shared")


def test_the_results_are_those_of_the_offline_check(offline, shared, tmp_path):
    status, printed = check(shared, tmp_path / "results")
    assert (status, printed["caveats"]) == (1, [])
    assert judged(tmp_path / "results") == judged(offline)
    assert {call["name"] for call in printed["calls"] if call["status"] == "error"} == {"Functional.gelu.0.forward"}
    assert all("online_training.py:" in call["source"] for call in printed["calls"] if call["status"] == "error")
    assert sum(name.endswith("backward") and status == "pass" for *_, name, status in judged(offline)) >= 12
    for pattern in ("*_result_*.csv", "*_details_*.csv"):
        ours, theirs = (next(root.glob(pattern)).read_text().splitlines() for root in (tmp_path / "results", offline))
        assert sorted(ours) == sorted(theirs)
    assert not list(shared.glob("sender-*"))


def test_training_keeps_its_bits(sent):
    with WrongGelu():
        assert all(map(torch.equal, run(None), sent[1]))


class Death(BaseException):
    pass


@pytest.mark.parametrize("owner, method, every", [(ResultFiles, "add", 7), (arrivals.Arrivals, "_put_away", 6)])
def test_a_checker_that_dies_again_and_again_judges_each_call_once(
    offline, shared, tmp_path, monkeypatch, owner, method, every
):
    original, calls, deaths = getattr(owner, method), 0, 0
    first = next(shared.glob("sender-*/0.new"))
    first_bytes = first.read_bytes()

    def mortal(self, *arguments):
        nonlocal calls
        is_counted = method == "add" or arguments[1].suffix == ".new"
        if is_counted and (calls := calls + 1) % every == 0:
            raise Death
        return original(self, *arguments)

    monkeypatch.setattr(owner, method, mortal)
    while True:
        try:
            check(shared, tmp_path / "results")
            break
        except Death:
            deaths += 1
            first.write_bytes(first_bytes)  # as by a sender that missed the answer
    assert deaths >= 2
    assert judged(tmp_path / "results") == judged(offline)


def test_a_call_that_kills_the_checker_is_skipped_in_the_end(offline, shared, tmp_path, monkeypatch):
    from monitor.accuracy.checker import Checker

    original = Checker.check_entries

    def mortal(self, entries, *arguments, **options):
        if (entries.names, options["step"]) == (["Functional.gelu.0.forward"], 1):
            raise Death
        return original(self, entries, *arguments, **options)

    monkeypatch.setattr(Checker, "check_entries", mortal)
    for last in (False, False, False, True):
        with nullcontext() if last else pytest.raises(Death):
            check(shared, tmp_path / "results")
    assert set(judged(tmp_path / "results")) - set(judged(offline)) == {(1, 0, "Functional.gelu.0.forward", "skipped")}


def test_a_step_that_comes_again_is_judged_again(offline, shared, tmp_path):
    shutil.copytree(next(shared.glob("sender-*")), shared / f"sender-{'0' * 32}")
    printed = check(shared, tmp_path / "results", senders=2)[1]
    assert judged(tmp_path / "results") == judged(tmp_path / "results" / "again1") == judged(offline)
    assert len(printed["calls"]) == 2 * len(judged(offline))


def test_a_sender_that_falls_silent_is_not_waited_for(offline, shared, tmp_path):
    for parcel in shared.glob("sender-*/*.new"):
        if int(parcel.stem) > 3:
            parcel.unlink()
    (caveat,) = check(shared, tmp_path / "results", "--silence", 3)[1]["caveats"]
    assert "fell silent" in caveat
    assert set() < set(judged(tmp_path / "results")) < set(judged(offline))


def test_damage_is_reported_and_blames_no_kernel(offline, shared, tmp_path):
    in_order = sorted(shared.glob("sender-*/*.new"), key=lambda path: int(path.stem))
    first, second, *_ = (path for path in in_order if read_manifest(path).tensors)
    second.write_bytes(b"\0" * 100)
    with first.open("r+b") as file:
        file.seek(8 + int.from_bytes(file.read(8), "little"))
        file.write(b"\xff" * 4)
    printed = check(shared, tmp_path / "results")[1]
    assert "1 of its parcels could not be read" in printed["caveats"][0]
    changed = set(judged(tmp_path / "results")) - set(judged(offline))
    assert {status for *_, status in changed} == {"skipped"}
    assert "checksum" in (tmp_path / "results" / "verdicts.jsonl").read_text()


def test_forward_calls_are_let_go_before_the_disk_is_full(offline, shared, tmp_path, monkeypatch):
    usage = listener.shutil.disk_usage(shared)._replace(free=0)
    monkeypatch.setattr(listener.shutil, "disk_usage", lambda _: usage)
    check(shared, tmp_path / "results")
    found = judged(tmp_path / "results")
    assert len(found) == len(judged(offline))
    assert {(name.rpartition(".")[2], status) for *_, name, status in set(found) - set(judged(offline))} == {
        ("backward", "skipped")
    }


def test_msprobes_keys_work_on_both_sides(tmp_path):
    link = {"nfs_path": str(tmp_path / "shared"), "host": "", "port": -1, "tls_path": "./"}
    keys = {"scope": [], "list": [], "data_mode": ["all"], "online_run_ut": True, "online_run_ut_recompute": True}
    run(PrecisionDebugger({"task": "tensor", "dump_path": tmp_path / "dump", "step": [1], "tensor": keys | link}))
    lists = {"white_list": ["linear", "gelu"], "black_list": ["gelu"], "error_data_path": "./"}
    config = {"task": "run_ut", "run_ut": {"is_online": True, "rank_list": [0]} | lists | link}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert command("--config", tmp_path / "config.json", "-o", tmp_path / "results").exit_code == 0
    assert judged(tmp_path / "results") == [(1, 0, f"Functional.linear.{n}.forward", "pass") for n in range(2)]
    assert not (tmp_path / "dump").exists()


def test_tensors_of_every_kind_arrive_as_they_were_when_the_call_began(tmp_path, caplog):
    caplog.set_level(logging.INFO, "trainermon")
    torch.manual_seed(0)
    large = torch.randn(1500, 1000)  # several chunks, and more than the queue
    kinds = [large[:3, :5].to(dtype).t() for dtype in (torch.bfloat16, torch.float16, torch.cfloat, torch.int16)]
    kinds += [large, torch.empty(0, 3), torch.tensor(2.5)]
    leaf = torch.randn(4, requires_grad=True)
    debugger = online(nfs_path=tmp_path / "shared", queue_mb=1, white_list=["mul_", "tanh", "sin"], black_list="sin")
    debugger.start()
    for tensor in kinds:
        tensor.mul_(3)
    total = leaf.tanh().sin().sum()
    total.backward(retain_graph=True)
    total.backward()
    debugger.close()
    assert check(tmp_path / "shared", tmp_path / "results")[0] == 0
    assert [status for *_, status in judged(tmp_path / "results")] == ["pass"] * 10
    assert counted(caplog) == [8, 2, 0, 0]


def test_a_checker_that_stalls_costs_calls_which_are_counted_on_both_sides(offline, tmp_path, monkeypatch, caplog):
    caplog.set_level(logging.INFO, "trainermon")
    monkeypatch.setattr(inbox, "WINDOW_PARCELS", 0)
    with serving(Link(address="127.0.0.1:0"), Inbox(tmp_path / "shared")) as address:
        debugger = online(port=int(address.rpartition(":")[2]), queue_mb=0.1, wait_seconds=0.5)
        with WrongGelu():
            run(debugger, close=False)
        assert "Calls are left out" in caplog.text
        monkeypatch.setattr(inbox, "WINDOW_PARCELS", 1000)
        debugger._sender._outbox._patience = 240  # so that a loaded machine loses no more
        wait_for(lambda: not debugger._sender._outbox._queued_bytes)
        debugger.close()
    forward, backward, unsent_forward, unsent_backward = counted(caplog)
    assert forward + backward + unsent_forward + unsent_backward == len(judged(offline))
    (caveat,) = check(tmp_path / "shared", tmp_path / "results")[1]["caveats"]
    assert f"did not send {unsent_forward} forward and {unsent_backward} backward" in caveat
    assert 0 < len(judged(tmp_path / "results")) == forward + backward
    assert set(judged(tmp_path / "results")) < set(judged(offline))


@pytest.fixture(scope="module")
def certificates(tmp_path_factory):
    if not shutil.which("openssl"):
        pytest.skip("openssl is not on PATH")
    return [make_certificates(tmp_path_factory.mktemp("tls") / "files") for _ in range(2)]


def test_tls_lets_in_only_the_authoritys_clients(certificates, tmp_path):
    ours, theirs = certificates
    stranger = shutil.copytree(theirs, tmp_path / "stranger")
    (stranger / "ca.crt").write_bytes((ours / "ca.crt").read_bytes())
    request = Request(b"s" * 16, 0, 3, 0, b"abc").encode()
    with serving(Link(address="127.0.0.1:0", tls_path=str(ours)), Inbox(tmp_path / "shared")) as address:
        for tls_path in ("", stranger, theirs):
            assert Answer.decode(connect(Link(address=address, tls_path=str(tls_path)))(request)).problem
        assert not (tmp_path / "shared").exists()
        run(online(port=int(address.rpartition(":")[2]), tls_path=ours), steps=1)
    status, printed = check(tmp_path / "shared", tmp_path / "results")
    assert (status, printed["caveats"]) == (0, []) and len(printed["calls"]) > 12


def test_unusable_certificates_are_refused(certificates, tmp_path):
    with pytest.raises(InputError, match=r"lacks ca\.crt, client\.key, client\.crt"):
        online(tls_path=tmp_path)
    mixed = shutil.copytree(certificates[0], tmp_path / "mixed")
    (mixed / "client.key").write_bytes((mixed / "server.key").read_bytes())
    with pytest.raises(InputError, match="the key that of the certificate"):
        online(tls_path=mixed)
    (mixed / "crl.pem").touch()
    with pytest.raises(InputError, match="revocation lists"):
        online(tls_path=mixed)


def test_a_port_or_directory_in_use_is_refused(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        result = command("--listen", taken.getsockname()[1], "-o", tmp_path / "results")
    assert result.exit_code == 2 and "the port is in use" in result.stderr
    with listener._owning(tmp_path / "shared"):
        result = command("--listen", tmp_path / "shared", "-o", tmp_path / "results")
    assert result.exit_code == 2 and "Another checker" in result.stderr
