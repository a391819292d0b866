"""The public face of the dump."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Concatenate, Generic, ParamSpec

from monitor.config import ConfigSource
from monitor.config.dump_settings import DumpSettings, load_dump_settings
from monitor.config.fields import as_list, whole_number
from monitor.config.loading import config_path as path_of
from monitor.config.watcher import ConfigWatcher
from monitor.dumping.collector import Collector
from monitor.dumping.disk import Budget, step_directory, usable_root
from monitor.dumping.output import Output
from monitor.dumping.overflow import OverflowChoice
from monitor.dumping.stacks import Stacks
from monitor.messages import InputError, logger, warn

if TYPE_CHECKING:
    from monitor.pytorch.dump import GradProbe, RegisteredFunctions, Tracer

Arguments = ParamSpec("Arguments")


def _adapter() -> Any:
    from monitor.pytorch import dump  # loads the framework and numba

    return dump


class _AlsoOnClass(Generic[Arguments]):
    """msprobe has one debugger, so its users also write `PrecisionDebugger.start()`. That means the newest one."""

    def __init__(self, method: Callable[Concatenate[PrecisionDebugger, Arguments], None]) -> None:
        self._method = method

    def __get__(self, instance: PrecisionDebugger | None, owner: type) -> Callable[Arguments, None]:
        if instance is not None:
            return self._method.__get__(instance)

        @functools.wraps(self._method)
        def on_newest(*args: Any, **kwargs: Any) -> None:
            is_given = args and isinstance(args[0], PrecisionDebugger)
            return self._method(*args, **kwargs) if is_given else self._method(_newest(), *args, **kwargs)

        return on_newest


class PrecisionDebugger:
    """Dumps the calls between `start` and `stop`. Mistakes in the arguments raise; nothing else does."""

    _newest: ClassVar[PrecisionDebugger | None] = None

    def __init__(
        self,
        config_path: ConfigSource = None,
        task: str | None = None,
        dump_path: Any = None,
        level: str | None = None,
        step: Any = None,
        model: Any = None,
    ) -> None:
        """`config_path` is a JSON or YAML file, or a dict. The next four arguments override its keys."""
        if _is_model(step) or not (model is None or _is_model(model)):  # msprobe 8 has the model before the step
            step, model = model, step
        load = functools.partial(_load, task=task, dump_path=dump_path, level=level, step=step)
        path = path_of(config_path)
        watcher = ConfigWatcher(path, load) if path else None
        self._settings = settings = load(config_path)
        self._watcher = None if settings.dump_enable is None else watcher
        for key in settings.without_effect():
            warn(f"The config key {key!r} is accepted but has no effect.")
        self._root = usable_root(settings.dump_path)
        self._budget = Budget(settings.disk_budget_gb * 1e9)
        self._overflow = OverflowChoice(settings.overflow_check.overflow_nums)
        self._told: set[str] = set()
        self._stacks = Stacks()
        self._step = 0
        self._models: list[weakref.ref[Any]] = []
        self._tracer: Tracer | None = None
        self._grad_probe: GradProbe | None = None
        self._functions: RegisteredFunctions | None = None
        self._remember(model)
        PrecisionDebugger._newest = self

    @_AlsoOnClass
    def start(
        self,
        model: Any = None,
        token_range: Sequence[int] | None = None,
        rank_id: int | None = None,
        scheduled_tokens: Any = None,
    ) -> None:
        """Begins collecting, if this step and rank are chosen. `model` is remembered for later steps.

        `token_range` is the first and last call of the model to dump, counted from this `start`. `rank_id` names the
        directory of a process that has no process group. `scheduled_tokens` is unused.
        """
        models, tokens = self._remember(model), _token_range(token_range)
        if rank_id is not None:
            whole_number("rank_id", rank_id)
        self._reload()
        settings = self._settings
        if settings.task == "grad_probe":
            if self._grad_probe is None:
                self.monitor(model)
            return
        if not models and (settings.has_modules or tokens):
            need = "token_range" if tokens else f"The level {settings.real_level}"
            raise InputError(f"{need} needs the model: call start(model).")
        if tracer := self._tracer or self._open(rank_id):
            tracer.attach(models, tokens=tokens)

    @_AlsoOnClass
    def stop(self) -> None:
        """Stops collecting, and completes the files. A further `start` in the same step adds to them."""
        if self._tracer:
            self._tracer.detach()

    forward_backward_dump_end = stop

    @_AlsoOnClass
    def step(self) -> None:
        """Ends the step: the next calls go to the next directory, and are counted from 0 again."""
        self._close_step()
        self._step += 1

    @_AlsoOnClass
    def set_init_step(self, step: int) -> None:
        """Sets the number of the current step, as after resuming."""
        step = whole_number("step", step)
        self._close_step()
        self._step = step
        if self._grad_probe:
            self._grad_probe.restart_at(step)

    @_AlsoOnClass
    def save(self, variable: Any, name: str, save_backward: bool = True) -> None:
        """At the level debug, records a tensor, a number or a container of them, and the gradients that reach it."""
        if not isinstance(name, str) or not name:
            raise InputError(f"save() takes the value first and then its name, as text; the name was {name!r:.60}.")
        if self._settings.real_level == "debug" and (tracer := self._tracer or self._open(None)):
            tracer.save(variable, name, save_backward)

    @_AlsoOnClass
    def monitor(self, model: Any) -> None:
        """Starts the task grad_probe. It counts the optimizer's steps by itself."""
        if self._settings.task != "grad_probe":
            warn(f"monitor() has no effect, since the task is {self._settings.task} and not grad_probe.")
            return
        models = self._remember(model)
        _adapter().check_models(models)
        if self._grad_probe:
            self._step = self._grad_probe.step
            self._grad_probe.close()
        self._grad_probe = _adapter().GradProbe(self._settings, self._root, self._budget, models, self._step)

    @_AlsoOnClass
    def register_custom_api(self, module: Any, api: str, api_prefix: str | None = None) -> None:
        """Dumps the function `api` of `module` as `<api_prefix>.<api>`. The prefix defaults to the module's name."""
        if not (isinstance(api, str) and isinstance(api_prefix, str | None)):
            raise InputError('Give the function and the prefix by name, as in register_custom_api(ops, "fused_add").')
        self._registered().register(module, api, api_prefix)

    @_AlsoOnClass
    def restore_custom_api(self, module: Any, api: str) -> None:
        self._registered().restore(module, api)

    def close(self) -> None:
        """Ends the step, grad_probe and all registrations. Files are also completed when the process exits."""
        self._close_step()
        if self._functions:
            self._functions.restore_all()
        if self._grad_probe:
            self._grad_probe.close()

    def _remember(self, model: Any) -> list[Any]:
        if model is not None:
            models = as_list(model)
            _adapter().check_models(models)
            self._models = list(map(weakref.ref, models))
        return [alive for reference in self._models if (alive := reference()) is not None]

    def _registered(self) -> RegisteredFunctions:
        if self._functions is None:
            self._functions = _adapter().RegisteredFunctions(lambda: self._tracer)
        return self._functions

    def _reload(self) -> None:
        try:
            if self._watcher and not self._tracer and (edited := self._watcher.poll()):
                self._root, self._settings = usable_root(edited.dump_path), edited
                self._budget.limit = edited.disk_budget_gb * 1e9
        except InputError as error:
            logger.warning("The edited config is not used, and the last one stays in force. %s", error)

    def _open(self, rank_id: int | None) -> Tracer | None:
        adapter, settings = _adapter(), self._settings
        overflow = self._overflow if settings.task == "overflow_check" else None
        chosen = settings.covers(self._step, adapter.own_rank() if rank_id is None else rank_id)
        if not chosen or (overflow and overflow.left <= 0):
            return None
        self._overflow.start_step()
        tensors = adapter.TorchTensors(settings.calls.summary_mode)
        directory = step_directory(self._root, self._step, adapter.group_rank() if rank_id is None else rank_id)
        output = Output(directory, settings, tensors, self._budget, self._told)
        collector = Collector(settings, tensors, output, overflow)
        self._tracer = adapter.Tracer(collector, tensors, self._stacks, adapter.watch_for(collector, directory.parent))
        return self._tracer

    def _close_step(self) -> None:
        tracer, self._tracer = self._tracer, None
        if tracer:
            tracer.close()


def module_dump(module: Any, dump_name: str) -> None:
    """Until `module_dump_end`, the newest debugger dumps this module as `Module.<dump_name>`, and no API calls."""
    _adapter().check_models([module])
    if tracer := _newest()._tracer:
        tracer.begin_unit(module, str(dump_name))


def module_dump_end() -> None:
    if tracer := _newest()._tracer:
        tracer.end_unit()


def seed_all(seed: int = 1234, mode: bool = False, rm_dropout: bool = False, is_enhanced: bool = False) -> None:
    """Seeds `random`, NumPy, torch and its devices.

    `mode` allows deterministic algorithms only. `rm_dropout` sets every dropout probability to 0, until a later call
    without it.
    """
    if whole_number("seed", seed) >= 2**32:
        raise InputError(f"seed must be below 2**32, not {seed}.")
    if not all(isinstance(switch, bool) for switch in (mode, rm_dropout, is_enhanced)):
        raise InputError("mode, rm_dropout and is_enhanced must be True or False.")
    if is_enhanced:
        warn("is_enhanced is accepted but has no effect.")
    _adapter().seed_all(int(seed), mode, rm_dropout)


def _load(source: ConfigSource, **arguments: Any) -> DumpSettings:
    settings = load_dump_settings(source, **arguments)
    if settings.needs_npu:
        _adapter().check_npu(settings)
    return settings


def _newest() -> PrecisionDebugger:
    if PrecisionDebugger._newest is None:
        raise InputError("There is no debugger yet. Make one first, as in PrecisionDebugger(config_path).")
    return PrecisionDebugger._newest


def _is_model(value: Any) -> bool:
    return callable(value[0] if isinstance(value, list | tuple) and value else value)


def _token_range(given: Sequence[int] | None) -> range | None:
    if given is None:
        return None
    if isinstance(given, list | tuple) and len(given) == 2:
        first, last = (whole_number("Each end of token_range", end) for end in given)
        if first <= last:
            return range(first, last + 1)
    raise InputError(f"token_range must be [first, last], such as [0, 3], not {given!r:.60}.")
