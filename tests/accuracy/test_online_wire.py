"""The inbox's requests, the parcel, and the config. Nothing here opens a socket or starts a process."""

import importlib.util
import json
import random

import numpy as np
import pytest
from safetensors.numpy import save

from dumps_to_tb.check.listening import listening_from
from monitor import InputError, PrecisionDebugger
from monitor.accuracy.online import inbox, parcel
from monitor.accuracy.online.inbox import MAX_REQUEST_BYTES, Answer, Inbox, Request
from monitor.accuracy.online.link import Link, link_of
from monitor.accuracy.online.parcel import SentEntry, Standing, pack, read_manifest, read_sent_tensor
from monitor.config.online_settings import online_section
from monitor.records.tensor_file import StoredTensor

SENDER = bytes(16)


def ask(root, *parts):
    """Each time of a checker that has just started."""
    return Answer.decode(Inbox(root).answer(Request(SENDER, *parts).encode()))


def listening(place=None, insecure=False):
    return listening_from(True, place, None, None, insecure, None, None)


@pytest.mark.parametrize("seed", range(5))
def test_a_parcel_arrives_whole_however_requests_are_lost_or_repeated(tmp_path, seed):
    chance = random.Random(seed)
    data, offset, earlier = chance.randbytes(5000), 0, []
    while offset < len(data):
        earlier.append((7, len(data), offset, data[offset : offset + chance.randrange(400)]))
        if chance.random() < 0.3:
            ask(tmp_path, *chance.choice(earlier))
        if chance.random() < 0.03:
            for part in tmp_path.glob("*/*.part"):
                part.unlink()
        have = ask(tmp_path, *earlier[-1]).have
        offset = have if chance.random() < 0.7 else offset
    assert ask(tmp_path, *earlier[0]).have == len(data)
    assert [(path.name, path.read_bytes()) for path in tmp_path.glob("*/*")] == [("7.new", data)]


@pytest.mark.parametrize(
    "data, problem",
    [
        (b"", "version"),
        (b"\2\0" + bytes(60), "speaks version 1, not 2"),
        (b"\1\0short", "bytes"),
        (b"\1\0" + bytes(MAX_REQUEST_BYTES), "bytes"),
        (Request(SENDER, 0, 2, 0, b"abc").encode(), "must lie in its parcel"),
        (Request(SENDER, 0, 2**40, 0, b"abc").encode(), "64 GiB"),
    ],
    ids=range(6),
)
def test_a_bad_request_is_refused_and_leaves_nothing(tmp_path, data, problem):
    assert problem in Answer.decode(Inbox(tmp_path).answer(data)).problem
    assert not list(tmp_path.iterdir())


def test_the_inbox_is_bounded(tmp_path, monkeypatch):
    monkeypatch.setattr(inbox, "WINDOW_BYTES", 5)
    assert [ask(tmp_path, number, 3, 0, b"abc").have for number in range(3)] == [3, 3, 0]
    next(tmp_path.glob("*/0.new")).unlink()
    monkeypatch.setattr(inbox, "DISK_RESERVE_BYTES", 2**62)
    assert "nearly full" in ask(tmp_path, 2, 3, 0, b"abc").problem


def test_the_bits_of_bfloat16_survive(tmp_path):
    bits = np.array([[0x3F80, 0xC020], [0x7F80, 0x0001]], np.uint16)
    (path := tmp_path / "parcel").write_bytes(pack(Standing(), [], {"a": StoredTensor(bits, "bfloat16", {})}))
    assert read_sent_tensor(path, "a", read_manifest(path).tensors["a"]).tolist() == [[1, -2.5], [np.inf, 2.0**-133]]


@pytest.mark.parametrize(
    "change, problem",
    [
        ({"format_version": 2}, "format version 2"),
        ({"tensors": {"a": {"dtype": "x", "elements": "object", "shape": [], "crc32": 0}}}, "elements"),
        ({"tensors": {"a": {"dtype": "x", "elements": "int8", "shape": [1] * 33, "crc32": 0}}}, "at most 32"),
        ({"standing": {"host": "x" * 10**5}}, "limit"),
        (None, "recursion"),
    ],
)
def test_a_bad_manifest_is_refused(tmp_path, monkeypatch, change, problem):
    monkeypatch.setattr(parcel, "MAX_MANIFEST_BYTES", 10**5)
    sound = {"format_version": 1, "standing": {}, "entries": [], "tensors": {}}
    text = json.dumps(sound | change) if change else "[" * 10**5
    (path := tmp_path / "parcel").write_bytes(save({"manifest": np.frombuffer(text.encode(), np.uint8)}))
    with pytest.raises(InputError, match=problem):
        read_manifest(path)


@pytest.mark.parametrize("text", ["{", "[]", '{"a": ' + "[" * 40 + "]" * 40 + "}", "[" * 10**5], ids=range(4))
def test_a_bad_entry_is_refused(text):
    place = {"round": 0, "step": 0, "rank": 0, "framework": "pytorch", "parent": None, "frames": []}
    with pytest.raises(InputError, match=r"Torch\.add\.0\.forward"):
        SentEntry(**place, name="Torch.add.0.forward", text=text, awaits_backward=False).entry()


@pytest.mark.parametrize("host", ["0.0.0.0", "[::]", "192.0.2.1", "checker.invalid", "127.0.0.1.invalid"])
def test_another_address_needs_tls_or_the_flag(host):
    """These functions only read settings: nothing is bound, looked up or contacted."""
    with pytest.raises(InputError, match=r"not a loopback address.*tls_path"):
        link_of(online_section({"host": host}), "client")
    with pytest.raises(InputError, match=r"not a loopback address.*--tls-path"):
        listening(f"{host}:5000")
    assert listening(f"{host}:5000", insecure=True).link == Link(address=f"{host}:5000")


@pytest.mark.parametrize(
    "place, address",
    [(None, "127.0.0.1:29617"), ("80", "127.0.0.1:80"), ("localhost:80", "127.0.0.1:80"), ("[::1]", "[::1]:29617")],
)
def test_loopback_needs_nothing(place, address):
    assert listening(place).link == Link(address=address)


@pytest.mark.parametrize(
    "config, problem",
    [
        ({"run_ut": {"prot": 1}}, r"run_ut\.prot.*Did you mean 'port'"),
        ({"run_ut": {"port": 70000}}, r"run_ut\.port"),
        ({"run_ut": {"port": 0}}, "port is 0"),
        ({"run_ut": {"host": "unix:/x"}}, r"run_ut\.host"),
        ({"run_ut": {"nfs_path": __file__}}, "Set nfs_path"),
        ({"run_ut": {"data_mode": ["input"]}}, "inputs and outputs"),
        ({"run_ut": []}, "mapping"),
        ({"level": "L0"}, "level L1"),
        ({"task": "tensor", "tensor": {"online_run_ut": True, "port": "80"}}, r"tensor\.port"),
    ],
)
def test_a_mistake_in_the_config_is_named(config, problem):
    with pytest.raises(InputError, match=problem):
        PrecisionDebugger({"task": "run_ut"} | config)


def test_the_missing_extra_is_named(monkeypatch):
    find = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None if name == "safetensors" else find(name))
    for make in (listening, lambda: PrecisionDebugger(task="run_ut")):
        with pytest.raises(InputError, match="needs safetensors: pip install grpcio safetensors"):
            make()
