"""The level L2: sets up MindSpore's own dump of kernels, and reads each step's files back into the usual ones."""

from __future__ import annotations

import os
import shutil
from pathlib import Path
from typing import Any, ClassVar

import mindspore as ms
import numpy as np
from mindspore._c_expression import _set_init_iter

from monitor.config.dump_settings import DumpSettings
from monitor.dumping.collector import Collector
from monitor.messages import InputError
from monitor.mindspore.arrays import device_target, wait
from monitor.mindspore.process import own_rank
from monitor.records.json_file import write_json
from monitor.records.kernel_dump import kernel_directories
from monitor.records.kernel_entries import kernel_entries

_VARIABLE = "MINDSPORE_DUMP_CONFIG"
_OFF = 2_000_000_000
"""MindSpore dumps the iterations below this one, and we tell it which it is in."""
_NOTHING = (
    "No kernel was dumped. Make the debugger before any graph is compiled; only compiled graphs have kernels to "
    "dump; and each name in list must be a kernel's type, its full name, or name-regex(<pattern>)."
)


def is_whole_graph() -> bool:
    return device_target() == "Ascend" and ms.get_context("jit_level") == "O2"


def kernel_config(settings: DumpSettings, path: Path, device: str, whole_graph: bool) -> dict[str, Any]:
    calls = settings.calls
    # The CPU has no statistics of its own, so we take them from its tensors.
    summarises = settings.task == "statistics" and device != "CPU" and not calls.tensor_list
    chosen = "|".join(f"{span[0]}-{span[-1]}" if len(span) > 1 else str(span[0]) for span in settings.step)
    common: dict[str, Any] = {
        "op_debug_mode": 0,
        "dump_mode": int(bool(calls.list)),
        "path": str(path),
        "net_name": "Net",
        "iteration": chosen or "all" if whole_graph else f"0-{_OFF - 1}",
        "saved_data": "statistic" if summarises else "tensor",
        "input_output": 0 if calls.wants("input") and calls.wants("output") else 1 if calls.wants("input") else 2,
        "kernels": calls.list,
        "support_device": list(range(8)),
    }
    if whole_graph:
        return {"common_dump_settings": common | {"file_format": "npy"}}
    kernel_by_kernel: dict[str, Any] = {"enable": True, "trans_flag": True}
    if summarises:
        on_device = calls.device == "device"
        more = [] if on_device else ["nan count", "negative inf count", "positive inf count"]
        more += ["md5"] if calls.summary_mode != "statistics" and not on_device else []
        common["statistic_category"] = ["max", "min", "avg", "l2norm", *more]
        kernel_by_kernel["stat_calc_mode"] = "device" if on_device else "host"
        kernel_by_kernel["device_stat_precision_mode"] = "low" if calls.precision == "low" else "high"
    return {"common_dump_settings": common, "e2e_dump_settings": kernel_by_kernel}


class KernelDump:
    _in_force: ClassVar[dict[str, Any] | None] = None
    """MindSpore reads its config once in a process."""

    def __init__(self, settings: DumpSettings, root: Path) -> None:
        if settings.task not in ("statistics", "tensor") or settings.calls.scope:
            raise InputError("On MindSpore, the level L2 needs the task statistics or tensor, and no scope.")
        self._whole_graph = is_whole_graph()
        earlier = KernelDump._in_force
        own_path = root / "kernels" / f"process_{own_rank()}"
        self._path = Path(earlier["common_dump_settings"]["path"]) if earlier else own_path
        config = kernel_config(settings, self._path, device_target(), self._whole_graph)
        if earlier is None:
            self._configure(config)
        elif earlier != config:
            raise InputError("A process has one kernel dump, and an earlier debugger chose other kernels or sides.")
        self._running: tuple[int, Collector] | None = None
        self._switch(_OFF)

    def start(self, step: int, collector: Collector) -> None:
        self._running = step, collector
        self._switch(step)

    def stop(self) -> None:
        if self._running is None:
            return
        (step, collector), self._running = self._running, None
        try:
            wait()
        finally:
            self._switch(_OFF)
        with collector.lock:
            try:
                self._read_back(step, collector)
            except Exception as error:
                collector.output.fail(error)

    def _configure(self, config: dict[str, Any]) -> None:
        if os.environ.get(_VARIABLE):
            raise InputError(f"{_VARIABLE} is set, and the level L2 sets it too. Unset it, or choose another level.")
        file = self._path / f"kernel_{'graph' if self._whole_graph else 'kbyk'}_dump.json"
        try:
            shutil.rmtree(self._path, ignore_errors=True)  # an earlier job's
            self._path.mkdir(parents=True, exist_ok=True)
            write_json(file, config)
        except OSError as error:
            raise InputError(f"Cannot write {file}: {error.strerror}. Choose another dump_path.") from error
        os.environ.update(dict.fromkeys([_VARIABLE, *["MS_ACL_DUMP_CFG_PATH"] * self._whole_graph], str(file)))
        KernelDump._in_force = config

    def _switch(self, iteration: int) -> None:
        if not self._whole_graph:
            _set_init_iter(min(iteration, _OFF))

    def _read_back(self, step: int, collector: Collector) -> None:
        output, settings, damage = collector.output, collector.settings, list[str]()
        directories = [one for key, found in kernel_directories(self._path).items() if key[0] == step for one in found]

        def keep(stem: str, _: Path, array: np.ndarray) -> str | None:
            is_kept = settings.task == "tensor" or collector.filter.saves_tensors(stem)
            return output.save(stem, array) if is_kept else None

        checksums = settings.calls.summary_mode != "statistics"
        for entry in kernel_entries(directories, keep, damage, number=collector.next_number, checksums=checksums):
            output.add(*entry)
        if damage or not directories:
            output.gap("kernels", damage[0] if damage else _NOTHING)
        # A whole graph's files may still be on their way.
        for directory in () if self._whole_graph else directories:
            shutil.rmtree(directory, ignore_errors=True)
