"""The writer keeps the fixed part of its lines between steps. Python's csv module says what it wrote."""

import csv
import random

from records.written_runs import table

from monitor.records.csv_writer import CsvFiles

NAMES = ["fc", "100%", "%d %s", 'a,"b"', "%%"]


def test_whatever_changes_from_step_to_step_is_written(tmp_path):
    draw, files, expected = random.Random(0), CsvFiles(tmp_path, launch=3), []
    choices = {
        "names": [NAMES, NAMES[::-1], NAMES[:2]],
        "shape": ["[2, 3]", "[7]"],
        "call": [0, 1],
        "nans": [0, 5],
        "is_missing": [False, True],
        "ndigits": [3, 6],
    }
    now = {key: options[0] for key, options in choices.items()}
    for step in range(200):
        key = draw.choice(list(choices))
        now[key], norm = draw.choice(choices[key]), draw.random()
        missing = {"norm": True} if now["is_missing"] else None
        rows = table(
            "actv", step, now["names"], now["shape"], {"call": now["call"]}, missing, norm=norm, nans=now["nans"]
        )
        files.write(rows, step, 1000, now["ndigits"])
        cells = ["" if missing else f"{norm:.{now['ndigits']}g}", now["nans"], now["shape"], "torch.float32"]
        expected += [list(map(str, [0, name, step, 0, *cells, now["call"], 3])) for name in now["names"]]
    files.close()
    with (tmp_path / "actv_0-999.csv").open(newline="") as file:
        assert list(csv.reader(file))[1:] == expected
