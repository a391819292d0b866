"""Damages one file of a stored sample at a time, and gives it to the readers: a clear error, or a right result.

    python tests/reliability/fuzz.py TARGET FIRST_SEED COUNT

Prints each seed that fails. The process is ended by a case that passes the cap on CPU time.
"""

import copy
import json
import os
import random
import resource
import shutil
import signal
import struct
import sys
import tempfile
import traceback
import warnings
from contextlib import suppress
from pathlib import Path

import yaml
from typer.testing import CliRunner
from werkzeug import Request

from dumps_to_tb import load_dump, load_run
from dumps_to_tb.cli import app
from monitor.config import load_settings
from monitor.config.dump_settings import load_dump_settings
from monitor.messages import InputError
from monitor.records.event_writer import masked_crc
from tb_plugin import chart_routes, dump_routes, routes
from tb_plugin.logdir import Logdir
from tb_plugin.respond import respond

STORED = Path(__file__).parents[1] / "stored"
CPU_SECONDS, MEMORY_BYTES = 30, 3 * 2**30

VALUES = [None, True, 0, -1, 1.5, 2**31, 2**63, 10**400, 1e308, float("nan"), float("-inf"), "", "x", "\ud800", "\0"]
VALUES += ["../x", "a" * 5000, [], [[]], [None], [-1, 2**40], ["x"], {}, {"": {}}, {"type": "torch.Tensor"}]
CELLS = [b"", b"nan", b"-inf", b"-1", b"0", b"1e999", b"1e308", b"9" * 15, b"9" * 30, b'"', b"x", b"[", b"[]", b"\xff"]
CELLS += [b"[0:-1]", b"[99999:1]", b'"[1, -1]"', b"[" + b"9" * 30 + b"]", b"[1:" + b"9" * 30 + b"]", b"step", b"."]
CONFIGS = {
    load_settings: {
        "targets": {"fc": {}},
        "format": ["csv"],
        "ops": ["norm", "max"],
        "eps": 1e-8,
        "module_ranks": [0],
        "output_dir": "out",
        "stop_on": "error",
        "append_output": ["Dec03_21-34-40", "Dec03_21-34-42"],
        "alert": {"rules": [{"rule_name": "AnomalyTurbulence", "args": {"threshold": 0.5}}], "dump": True},
        "cc_distribution": {"enable": True, "cc_codeline": ["a"]},
        "rules": {"spike": {"enabled": False}},
    },
    load_dump_settings: {
        "task": "statistics",
        "dump_path": "dump",
        "level": "mix",
        "step": [0, "2-4"],
        "rank": [0],
        "statistics": {"scope": [], "list": ["relu"], "data_mode": ["all"], "summary_mode": "statistics"},
        "grad_probe": {"bounds": [-1, 0, 1], "grad_level": "L2"},
    },
}


def cut(rng, data):
    return data[: rng.randrange(len(data))] + bytes(rng.choice([0, 0, 100]))


def flip(rng, data):
    at = rng.randrange(len(data))
    return data[:at] + bytes([data[at] ^ 1 << rng.randrange(8)]) + data[at + 1 :]


def splice(rng, data):
    at, source = rng.randrange(len(data)), rng.randrange(len(data))
    return data[:at] + data[source : source + rng.randrange(40)] + data[at + rng.randrange(40) :]


def change_cell(rng, data):
    lines = [line.split(b",") for line in data.split(b"\n")]
    cells = rng.choice(lines[1:-1])
    cells[rng.randrange(len(cells))] = rng.choice(CELLS)
    return b"\n".join(b",".join(line) for line in lines)


def change_value(rng, data):
    def slots(node):
        for key in node if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ():
            yield node, key
            yield from slots(node[key])

    is_json = data.startswith(b"{")
    content = json.loads(data) if is_json else yaml.safe_load(data)
    found = list(slots(content))
    if found:
        (node, key), (other, other_key), chance = rng.choice(found), rng.choice(found), rng.random()
        if chance < 0.15:
            del node[key]
        else:
            node[key] = copy.deepcopy(other[other_key] if chance < 0.3 else rng.choice(VALUES))
    return (json.dumps if is_json else yaml.safe_dump)(content).encode()


def change_event(rng, data):
    """With a checksum that fits, so that the damage reaches what lies behind it."""
    events = []
    while data:
        (length,) = struct.unpack("<Q", data[:8])
        events.append(data[12 : 12 + length])
        data = data[16 + length :]
    at = rng.randrange(len(events))
    for _ in range(rng.randint(1, 4)):
        events[at] = flip(rng, events[at])
    heads = [struct.pack("<Q", len(event)) for event in events]
    return b"".join(head + masked_crc(head) + e + masked_crc(e) for head, e in zip(heads, events, strict=True))


def command(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code in (0, 1) or len(result.stderr) > 20, result.stderr
    if "--json" in arguments and result.exit_code != 2:
        json.loads(result.stdout, parse_constant=lambda constant: 1 / 0)


def open_tab(root):
    """Each route answers, or says what is wrong."""
    logdir = Logdir(root)

    def ask(route, **query):
        return json.loads(respond(route, logdir, Request.from_values(query_string=query)).get_data())

    listing = ask(routes.runs)
    for run in (run["id"] for run in listing["runs"]):
        ask(routes.run, run=run), ask(chart_routes.timeline, run=run), ask(chart_routes.heatmap, run=run, kind="actv")
        for route in (chart_routes.layer, chart_routes.module, chart_routes.tensor):
            ask(route, run=run, kind="param_origin", layer="fc.weight", op="norm")
    for dump in (dump["id"] for dump in listing["dumps"]):
        ask(dump_routes.dump, dump=dump), ask(dump_routes.dump_verdict, dump=dump)
        for row in ask(dump_routes.dump_calls, dump=dump).get("rows", ()):
            row["name"] = row["name"].encode(errors="replace")  # as a browser would
            ask(dump_routes.dump_call, dump=dump, call=row["name"])
            ask(dump_routes.dump_tensor, dump=dump, call=row["name"], slot="output.0")


def rows_of(root):
    rows = set()
    for launch in (0, -1):
        run = load_run(root, launch=launch)
        for kind in run.kinds:
            frame = run.histograms(kind) if kind.startswith("histogram") else run.stats(kind)
            rows |= {(kind, str(row)) for row in frame.itertuples(index=False)}
    return rows


def tensors_of(root):
    dump, found = load_dump(root), set()
    for row in dump.stats().itertuples(index=False):
        with suppress(InputError):
            found.add((row.name, row.slot, str(row.max), str(dump.tensor(row.name, row.slot))))
    return found


RUN_COMMANDS = [
    "report {new} --json",
    "report {new} --replay",
    "report {new} --html {out}.html",
    "diff {old} {new} --json",
    "csv2tb {new} -o {out} -j 1",
    "export {new} -o {out} -j 1",
    "export {new} -o {out} --incident 2",
]
DUMP_COMMANDS = [
    "report {new} --json",
    "report {new} --html {out}.html",
    "compare {old} {new} --csv {out}.csv",
    "compare {new} {old} --json",
    "csv2tb {new} -o {out}",
]
TARGETS = {
    "csv": ("run", "*/*.csv", [change_cell] * 3, rows_of, RUN_COMMANDS),
    "events": ("run", "**/*tfevents*", [change_event] * 3, rows_of, RUN_COMMANDS),
    "run.json": ("run", "*/run.json", [change_value] * 9, rows_of, RUN_COMMANDS),
    "incidents.json": ("run", "*/incidents.json", [change_value] * 9, None, RUN_COMMANDS),
    "anomaly.json": ("run", "*/*/anomaly.json", [change_value] * 3, None, ["anomalies -d {new} -o {out}"]),
    "dump.json": ("dump", "*/*/*.json", [change_value] * 9, tensors_of, DUMP_COMMANDS),
    "tensors": ("dump", "**/*.pt", [flip], tensors_of, DUMP_COMMANDS),
    "grad_probe": ("grad_probe", "**/*.[cn][sp][vy]", [], None, ["diff {old} {new}", "csv2tb {new} -o {out}"]),
}
_intact = {}


def damage_output(target, rng, directory):
    job, pattern, changes, read, commands = TARGETS[target]
    old = max(STORED.glob(f"{job}-*")) / "output"
    new = shutil.copytree(old, directory / "output")
    path, change = rng.choice(sorted(new.glob(pattern))), rng.choice([cut, flip, splice, *changes])
    path.write_bytes(change(rng, path.read_bytes()))
    os.utime(path, (1e9, 1e9))  # so that no reader waits for a cut line to grow
    for line in rng.sample(commands, min(2, len(commands))):
        command(*(word.format(old=old, new=new, out=directory / str(commands.index(line))) for word in line.split()))
    if job != "grad_probe" and rng.random() < 0.25:
        open_tab(new)
    if read and change is not change_value:
        intact = _intact[read] = _intact.get(read) or read(old)
        with suppress(InputError):
            invented = read(new) - intact
            # A changed digit is a valid file, but a cut and a file with checksums can only lose something.
            if (change is cut and target != "run.json") or (
                target in ("events", "tensors") and change is not change_event
            ):
                assert not invented, invented
            elif change is change_cell:
                assert len({row for _, row in invented if "<NA>" not in row}) <= 2, invented


def damage_config(rng, directory):
    load, content = rng.choice(list(CONFIGS.items()))
    path = directory / rng.choice(["config.json", "config.yaml"])
    data = (json.dumps if path.suffix == ".json" else yaml.safe_dump)(content).encode()
    path.write_bytes(data)
    assert load(path) == load(content)
    path.write_bytes(rng.choice([cut, flip, splice, change_value, change_value, change_value])(rng, data))
    try:
        load(path)
    except InputError as error:
        assert str(path) in str(error) and len(str(error)) < 12_000, error


def main(target, first, count):
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_BYTES, MEMORY_BYTES))
    warnings.simplefilter("ignore")
    failed = 0
    for seed in range(int(first), int(first) + int(count)):
        for one in ["config", *TARGETS] if target == "all" else [target]:
            print(one, seed, end="\r", flush=True)
            signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)
            rng = random.Random(f"{one} {seed}")
            with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as directory:
                os.environ["TRAINERMON_CACHE_DIR"] = f"{directory}/cache"
                try:
                    for _ in range(10 if one == "config" else 0):
                        damage_config(rng, Path(directory))
                    if one != "config":
                        damage_output(one, rng, Path(directory))
                except Exception as error:
                    failed += 1
                    print(f"FAILED {one} {seed}", *traceback.format_exception(error, limit=-3), sep="\n")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
