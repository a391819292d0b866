"""Every key of the debugger's config. The reference in the docs is generated from these fields."""

from __future__ import annotations

import re
from itertools import pairwise
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    InstanceOf,
    ValidationInfo,
    field_validator,
    model_validator,
)

from monitor.config.fields import PathText, Section, Text, listed, whole
from monitor.config.loading import ConfigSource, load
from monitor.records.dump import EntryName

_SPAN = re.compile(r"\s*([0-9]{1,18})\s*(?:-\s*([0-9]{1,18})\s*)?")
_NOT_OFFERED = {
    "diff_check": 'dump both runs with "summary_mode": "md5", and run trainermon compare',
    "acc_check": "use the task run_ut, or dump and run trainermon check",
    **dict.fromkeys(("free_benchmark", "exception_dump"), "use the task statistics or tensor"),
}
_OTHER_MODE = {"forward": "backward", "backward": "forward", "input": "output", "output": "input"}
_COUNTED = ("zero", "negative zero", "positive zero", "nan", "negative inf", "positive inf")
_SUMMARIES = ("max", "min", "mean", "l2norm", "count", *(f"{kind} count" for kind in _COUNTED), "hash", "md5")
_WITHOUT_EFFECT = ("enable_dataloader", "load", "slice", "request_id", "bench_path")


def _span(value: Any) -> range:
    found = _SPAN.fullmatch(str(whole(value))) if isinstance(value, int | float | str) else None
    if not found or int(found[1]) > int(found[2] or found[1]):
        raise ValueError(f'expected a number from 0 or a rising range such as "4-6", not {str(value)[:40]!r}')
    return range(int(found[1]), int(found[2] or found[1]) + 1)


def _one_or_more(value: Any) -> Any:
    return [] if value is None else [value] if isinstance(value, int | str) else value


def _offered(value: Any) -> Any:
    if isinstance(value, str) and value in _NOT_OFFERED:
        raise ValueError(f"{value} is not offered: {_NOT_OFFERED[value]}")
    return value


def _entry_names(names: list[str]) -> list[str]:
    for name in names:
        if EntryName.parse(name).direction not in ("forward", "backward"):
            raise ValueError(
                f"{name[:100]!r} is no full entry name, such as Torch.add.0.forward or Module.fc.Linear.forward.0; "
                "for a part of a name use list"
            )
    return names


def _one_summary(value: Any) -> Any:
    if not isinstance(value, list):
        return value
    for name in value:
        if name not in _SUMMARIES:
            raise ValueError(f"{name!r:.40} is none of {', '.join(_SUMMARIES)}")
    return "md5" if {"md5", "hash"} & set(value) else "statistics"


def _rising(bounds: list[float]) -> list[float]:
    if any(left >= right for left, right in pairwise(bounds)):
        raise ValueError("the numbers must rise, as in [-1, 0, 1]")
    return bounds


def _limit(count: int) -> int:
    if count != -1 and count < 1:
        raise ValueError("expected a number from 1, or -1 for no limit")
    return count


Spans = Annotated[list[Annotated[InstanceOf[range], BeforeValidator(_span)]], BeforeValidator(_one_or_more)]
Names = Annotated[list[Text], BeforeValidator(_one_or_more)]
DataModes = Annotated[list[Literal["all", "forward", "backward", "input", "output"]], BeforeValidator(listed)]
Task = Literal["statistics", "tensor", "structure", "overflow_check", "nan_check", "grad_probe", "run_ut"]


class Calls(Section):
    scope: Annotated[Names, Field(max_length=2), AfterValidator(_entry_names)] = []
    """Two full entry names: everything from the first to the second is dumped."""
    list: Names = []
    """Parts of entry names. At level mix, a matching module brings everything inside it."""
    data_mode: DataModes = ["all"]
    """`all`, or any of `forward`, `backward`, `input` and `output`. A pair that is not mentioned means both."""
    summary_mode: Annotated[Literal["statistics", "md5", "xor"], BeforeValidator(_one_summary)] = "statistics"
    """`md5` adds a CRC-32 of each tensor's bytes. `xor` writes their XOR in place of the statistics. A list of
    MindSpore's statistics means `md5` if it holds `md5` or `hash`, and else `statistics`."""
    tensor_list: Names = []
    """Parts of the names of entries whose tensors are saved, also under the task statistics."""

    # msprobe's, for other frameworks, kernels and services.
    file_format: Any = None
    device: Any = None
    precision: Any = None
    slice: Any = None
    request_id: Any = None
    bench_path: Any = None
    diff_nums: Any = None
    online_run_ut: Any = None
    online_run_ut_recompute: Any = None
    nfs_path: Any = None
    host: Any = None
    port: Any = None
    tls_path: Any = None

    def wants(self, mode: str) -> bool:
        return "all" in self.data_mode or mode in self.data_mode or _OTHER_MODE[mode] not in self.data_mode


class Overflow(Section):
    overflow_nums: Annotated[int, BeforeValidator(whole), AfterValidator(_limit)] = 1
    """Entries to keep, over all steps; -1 for no limit."""
    check_mode: Literal["all", "aicore", "atomic"] = "all"


class GradProbe(Section):
    grad_level: Literal["L0", "L1", "L2"] = "L1"
    """`L0`: statistics and a checksum. `L1`: statistics and direction files. `L2`: those, and a histogram."""
    param_list: Names = []
    """Exact names of parameters. Empty: all."""
    bounds: Annotated[
        list[Annotated[float | int, Field(allow_inf_nan=False)]], Field(max_length=1000), AfterValidator(_rising)
    ] = [-1, 0, 1]
    """The edges of the histogram."""


class ApiGroup(Section):
    prefix: Text
    """The first part of its entries' names."""
    owner: Text
    """The dotted path of a module or a class, which the program has imported by `start`."""
    names: Names = ["[!_]*"]
    """Functions, or patterns with `*`. By default, all that are public."""
    skip: Names = []
    """Those among them to leave alone."""
    communicates: bool = False
    """Whether they are collectives, whose results are read once their handle's `wait` returns."""


class DumpSettings(Section):
    task: Annotated[Task, BeforeValidator(_offered)] = "statistics"
    """`statistics`, `tensor`, `structure`, `overflow_check`, `nan_check`, `grad_probe` or `run_ut`. Its options go
    under its name."""
    dump_path: PathText = "./dump_path"
    """The output directory."""
    level: Literal["L0", "L1", "L2", "mix", "debug"] = "L1"
    """`L0`: modules. `L1`: APIs. `mix`: both. `L2`: the NPU's kernels for one API call. `debug`: only what is given to
    `save`."""
    step: Spans = []
    """Numbers, and ranges such as `"4-6"`. Empty: all."""
    rank: Spans = []
    """As `step`."""
    risk_level: Literal["ALL", "FOCUS", "CORE"] = "ALL"
    """`FOCUS` leaves out calls that only view, move or make tensors. `CORE` also leaves out comparisons and
    selections."""
    extra_info: bool = True
    """False leaves out `stack.json` and `construct.json`."""
    dump_enable: bool | None = None
    """If present, the file is read again at each `start`, and this key switches dumping on and off. Edits of
    `overflow_nums` and of the keys of online checking have no effect."""
    disk_budget_gb: Annotated[float, Field(gt=0, le=1e9)] = 50
    """What one debugger may write, over all steps. Tensor files stop at nine tenths of it."""
    framework: Literal["pytorch", "mindspore"] | None = None
    """Needed only where both are imported and no model is given."""
    extra_apis: Annotated[list[ApiGroup], Field(max_length=100)] = []
    """MindSpore: more [groups of functions](mindspore-dumps.md#the-list-of-apis) to dump."""

    statistics: Calls = Calls()
    tensor: Calls = Calls()
    overflow_check: Overflow = Overflow()
    nan_check: Calls = Calls()
    grad_probe: GradProbe = GradProbe()

    # msprobe's. The first three ask for what is always done; its bundled config has a section for every task.
    async_dump: bool = False
    precision: Literal["low", "high"] = "high"
    custom_op_namespaces: Names = []
    enable_dataloader: bool = False
    load: Any = None
    structure: Any = None
    diff_check: Any = None
    run_ut: Any = None
    acc_check: Any = None
    free_benchmark: Any = None
    exception_dump: Any = None

    @field_validator("nan_check", mode="before")
    @classmethod
    def _only_if_used(cls, section: Any, known: ValidationInfo) -> Any:
        return section if known.data.get("task") == "nan_check" else {}

    @model_validator(mode="after")
    def _is_consistent(self) -> DumpSettings:
        if self.level == "debug" and self.task == "overflow_check":
            raise ValueError("the level debug needs the task statistics or tensor")
        if self.task == "nan_check" and self.level not in ("L1", "mix"):
            raise ValueError("the task nan_check needs the level L1 or mix")
        for name in self.calls.scope:
            if not (self.has_modules if EntryName.parse(name).is_module else self.has_apis):
                raise ValueError(f"{self.task}.scope: level {self.level} has no entry such as {name}; use level mix")
        return self

    @property
    def calls(self) -> Calls:
        return getattr(self, self.task) if self.task in ("statistics", "tensor", "nan_check") else _ALL_CALLS

    @property
    def needs_npu(self) -> bool:
        return self.level == "L2" or self.task == "nan_check"

    @property
    def real_level(self) -> str:
        return "mix" if self.task == "structure" and self.level != "L0" else self.level

    @property
    def has_modules(self) -> bool:
        return self.real_level in ("L0", "mix")

    @property
    def has_apis(self) -> bool:
        return self.real_level in ("L1", "L2", "mix")

    def covers(self, step: int, rank: int) -> bool:
        choices = ((step, self.step), (rank, self.rank))
        return self.dump_enable is not False and all(
            not spans or any(number in span for span in spans) for number, spans in choices
        )

    def without_effect(self) -> list[str]:
        return [key for key in _WITHOUT_EFFECT if getattr(self, key, None) or getattr(self.calls, key, None)]


_ALL_CALLS = Calls()


def load_dump_settings(source: ConfigSource, **arguments: Any) -> DumpSettings:
    given = {key: value for key, value in arguments.items() if value is not None}
    return load(DumpSettings, source, '{"task": "statistics", "dump_path": "dump"}', **given)
