"""Every config key. The reference in the docs is generated from these fields."""

from __future__ import annotations

import re
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from monitor.config.fields import Count, PathText, Positive, Section, Text, listed
from monitor.diagnosis.settings import RuleSettings
from monitor.records.layout import parse_stamp


def _chosen(value: Any) -> Any:
    return ["any"] * value if isinstance(value, bool) else listed(value)


def _named(value: Any) -> Any:
    if not isinstance(value, list):
        return value
    for name in value:
        if not isinstance(name, str):
            raise ValueError(f"expected names, not {name!r:.40}. Put each in quotes")
    return dict.fromkeys(value)


def _share(value: Any) -> Any:
    if isinstance(value, str) and (found := re.fullmatch(r"\s*(\d{1,9}(?:\.\d*)?|\.\d+)\s*%\s*", value)):
        return float(found[1]) / 100
    if isinstance(value, str) or (isinstance(value, int | float) and value > 1):
        raise ValueError('expected a part of the training time up to 1, such as 0.02 or "2%"')
    return value


def _time_range(stamps: list[str]) -> list[str]:
    if len(stamps) not in (0, 2):
        raise ValueError("expected two time stamps, such as ['Dec03_21-34-40', 'Dec03_21-34-42']")
    for stamp in stamps:
        parse_stamp(stamp)
    return stamps


Op = Literal["norm", "min", "max", "mean", "zeros", "nans", "infs", "shape", "dtype", "id"]
Format = Literal["csv", "tensorboard", "api"]


class L2Targets(Section):
    attention_hook: list[str] | None = None
    linear_hook: list[str] | None = None
    moe_router_weight_hook: list[str] | None = None
    moe_router_logit_hook: list[str] | None = None


def _regular_expression(text: str) -> str:
    try:
        re.compile(text)
    except re.error as error:
        raise ValueError(f"{text[:100]!r} is no regular expression ({error}). Write a bracket as \\[") from None
    return text


class Communication(Section):
    enable: bool = False
    cc_codeline: list[Annotated[str, AfterValidator(_regular_expression)]] = []
    cc_pre_hook: bool = False
    cc_log_only: bool = False


class AlertArguments(Section):
    threshold: Annotated[float, Field(ge=0)] | None = None


class AlertRule(Section):
    rule_name: Literal["AnomalyTurbulence", "AnomalyNan"]
    args: AlertArguments | None = None

    @model_validator(mode="after")
    def _has_threshold(self) -> AlertRule:
        if self.rule_name == "AnomalyTurbulence" and (self.args is None or self.args.threshold is None):
            raise ValueError('AnomalyTurbulence needs a threshold, as in "args": {"threshold": 0.5}')
        return self


class Alert(Section):
    rules: list[AlertRule] = []
    dump: bool = False


class Settings(Section):
    xy_distribution: bool | None = None
    """Switch: module inputs and outputs, and their gradients."""
    wg_distribution: bool | None = None
    """Switch: weight gradients."""
    param_distribution: bool | None = None
    """Switch: parameters before and after the step."""
    mv_distribution: bool | None = None
    """Switch: optimizer state."""
    mg_direction: bool | None = None
    """Switch: sign agreement of gradient and momentum."""
    ur_distribution: bool | None = None
    """Switch: Adam's update and ratio. At every step when set to true, else on feature steps."""
    recording_l2_features: bool | None = None
    """Switch: stable rank, attention and the load of experts."""
    histograms: bool | None = None
    """Histograms of the activations, gradients and weights that are recorded."""
    updates: bool | None = None
    """The real change of each parameter."""
    buffers: bool | None = None
    """Buffers, such as running statistics."""
    monitor_mbs_grad: bool | None = None
    """`grad_unreduced` has a row for each micro-batch's own gradient, not one for their sum."""

    targets: Annotated[dict[str, dict[str, Any] | None], BeforeValidator(_named)] = {}
    """Modules to watch, as `{"name": {}}`, `{"stage:name": {}}` or a list of names. Empty: all."""
    all_xy: bool = False
    """Activations of every module, whatever `targets` says."""
    forward_only: bool = False
    """Activations without their gradients."""
    backward_only: bool = False
    """Gradients of activations only."""
    leave_graph_alone: bool = False
    """No hooks on modules, so that [`torch.compile`](compile.md) builds the graph that it would without a monitor.
    Gradients, weights and optimizer state are recorded; activations and attention are not."""
    l2_targets: L2Targets = L2Targets()
    """Lists of modules under `attention_hook`, `linear_hook`, `moe_router_weight_hook` and
    `moe_router_logit_hook`. Empty: attention and weight matrices are found automatically."""
    sa_order: Literal["s,b,h,d", "b,s,h,d"] = "s,b,h,d"
    """Axis order of q and k, where they are read from the inputs of an `attention_hook` target."""
    module_ranks: list[Count] = []
    """Ranks that record. Empty: all."""

    start_step: Count = 0
    """The first step to record."""
    step_interval: Positive = 1
    """Record every n-th step from `start_step`."""
    collect_times: Count = 100_000_000
    """Stop after this many recorded steps."""
    feature_interval: Positive | None = None
    """Steps between histograms, stable rank and attention: 50, or 1 with `recording_l2_features`."""
    overhead_budget: Annotated[float, BeforeValidator(_share), Field(gt=0, le=1)] | None = None
    """The time that the monitor may add, as a part of training's own: `0.02` or `"2%"`. It
    [thins what it records](budgets.md#time) to stay within that."""
    dynamic_on: bool | None = None
    """Turns recording on or off when the config file is edited during the job."""

    output_dir: PathText | None = None
    """Default: `$MONITOR_OUTPUT_DIR`, else `./monitor_output`."""
    run_id: Text | None = None
    """Launches with the same `run_id` are one run."""
    append_output: Annotated[list[str], AfterValidator(_time_range)] = []
    """Two stamps such as `Dec03_21-34-40`: each rank continues in its directory from that range."""
    format: Annotated[list[Format], BeforeValidator(listed), Field(min_length=1)] | None = None
    """`csv`, `tensorboard`, `api` or a list. Default: CSV, and an event file with the headlines."""
    ops: Annotated[list[Op], BeforeValidator(listed)] = []
    """Statistics to write, from `norm`, `min`, `max`, `mean`, `zeros`, `nans`, `infs` and `id` (the value of a
    0-d tensor). Empty: all but `id`. `shape` and `dtype` are always written."""
    eps: Annotated[float, Field(ge=0, allow_inf_nan=False)] = 1e-8
    """`zeros` is the fraction of magnitudes below this."""
    ndigits: Annotated[Positive, Field(le=20)] = 6
    """Significant digits in CSV files."""
    step_count_per_record: Annotated[Positive, Field(le=1_000_000)] = 1000
    """Steps in one CSV file."""
    disk_budget_gb: Annotated[float, Field(gt=0, le=1e9)] | None = None
    """What the run may take, over all its ranks and launches. [Old healthy steps are thinned](budgets.md#disk) to stay
    within that. Default: no limit."""
    squash_name: bool = False
    """Write msprobe's short names, such as `layers.0.fc1` for `decoder.layers.0.fc1`."""
    print_struct: bool = False
    """Write `module_struct.json` after the first recorded step. Training goes on."""
    stack_info: bool = False
    """Write each module's call stack to `stack_info.csv`, once."""

    rules: RuleSettings = RuleSettings()  # type: ignore[valid-type]
    """By rule name: false to switch it off, or its [options](diagnosis.md#tuning)."""
    stop_on: Annotated[list[str], BeforeValidator(_chosen)] = []
    """Rules, `error` or `any`: their findings raise `TrainingStopped` instead of updating the weights."""
    skip_on: Annotated[list[str], BeforeValidator(_chosen)] = []
    """Rules, `error` or `any`: their findings skip the step's update."""
    replay: bool | None = None
    """[Finds the call](replay.md) that made a NaN or Inf. Default: on for a model on the CPU. On a device it costs
    two synchronisations a micro-step."""
    alert: Alert = Alert()
    """msprobe's [alert rules](alerts.md)."""
    cc_distribution: Communication = Communication()
    """[Inputs and outputs of collectives](stacks.md#communication)."""

    @model_validator(mode="after")
    def _can_be_thinned(self) -> Settings:
        if self.disk_budget_gb is not None and "tensorboard" in (self.format or ()):
            raise ValueError("disk_budget_gb cannot thin event files. Leave out format, and use csv2tb to make them")
        return self
