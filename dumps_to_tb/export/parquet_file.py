"""One Parquet file of an export. All have the same columns, since most readers take the schema from the first."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import duckdb
import numpy as np
import pandas as pd

from dumps_to_tb import database
from monitor.records.histogram import bin_edges
from monitor.records.kinds import KEY_COLUMNS, KINDS
from monitor.records.table import Objects, Table

_OPS = (*dict.fromkeys(chain.from_iterable(kind.values for kind in KINDS.values())), "id")
_BINS = {"bin_lower": "DOUBLE[]", "bin_upper": "DOUBLE[]", "bin_count": "BIGINT[]"}
SCHEMA = {
    "name": "VARCHAR",
    **dict.fromkeys(KEY_COLUMNS, "BIGINT"),
    **dict.fromkeys(_OPS, "DOUBLE"),
    **dict.fromkeys(("shape", "dtype"), "VARCHAR"),
    **_BINS,
}
_BINS_PER_ROW = 8


def weight(table: Table) -> int:
    """In ordinary rows, of which a histogram takes the room of several."""
    return len(table) + sum(map(len, table.objects.get("bins", ()))) // _BINS_PER_ROW


def write_rows(table: Table, path: Path, further: Sequence[str]) -> list[str]:
    """Returns its columns beyond `SCHEMA`: `further`, and any other that somebody added to a CSV file."""
    cells: dict[str, Any] = {}
    terms = {column: f"NULL::{type_}" for column, type_ in (SCHEMA | dict.fromkeys(further, "DOUBLE")).items()}

    def given(column: Any) -> str:
        cells[label := f"c{len(cells)}"] = column
        return label

    terms["name"] = f"{given(_coded(table.name))}::VARCHAR"
    for key, column in table.keys.items():
        terms[key] = f"nullif({given(column)}, -1)::BIGINT"
    for op, values in table.values.items():
        number = f"coalesce({given(values)}, 'nan'::DOUBLE)"  # DuckDB takes pandas' NaN for NULL
        if op in table.missing:
            number = f"CASE WHEN NOT {given(table.missing[op])} THEN {number} END"
        is_taken = op not in _OPS and op.casefold() in (*SCHEMA, "kind", "rank")
        terms[f"csv_{op}" if is_taken else op] = number
    for title in table.objects.keys() & {"shape", "dtype"}:
        terms[title] = f"nullif({given(_coded(table.objects[title]))}::VARCHAR, '')"
    frames, source = {}, "cells"
    if "bins" in table.objects:
        frames["bins"], place = _flat_bins(table.objects["bins"]), given(np.arange(len(table)))
        # An aggregate keeps no order, and sorting each list is several times faster than `list(... ORDER BY)`.
        lists = "SELECT place, list_sort(list((lower, upper, count))) AS bins FROM bins GROUP BY place"
        source = f"cells LEFT JOIN ({lists}) ON place = {place} ORDER BY {place}"
        terms |= {title: f"coalesce([b[{i}] FOR b IN bins], [])::{_BINS[title]}" for i, title in enumerate(_BINS, 1)}
    selected = ", ".join(f"{term} AS {database.quoted(column)}" for column, term in terms.items())
    _copy(f"SELECT {selected} FROM {source}", path, cells=pd.DataFrame(cells, copy=False), **frames)
    return list(terms)[len(SCHEMA) :]


def _coded(texts: Objects) -> pd.Categorical:
    """So that DuckDB converts each distinct text once."""
    codes, distinct = pd.factorize(texts)
    return pd.Categorical.from_codes(codes, pd.Index(distinct, dtype=object))


def _flat_bins(histograms: Objects) -> pd.DataFrame:
    pairs = np.concatenate(list(histograms))
    lower, upper = bin_edges(pairs[:, 0])
    places = np.repeat(np.arange(len(histograms)), list(map(len, histograms)))
    return pd.DataFrame({"place": places, "lower": lower, "upper": upper, "count": pairs[:, 1]}, copy=False)


def _copy(query: str, path: Path, **frames: pd.DataFrame) -> None:
    try:
        with database.cursor(**frames) as own:
            own.execute(f"COPY ({query}) TO {database.literal(path)} (FORMAT parquet, COMPRESSION zstd)")
    except duckdb.IOException as error:  # a full disk is then told like any other, also from a worker
        raise OSError(str(error)) from error
