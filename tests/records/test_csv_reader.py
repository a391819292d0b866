import csv
import io
import math
import random
import threading
import warnings

import numpy as np
import pandas as pd
import pytest
from records.written_runs import csv_rows, put, rank_directory, table, write_launch

from dumps_to_tb import load_run
from monitor.messages import InputError, TrainerMonWarning
from monitor.records import csv_text

pytestmark = pytest.mark.filterwarnings("error")

ODD_NAMES = [
    *("0", "007", "1e5", "NA", "nan", "None", "True", "", " lead", "trail ", "a,b", "a;b", "a\tb", 'say "x"', '"'),
    *("two\nlines", "cr\rlf\r\n", "=1+1", "-x", "'quoted", "#note", "层.权重", "émoji✅", "step", "a/b", "x\u2028y"),
]
ROWS = [
    ["vpp_stage", "name", "step", "norm", "min", "max", "nans", "shape", "dtype", "launch"],
    ["0", "0.weight", "0", "1.234", "-1e-05", "1234.56", "0", "[2, 3]", "torch.float32", "0"],
    ["0", "é.bias", "0", "0", "", "", "0", "[0]", "torch.float32", "0"],
    ["0", "0.weight", "1", "nan", "-inf", "inf", "1200", "[2, 3]", "torch.float32", "0"],
    ["0", "é.bias", "1", "2.5e+30", "-0.125", "7", "0", "[3]", "torch.bfloat16", "0"],
]
HEADER = "vpp_stage,name,step,norm,launch\n"


def text(rows, **dialect):
    out = io.StringIO()
    csv.writer(out, **{"lineterminator": "\n", **dialect}).writerows(rows)
    return out.getvalue()


def numbers(change):
    return [ROWS[0], *([*row[:3], *map(change, row[3:7]), *row[7:]] for row in ROWS[1:])]


def read(root, content, kind="grad_reduced"):
    put(rank_directory(root), f"{kind}_0-999.csv", content)
    return load_run(root).stats(kind)


COMMAS = numbers(lambda cell: cell.replace(".", ","))
SPELLINGS = {"nan": "NaN", "inf": "Infinity", "-inf": "\N{MINUS SIGN}\N{INFINITY}", "-1e-05": "-1.00E-05"}
SAVED_AGAIN = {
    "bom": text(ROWS).encode("utf-8-sig"),
    "crlf": text(ROWS, lineterminator="\r\n"),
    "cr": text(ROWS, lineterminator="\r"),
    "semicolons": text(ROWS, delimiter=";"),
    "decimal commas": text(COMMAS, delimiter=";"),
    "quoted decimal commas": text(COMMAS),
    "thousands": text(numbers(lambda cell: {"1234.56": "1,234.56", "1200": "1,200"}.get(cell, cell))),
    "tabs": text(ROWS, delimiter="\t"),
    "utf-16": text(ROWS, delimiter="\t", lineterminator="\r\n").encode("utf-16"),
    "utf-16 unmarked": text(ROWS).encode("utf-16-be"),
    "all quoted": text(ROWS, quoting=csv.QUOTE_ALL),
    "sep line": "sep=;\r\n" + text(COMMAS, delimiter=";", lineterminator="\r\n"),
    "title": "My run\n\n" + text(ROWS),
    "spellings": text(numbers(lambda cell: SPELLINGS.get(cell, cell))),
    "empty rows": text([ROWS[0], [], ROWS[1], [""] * 10, *ROWS[2:], [""] * 10, []]),
    "empty columns": text([[*row, "", ""] for row in ROWS]),
    "no final newline": text(ROWS).rstrip(),
    "rows": text([ROWS[0], ROWS[3], ROWS[1], ROWS[4], ROWS[2]]),
    "columns": text([row[::-1] for row in ROWS]).rstrip(),
    "index and notes": text([["", *ROWS[0], "notes"], *([str(i), *row, "odd"] for i, row in enumerate(ROWS[1:]))]),
    "capitals": text([[title.upper() for title in ROWS[0]], *ROWS[1:]]),
    "decimal steps": text([ROWS[0], *([*row[:2], row[2] + ".0", *row[3:]] for row in ROWS[1:])]),
    "joined": text(ROWS[:3]) + text([ROWS[0], *ROWS[3:]]),
}


@pytest.mark.parametrize("form", SAVED_AGAIN)
def test_a_file_saved_again_reads_the_same(tmp_path, form):
    expected = read(tmp_path, text(ROWS))
    assert expected["max"].tolist()[::2] == [1234.56, math.inf]
    pd.testing.assert_frame_equal(read(tmp_path, SAVED_AGAIN[form]), expected, check_like=True, check_exact=True)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (HEADER + "0,a,0,1,0\n\n0,a,1,about 2,0\n", r"line 4: 'about 2' in column 'norm' is not a number\. Write"),
        (HEADER + "0,a,0,#NAME?,0\n", "line 2.*makes this of -inf"),
        (HEADER + "0,a,0,1_0,0\n", "line 2: '1_0'"),
        (HEADER + '0,a,0,"1,234",0\n', "line 2.*'1,234' may be for decimals or thousands"),
        (HEADER.replace(",", ";") + "0;a;0;0,5;0\n0;a;1;0.5;0\n", "line 2: '0,5' has a decimal comma.*line 3"),
        (HEADER.replace(",", ";") + "0;a;1.000;2;0\n", "line 2.*'1.000' may be for decimals or thousands"),
        ("name,step,nans\na,0,1.200\n", "line 2: '1.200' in column 'nans': expected a count"),
        (HEADER + "0,a,0.5,1,0\n", "line 2: '0.5' in column 'step': expected a whole number"),
        (HEADER + "0,a,0\n0,a,1,1,0\n", "line 2: expected 5 cells, found 3"),
        (HEADER + "0,a,0,1,5,0\n", "line 2: expected 5 cells, found 6"),
        (HEADER + '0,"a,0,1,0\n0,a,1,1,0\n0,a,2,1,0\n', "line 2: a quote is never closed"),
        (HEADER + "0,a,0,1,0\n\0\0\0\0,1,0\n", "line 3: there are NUL bytes"),
        (HEADER + "0,a,0,1,0\n0," + "a" * 2**17 + ",1,1,0\n", "line 3.*longer than the limit of 128 KiB"),
        ((HEADER + "0,é,0,1,0\n").encode("cp1252"), "line 2.*Save the file as CSV UTF-8"),
        ("a,b\n1,2\n", "line 1: expected a header"),
        ("name,step,norm,norm\na,0,1,2\n", "'norm' appears twice"),
    ],
    ids=lambda value: str(value)[-24:],
)
def test_what_cannot_be_read_names_the_line_and_the_fix(tmp_path, content, message):
    with pytest.raises(InputError, match=rf"grad_reduced_0-999\.csv.*{message}"):
        read(tmp_path, content)


@pytest.mark.parametrize("seed", range(4))
def test_what_was_written_is_read_exactly(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(csv_text, "BLOCK_BYTES", 200 + 97 * seed)
    rng = np.random.default_rng(seed)
    norms = rng.integers(0, 2**64, (3, len(ODD_NAMES)), dtype=np.uint64).view(np.float64)
    norms[rng.random(norms.shape) < 0.2] = (np.nan, np.inf, -np.inf, 5e-324)[seed]
    gone = rng.random(len(ODD_NAMES)) < 0.1 * seed
    steps = [table("grad_reduced", s, ODD_NAMES, norm=norms[s], min=1, missing={"min": gone}) for s in range(3)]
    write_launch(rank_directory(tmp_path), steps, steps_per_file=2)
    frame = load_run(tmp_path).stats("grad_reduced")
    assert frame["name"].tolist() == ODD_NAMES * 3
    np.testing.assert_array_equal(frame["norm"], norms.ravel())
    assert frame["min"].isna().tolist() == gone.tolist() * 3


@pytest.mark.parametrize("padding", [b"", b"\0" * 9])
@pytest.mark.parametrize(
    "rows",
    [ROWS, [row[:-1] for row in ROWS], [row[:4] for row in ROWS], [*ROWS[:2], ["0", "a\nb", *ROWS[1][2:]]]],
    ids=["ours", "msprobe's", "ending in a number", "line break in a name"],
)
def test_a_file_cut_at_any_byte_gives_whole_rows_only(tmp_path, rows, padding):
    content = text(rows).encode()
    ends = [len(text(rows[: count + 1]).encode()) for count in range(len(rows))]
    whole = read(tmp_path, content)
    for size in range(len(content)):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            frame = read(tmp_path, content[:size] + padding)
        ended = sum(end <= size for end in ends[1:])
        assert len(frame) == ended or (len(frame) == ended + 1 and size + 1 in ends)
        if len(frame):
            assert frame.to_csv() == whole[: len(frame)].to_csv()
        assert caught or size in ends or size + 1 in ends
        assert all(warning.category is TrainerMonWarning for warning in caught)


def test_a_tail_that_fills_in_a_moment_is_waited_for(tmp_path):
    path = rank_directory(tmp_path) / "grad_reduced_0-9.csv"
    path.write_text(HEADER + "0,a,0,1.\0\0\0\0\0")

    def fill():
        with path.open("r+") as file:
            file.write(HEADER + "0,a,0,1.25,0\n")

    run = load_run(tmp_path)
    writer = threading.Timer(0.01, fill)
    writer.start()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("time.sleep", lambda seconds: writer.join())
        assert run.stats("grad_reduced")["norm"].tolist() == [1.25]


def test_a_damaged_histogram_is_named(tmp_path):
    put(rank_directory(tmp_path), "histogram_actv_0-9.csv", "vpp_stage,name,step,bins\n0,a,0,[1:2]\n0,a,1,[9:1 2:1]\n")
    with pytest.raises(InputError, match=r"line 3: '\[9:1 2:1\]' in column 'bins'"):
        load_run(tmp_path).histograms("actv")


def test_random_damage_is_an_input_error_at_worst(tmp_path):
    rng = random.Random(0)
    content = text([row[:-1] for row in ROWS]) + "all_reduce,1.5,1,2,3,0,nan,nan,4,5,6,0,nan,nan\n"
    for _ in range(400):
        damaged = bytearray(content.encode())
        for _ in range(rng.randint(1, 4)):
            at = rng.randrange(len(damaged))
            damaged[at : at + rng.randint(0, 9)] = rng.choice([b"", b",", b'"', b"\n", b"\r", b"\0", b"\xff", b"-"])
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", TrainerMonWarning)
            try:
                read(tmp_path, bytes(damaged), "other")
            except InputError as error:
                assert "other_0-999.csv" in str(error)


@pytest.mark.parametrize("sample", ["monitor-8.2.1", "monitor-26.2"])
def test_every_number_of_msprobes_samples_arrives(samples, sample):
    run = load_run(samples / sample)
    expected = {}
    for path in (samples / sample).glob("*/*/*_*-*.csv"):
        header, *rows = csv_rows(path)
        kind, rank = path.name.rpartition("_")[0], int(path.parent.name.split("-rank")[1][0])
        for row in rows:
            if row[0] == "all_reduce":
                values = [row[1], *row[3:]]
                for index in range(2):
                    for op, cell in zip(header[3:-2], values[8 * index :], strict=False):
                        expected["cc", rank, f"all_reduce.{index}", int(row[2]), 0, op] = float(cell)
            elif (cells := dict(zip(header, row, strict=False))).get("shape") != "nan":
                name = cells["name"].rpartition(".")[0] if kind.endswith("_hook") else cells["name"]
                for op in set(header) - {"vpp_stage", "name", "step", "micro_step", "shape", "dtype"}:
                    expected[kind, rank, name, int(cells["step"]), int(cells.get("micro_step", 0)), op] = float(
                        cells[op]
                    )
    found = {
        (kind, row["rank"], row["name"], row["step"], row.get("micro_step", 0), op): value
        for kind in run.kinds
        for row in run.stats(kind).to_dict("records")
        for op, value in row.items()
        if isinstance(value, float)
    }
    assert found == expected


def test_msprobes_communication_rows_of_unequal_length(tmp_path):
    content = (
        "vpp_stage,name,step,norm,nans,shape,dtype\n"
        "0,w,0,0.5,0,[],torch.float32,nan,nan,nan\n"
        "send,nan,0,3,nan,nan,nan,nan,nan,nan\n"
        "all_reduce,1.5,0,0,nan,nan,nan,2,nan,nan\n"
    )
    frame = read(tmp_path, content, "other")
    assert frame["norm"].tolist() == [0.5]
    calls = load_run(tmp_path).stats("cc")
    assert calls["name"].tolist() == ["send.0", "all_reduce.0", "all_reduce.1"]
    assert calls["nans"].tolist() == [3, 0, 2]
