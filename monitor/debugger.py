"""The public face of the dump."""

from __future__ import annotations

import functools
import sys
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Concatenate, Generic, ParamSpec, TypeVar

from monitor.config import ConfigSource
from monitor.config.dump_settings import DumpSettings, load_dump_settings
from monitor.config.fields import as_list, whole_number
from monitor.config.loading import config_path as path_of
from monitor.config.online_settings import sender_settings
from monitor.config.watcher import ConfigWatcher
from monitor.dumping.collector import Collector
from monitor.dumping.disk import Budget, step_directory, usable_root
from monitor.dumping.disk_thread import DiskThread
from monitor.dumping.grad_probe import GradProbe
from monitor.dumping.output import Output
from monitor.dumping.overflow import OverflowChoice
from monitor.dumping.registered import RegisteredFunctions
from monitor.dumping.seeding import seed_python
from monitor.dumping.stacks import Stacks
from monitor.dumping.step_files import StepFiles
from monitor.dumping.tracer import Tracer
from monitor.frameworks import Framework, framework_of
from monitor.messages import InputError, logger, warn

if TYPE_CHECKING:
    from monitor.accuracy.online.sender import Sender

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def _adapter(framework: Framework) -> Any:
    """Loads the framework, and numba."""
    if framework == "mindspore":
        from monitor.mindspore import dump as on_mindspore

        return on_mindspore
    from monitor.pytorch import dump as on_pytorch

    return on_pytorch


def _sender_for(settings: DumpSettings) -> Sender | None:
    """None for a dump that goes to files."""
    if (online := sender_settings(settings)) is None:
        return None
    from monitor.accuracy.online.sender import Sender

    return Sender(settings, online)


class _AlsoOnClass(Generic[Arguments, Result]):
    """msprobe has one debugger, so its users also write `PrecisionDebugger.start()`. That means the newest one."""

    def __init__(self, method: Callable[Concatenate[PrecisionDebugger, Arguments], Result]) -> None:
        self._method = method

    def __get__(self, instance: PrecisionDebugger | None, owner: type) -> Callable[Arguments, Result]:
        if self._method.__name__ in ("save", "save_grad") and _is_asked_by_compiler():
            return (instance or _newest())._in_graph(self._method.__name__)
        if instance is not None:
            return self._method.__get__(instance)

        @functools.wraps(self._method)
        def on_newest(*args: Any, **kwargs: Any) -> Result:
            is_given = args and isinstance(args[0], PrecisionDebugger)
            return self._method(*args, **kwargs) if is_given else self._method(_newest(), *args, **kwargs)

        return on_newest


class PrecisionDebugger:
    """Dumps the calls between `start` and `stop`. Mistakes in the arguments raise; nothing else does."""

    _newest: ClassVar[PrecisionDebugger | None] = None
    __ms_class__ = True  # lets MindSpore's compiler look up `save` and `save_grad`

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
        load = functools.partial(load_dump_settings, task=task, dump_path=dump_path, level=level, step=step)
        path = path_of(config_path)
        watcher = ConfigWatcher(path, load) if path else None
        self._settings = settings = load(config_path)
        self._watcher = None if settings.dump_enable is None else watcher
        for key in settings.without_effect():
            warn(f"The config key {key!r} is accepted but has no effect.")
        self._sender = _sender_for(settings)
        self._root = Path() if self._sender else usable_root(settings.dump_path)
        self._budget = Budget(settings.disk_budget_gb * 1e9)
        self._thread = DiskThread(self._root)
        self._overflow = OverflowChoice(settings.overflow_check.overflow_nums)
        self._told: set[str] = set()
        self._stacks = Stacks()
        self._step = 0
        self._models: list[weakref.ref[Any]] = []
        self._tracer: Tracer | None = None
        self._grad_probe: GradProbe | None = None
        self._functions = RegisteredFunctions(lambda: self._tracer)
        self._framework: Framework | None = None
        self._graphs: Any = None
        self._remember(model)
        if settings.needs_npu:
            self._adapter()
        PrecisionDebugger._newest = self

    @property
    def has_model(self) -> bool:
        return bool(self._remember(None))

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
        if self._graphs:
            self._graphs.start(models, self._step, tracer and tracer.context.collector)

    @_AlsoOnClass
    def stop(self) -> None:
        """Stops collecting, and completes the files. A further `start` in the same step adds to them."""
        if self._graphs:
            self._graphs.stop()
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
        self._save("save", variable, name, gradients=save_backward)

    @_AlsoOnClass
    def save_grad(self, variable: Any, name: str) -> Any:
        """As `save`, for the gradients alone. Returns the value, which the model should go on with."""
        return self._save("save_grad", variable, name, value=False)

    @_AlsoOnClass
    def monitor(self, model: Any) -> None:
        """Starts the task grad_probe, which counts steps by itself. On MindSpore, give it the optimizer."""
        if self._settings.task != "grad_probe":
            warn(f"monitor() has no effect, since the task is {self._settings.task} and not grad_probe.")
            return
        models = self._remember(model)
        adapter = self._adapter()
        adapter.check_models(models)
        if self._grad_probe:
            self._step = self._grad_probe.step
            self._grad_probe.close()
        self._grad_probe = adapter.GradProbe(self._settings, self._root, self._budget, models, self._step)

    @_AlsoOnClass
    def register_custom_api(self, module: Any, api: str, api_prefix: str | None = None) -> None:
        """Dumps the function `api` of `module` as `<api_prefix>.<api>`. The prefix defaults to the module's name."""
        if not (isinstance(api, str) and isinstance(api_prefix, str | None)):
            raise InputError('Give the function and the prefix by name, as in register_custom_api(ops, "fused_add").')
        self._functions.register(module, api, api_prefix)

    @_AlsoOnClass
    def restore_custom_api(self, module: Any, api: str) -> None:
        self._functions.restore(module, api)

    def close(self) -> None:
        """Ends the step, grad_probe and all registrations. Files are also completed when the process exits."""
        self._close_step()
        self._functions.restore_all()
        if self._grad_probe:
            self._grad_probe.close()
        if self._sender:
            self._sender.close()
        self._thread.close()

    def _remember(self, model: Any) -> list[Any]:
        if model is not None:
            models = as_list(model)
            self._adapter(models).check_models(models)
            self._models = list(map(weakref.ref, models))
        return [alive for reference in self._models if (alive := reference()) is not None]

    def _adapter(self, values: Sequence[Any] = ()) -> Any:
        """A model, or a saved value, decides the framework. Until one comes, what is imported does."""
        known = self._framework
        framework = self._settings.framework or (known if known and not values else framework_of(values))
        if framework != known:
            _adapter(framework).check_settings(self._settings)
            self._close_step()
            self._framework = framework
            if framework == "mindspore":
                self._graphs = _adapter(framework).open_graphs(self._settings, self._root, self._debug_collector)
        return _adapter(framework)

    def _in_graph(self, method: str) -> Any:
        if self._graphs is None:
            self._adapter([sys.modules["mindspore"].float32])
        return self._graphs.savers[method] if self._graphs else getattr(self, method)

    def _debug_collector(self) -> Collector | None:
        tracer = self._tracer or self._open(None)
        return tracer.context.collector if tracer else None

    def _save(self, method: str, variable: Any, name: str, **parts: bool) -> Any:
        if not isinstance(name, str) or not name:
            raise InputError(f"{method}() takes the value first and then its name, as text; the name was {name!r:.60}.")
        if self._settings.real_level != "debug":
            return variable
        if self._framework is None:
            self._adapter(list(variable.values()) if isinstance(variable, dict) else as_list(variable))
        tracer = self._tracer or self._open(None)
        return tracer.save(variable, name, **parts) if tracer else variable

    def _reload(self) -> None:
        try:
            if self._watcher and not self._tracer and (edited := self._watcher.poll()):
                if self._framework:
                    _adapter(self._framework).check_settings(edited)
                if edited.dump_path != self._settings.dump_path:
                    thread = DiskThread(Path(edited.dump_path))
                    self._root, self._thread = thread.do(usable_root, edited.dump_path), thread
                self._settings, self._budget.limit = edited, edited.disk_budget_gb * 1e9
        except (InputError, OSError) as error:
            logger.warning("The edited config is not used, and the last one stays in force. %s", error)

    def _open(self, rank_id: int | None) -> Tracer | None:
        adapter, settings = self._adapter(), self._settings
        overflow = self._overflow if settings.task == "overflow_check" else None
        rank = adapter.own_rank() if rank_id is None else rank_id
        if not settings.covers(self._step, rank) or (overflow and overflow.left <= 0):
            return None
        if reason := adapter.why_no_dumps():
            if reason not in self._told:
                self._told.add(reason)
                logger.warning("Nothing is dumped: %s", reason)
            return None
        self._overflow.start_step()
        tensors = adapter.Tensors(settings.calls.summary_mode)
        directory = step_directory(self._root, self._step, adapter.group_rank() if rank_id is None else rank_id)
        output: Output
        if self._sender:
            settings, output = self._sender.settings, self._sender.output(self._step, rank, tensors)
        else:
            output = StepFiles(directory, settings, tensors, self._budget, self._thread, self._told)
        collector = Collector(settings, tensors, output, overflow)
        self._tracer = adapter.open_tracer(collector, tensors, self._stacks, directory.parent)
        return self._tracer

    def _close_step(self) -> None:
        if self._graphs:
            self._graphs.stop()
        tracer, self._tracer = self._tracer, None
        if tracer:
            tracer.close()


def module_dump(module: Any, dump_name: str) -> None:
    """Until `module_dump_end`, the newest debugger dumps this module as `Module.<dump_name>`, and no API calls."""
    _adapter(framework_of([module])).check_models([module])
    if tracer := _newest()._tracer:
        tracer.begin_unit(module, str(dump_name))


def module_dump_end() -> None:
    if tracer := _newest()._tracer:
        tracer.end_unit()


def seed_all(seed: int = 1234, mode: bool = False, rm_dropout: bool = False, is_enhanced: bool = False) -> None:
    """Seeds `random`, NumPy, and each framework that is imported, with its devices.

    `mode` allows deterministic algorithms only. `rm_dropout` sets every dropout probability to 0, until a later call
    without it.
    """
    if whole_number("seed", seed) >= 2**32:
        raise InputError(f"seed must be below 2**32, not {seed}.")
    if not all(isinstance(switch, bool) for switch in (mode, rm_dropout, is_enhanced)):
        raise InputError("mode, rm_dropout and is_enhanced must be True or False.")
    if is_enhanced:
        warn("is_enhanced is accepted but has no effect.")
    seed_python(int(seed))
    _adapter(framework := framework_of()).seed_all(int(seed), mode, rm_dropout)
    if framework != "mindspore" and "mindspore" in sys.modules:
        _adapter("mindspore").seed_all(int(seed), mode, rm_dropout)


def _newest() -> PrecisionDebugger:
    if PrecisionDebugger._newest is None:
        raise InputError("There is no debugger yet. Make one first, as in PrecisionDebugger(config_path).")
    return PrecisionDebugger._newest


def _is_asked_by_compiler() -> bool:
    asking = sys._getframe(1).f_back  # the compiler's threads may have no Python frame
    return asking is not None and asking.f_globals.get("__name__", "").startswith("mindspore.")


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
