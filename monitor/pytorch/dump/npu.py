"""What only an Ascend NPU can dump: the kernels of one call, and the calls that set the overflow register."""

from __future__ import annotations

import json
from pathlib import Path

import torch
from torch import Tensor

from monitor.config.dump_settings import DumpSettings
from monitor.dumping.collector import Call, Collector
from monitor.dumping.values import NULL, Deferred
from monitor.dumping.watch import Watch
from monitor.messages import InputError, logger
from monitor.pytorch import npu
from monitor.pytorch.measure import fetch
from monitor.pytorch.npu import register
from monitor.records.dump import EntryName
from monitor.records.json_file import write_json


def check_settings(settings: DumpSettings) -> None:
    if settings.extra_apis:
        raise InputError("extra_apis is for MindSpore. On PyTorch, name a function with register_custom_api().")
    calls = settings.calls
    if settings.level == "L2" and (settings.task != "tensor" or calls.scope or not _is_one_api(calls.list)):
        raise InputError(
            "On PyTorch, the level L2 needs the task tensor with no scope, and in tensor.list the full name of one API "
            "entry that is no collective, such as Functional.linear.0.backward."
        )
    if settings.needs_npu and (npu.backend() is None or not npu.backend().is_available()):
        what, other = ("level L2", "L1") if settings.level == "L2" else ("task nan_check", "overflow_check")
        raise InputError(f"The {what} needs an Ascend NPU: import torch_npu first. Elsewhere, use {other}.")


def _is_one_api(names: list[str]) -> bool:
    name = EntryName.parse(names[0] if len(names) == 1 else "")
    return name.direction in ("forward", "backward") and not name.is_module and name.prefix != "Distributed"


def watch_for(collector: Collector, step_directory: Path) -> Watch | None:
    if collector.settings.level == "L2":
        return KernelDump(collector, step_directory)
    return NanCheck(collector) if collector.settings.task == "nan_check" else None


class KernelDump:
    """CANN dumps every kernel that runs while its switch is on, so the device is drained on both sides of the call."""

    def __init__(self, collector: Collector, directory: Path) -> None:
        self._collector = collector
        self._directory = directory
        self._is_on = False

    def before(self, call: Call) -> None:
        calls, device = self._collector.settings.calls, npu.backend()
        if call.name not in calls.list:
            return
        sides = [side for side in ("input", "output") if calls.wants(side)]
        options = {"dump_list": [{}], "dump_path": str(self._directory), "dump_op_switch": "on"}
        path = self._directory / f"kernel_config_{device.current_device()}.json"
        write_json(path, {"dump": options | {"dump_mode": sides[0] if len(sides) == 1 else "all"}})
        device.synchronize()
        device.init_dump()
        self._is_on = True
        try:
            device.set_dump(str(path))
        except Exception:
            self.finish()
            raise
        call.content["kernel_config"] = json.dumps(path.name)

    def after(self, call: Call) -> None:
        if call.name in self._collector.settings.calls.list:
            self.finish()

    def finish(self) -> None:
        if self._is_on:
            self._is_on = False
            try:
                npu.backend().synchronize()
            finally:
                npu.backend().finalize_dump()


class NanCheck:
    """The register is not ours to clear, so a call that finds it set cannot be judged."""

    def __init__(self, collector: Collector) -> None:
        self._collector = collector
        self._before: dict[Call, Tensor] = {}

    def before(self, call: Call) -> None:
        device = npu.backend()
        if not device.is_initialized() or device.is_current_stream_capturing():
            return
        if register.is_in_use():
            self._before[call] = register.read(torch.device("npu", device.current_device()))
        else:
            self._collector.output.gap(
                "mode", "is_nan is null, since the NPU is in INF_NAN mode. There, use the task overflow_check."
            )

    def after(self, call: Call) -> None:
        before = self._before.pop(call, None)
        if before is None:
            call.content["is_nan"] = NULL
            return
        flags = fetch(torch.stack([before, register.read(before.device)]))
        self._collector.defer(call, "is_nan", Deferred(flags, lambda found: self._verdict(call.name, *found)))

    def finish(self) -> None:
        self._before.clear()

    def _verdict(self, name: str, before: float, after: float) -> str:
        if before and after:
            self._collector.output.gap(
                "register",
                f"is_nan is null from {name} on, while the overflow register stays set. "
                "torch_npu.npu.clear_npu_overflow_flag() clears it.",
            )
            return NULL
        if after:
            logger.warning("%s overflowed on the NPU.", name)
        return json.dumps(bool(after))
