"""A run as pandas DataFrames."""

from __future__ import annotations

import os
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from dumps_to_tb.discovery import RunFiles
from dumps_to_tb.merging import merged
from dumps_to_tb.report import diagnose
from dumps_to_tb.selection import choose, known_kind, runs_at
from dumps_to_tb.store import RunStore
from dumps_to_tb.tables import by_step, concatenate
from dumps_to_tb.verdicts import Rules
from monitor.config import ConfigSource
from monitor.diagnosis import RuleFunction
from monitor.messages import InputError, did_you_mean, warn
from monitor.records.histogram import bin_edges
from monitor.records.incidents import Incident
from monitor.records.kinds import HISTOGRAM_PREFIX, kind_of
from monitor.records.table import Bools, Floats, Ints, Table, object_column

_KEY_ORDER = ("rank", "pipeline", "vpp_stage", "name", "step", "micro_step", "call", "head")


def load_run(path: str | os.PathLike[str], *, run_id: str | None = None, launch: int | str | None = None) -> Run:
    """All ranks of the newest run in an output directory, TrainerMon's or msprobe's.

    `path` may also be one rank's directory, or a directory that holds one output directory. `run_id` picks
    another run. `launch` picks one launch, with the steps that later ones ran again: its id, or its place in the
    run (from 0, or negative from the end).
    """
    return Run(choose(runs_at(path), run_id, launch))


class Run:
    """Made by `load_run`. A file is read when it is first needed, and not again."""

    def __init__(self, files: RunFiles) -> None:
        self._files = files
        self._store = RunStore(files)

    def __repr__(self) -> str:
        return f"<Run {self.run_id!r} in {self.path}: ranks {self.ranks}, launches {self.launches}>"

    @property
    def path(self) -> Path:
        """The output directory."""
        return self._files.root

    @property
    def run_id(self) -> str:
        return self._files.run_id

    @property
    def ranks(self) -> list[int]:
        return self._files.ranks

    @property
    def launches(self) -> list[str]:
        """Their ids, oldest first."""
        return self._files.launch_ids

    @property
    def kinds(self) -> list[str]:
        return self._store.kinds()

    @property
    def incidents(self) -> list[Incident]:
        """Of all ranks, the earliest cause first."""
        return list(self._store.verdict.incidents)

    def diagnose(self, config: ConfigSource = None, rules: Iterable[RuleFunction] = ()) -> list[Incident]:
        """Runs the rules over the stored rows, a step at a time, whatever incidents the job stored.

        `config` is a dict or a path; its `rules` replace those that the job ran with. `rules` are your own functions.
        """
        return diagnose(self._files, Rules.of(config, rules)).verdict.incidents

    def stats(
        self,
        kind: str,
        *,
        names: str | Iterable[str] | None = None,
        steps: int | Iterable[int] | None = None,
        ranks: int | Iterable[int] | None = None,
        merge_ranks: bool = False,
    ) -> pd.DataFrame:
        """Columns `rank, vpp_stage, name, step, [micro_step, call, head]`, one for each op, and `shape, dtype`.

        Rows are in order of step, rank and execution. `merge_ranks` gives one row for all ranks, and no `rank`:
        replicas count once; shards, and what each rank computed from its own batch, are combined. The stages of a
        pipeline stay apart, in a column `pipeline`.
        """
        table = self._select(known_kind(kind, self._candidates(kind)), names, steps, ranks, merge_ranks)
        return _frame(
            table, {**table.values, **{k: table.objects[k] for k in ("shape", "dtype") if k in table.objects}}
        )

    def histograms(
        self,
        kind: str,
        *,
        names: str | Iterable[str] | None = None,
        steps: int | Iterable[int] | None = None,
        ranks: int | Iterable[int] | None = None,
        merge_ranks: bool = False,
    ) -> pd.DataFrame:
        """As `stats`, with columns `edges` and `counts` (arrays, as from `numpy.histogram`), `min, max, nans, infs`.

        Only finite values are in `counts`. Exact zeros have a bin whose two edges are 0.
        """
        kinds = [k.removeprefix(HISTOGRAM_PREFIX) for k in self.kinds if k.startswith(HISTOGRAM_PREFIX)]
        kind = kind.removeprefix(HISTOGRAM_PREFIX)
        if kind not in kinds:
            known = f"It has them for: {', '.join(kinds)}." if kinds else "It has none at all."
            raise InputError(f"The run has no histograms of {kind!r}.{did_you_mean(kind, kinds)} {known}")
        table = self._select(HISTOGRAM_PREFIX + kind, names, steps, ranks, merge_ranks)
        pairs = [_edges_and_counts(bins) for bins in table.objects.get("bins", ())]
        edges, counts = (object_column([pair[part] for pair in pairs]) for part in (0, 1))
        return _frame(table, {"edges": edges, "counts": counts, **table.values})

    def _candidates(self, kind: str) -> list[str]:
        """Listing all kinds reads msprobe's `other` files, whose damage should not stand in the way of the rest."""
        return [kind] if kind in self._store.named_kinds() else self.kinds

    def _select(self, kind: str, names: Any, steps: Any, ranks: Any, merge_ranks: bool) -> Table:
        wanted_ranks = self.ranks if ranks is None else sorted(set(_integers("ranks", ranks)))
        if absent := [rank for rank in wanted_ranks if rank not in self._files.by_rank]:
            warn(f"The run has no rank {absent[0]}. Its ranks: {self.ranks}.")
        whole = {rank: table for rank in wanted_ranks if (table := self._store.table(kind, rank))}
        if names is not None:
            names = [names] if isinstance(names, str) else list(names)
            known = {name for table in whole.values() for name in table.name}
            if absent_names := [name for name in names if name not in known]:
                warn(f"No row of {kind} is named {absent_names[0]!r}.{did_you_mean(str(absent_names[0]), known)}")
        if steps is not None and not isinstance(steps, range):
            steps = _integers("steps", steps)
        tables = []
        for rank, table in whole.items():
            if names is not None:
                table = table.take(pd.Index(table.name, dtype=object).isin(names))
            if steps is not None:
                table = table.take(_among(table.keys["step"], steps))
            tables.append(_with_rank(table, rank))
        if not tables:
            return _empty(kind) if merge_ranks else _with_rank(_empty(kind), 0)
        table = by_step(concatenate(tables))
        if not merge_ranks:
            return table
        descriptions = self._files.descriptions
        needs_weights = kind == "update" and "param_origin" in self.kinds and any(one.shards for one in descriptions)
        weights = self._select("param_origin", names, steps, ranks, True) if needs_weights else None
        return merged(table, descriptions, weights)


def _integers(argument: str, given: Any) -> list[int]:
    items = list(given) if isinstance(given, Iterable) else [given]
    if not all(isinstance(item, int | np.integer) for item in items):
        raise InputError(f"{argument} must be a whole number, or a list or range of them, not {given!r}.")
    return items


def _among(steps: Ints, wanted: range | list[int]) -> Bools:
    """A range may be far too long to list."""
    if isinstance(wanted, range):
        wanted = [step for step in np.unique(steps).tolist() if step in wanted]
    return np.isin(steps, wanted)


def _with_rank(table: Table, rank: int) -> Table:
    return replace(table, keys={**table.keys, "rank": np.full(len(table), rank, np.int64)})


def _empty(kind: str) -> Table:
    keys = {key: np.empty(0, np.int64) for key in ("vpp_stage", "step", *kind_of(kind).keys)}
    return Table(kind, object_column([]), keys, {op: np.empty(0) for op in kind_of(kind).values})


def _frame(table: Table, columns: dict[str, Any]) -> pd.DataFrame:
    keys = {"name": table.name, **table.keys}
    return pd.DataFrame({key: keys[key] for key in _KEY_ORDER if key in keys} | columns, copy=True)


def _edges_and_counts(pairs: Ints) -> tuple[Floats, Ints]:
    """An empty bin fills each space between two that are in use."""
    lower, upper = bin_edges(pairs[:, 0])
    spaced = np.flatnonzero(lower[1:] > upper[:-1]) + 1
    return np.concatenate([lower[:1], np.insert(upper, spaced, lower[spaced])]), np.insert(pairs[:, 1], spaced, 0)
