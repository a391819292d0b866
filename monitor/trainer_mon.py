"""The public face of the recorder."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, TypeVar

from monitor.config import ConfigSource, load_settings
from monitor.config.fields import as_list, whole_number
from monitor.config.loading import config_path
from monitor.config.watcher import ConfigWatcher, waits_for_switch
from monitor.diagnosis import RULE_NAMES, RuleFunction
from monitor.diagnosis.custom import rule_name
from monitor.diagnosis.values import plain
from monitor.messages import InputError, warn
from monitor.recording.responder import Extensions
from monitor.records.incidents import Incident

if TYPE_CHECKING:
    from monitor.session import Session

STATE_VERSION = 1

Callback = TypeVar("Callback", bound=Callable[[Incident], object])
Rule = TypeVar("Rule", bound=RuleFunction)


class TrainerMon:
    """Records a model's training. Mistakes in the arguments raise here or in `monitor`; later only `stop_on` does."""

    def __init__(
        self,
        config: ConfigSource = None,
        process_group: Any = None,
        params_have_main_grad: bool | None = None,
        opt_ty: Any = None,
        *,
        config_file_path: ConfigSource = None,
    ) -> None:
        """`config` is a dict, or the path of a JSON or YAML file. `opt_ty` is unused, as in msprobe."""
        if config is not None and config_file_path is not None:
            raise InputError("config and config_file_path are two names for one argument. Give one.")
        source = config_file_path if config is None else config
        path = config_path(source)
        # A job that waits must also see a `dynamic_on` that was true from the start.
        self._watcher = ConfigWatcher(path, load_settings, unseen=waits_for_switch()) if path else None
        self._settings = load_settings(source)
        if not path and (waits_for_switch() or self._settings.dynamic_on is not None):
            warn("dynamic_on and DYNAMIC_MONITOR have no effect unless the config is a file.")
        if (self._settings.stop_on or self._settings.skip_on) and self._settings.step_interval > 1:
            warn("stop_on and skip_on protect only the steps that are recorded, and step_interval leaves some out.")
        self._groups = {"pipeline": process_group}
        self._main_grad = params_have_main_grad
        self._wrapped_optimizer: Any = None
        self._extensions = Extensions()
        self._loaded_state: Mapping[str, Any] | None = None
        self._session: Session | None = None

    def monitor(
        self,
        model: Any,
        optimizer: Any = None,
        *,
        scaler: Any = None,
        grad_acc_steps: int | None = None,
        start_iteration: int = 0,
    ) -> TrainerMon:
        """Starts recording one model or a list of them, with one optimizer, a list, or none. Returns the monitor."""
        if self._session is not None:
            raise InputError("This TrainerMon was attached before. Pass all models in one list, or make another.")
        if grad_acc_steps is not None:
            grad_acc_steps = whole_number("grad_acc_steps", grad_acc_steps, least=1)
        first_step = whole_number("start_iteration", start_iteration, least=0)
        from monitor.session import Session, Setup  # loads the framework and numba

        setup = Setup(self._settings, self._watcher, self._groups, self._main_grad, self._extensions, grad_acc_steps)
        self._session = Session(setup, as_list(model), as_list(optimizer), scaler, first_step, self._loaded_state)
        return self

    def log(self, **scalars: Any) -> None:
        """Adds numbers to the latest step whose forward ran. A name logged several times in a step gets their mean."""
        if self._session:
            self._session.log(scalars)

    def step(self) -> None:
        """Ends a step, where no optimizer does."""
        if self._session:
            self._session.end_step()

    @property
    def incidents(self) -> list[Incident]:
        """Of this process, in the steps that have ended; earliest first."""
        return self._session.incidents() if self._session else []

    def on_incident(self, callback: Callback) -> Callback:
        """Calls `callback` once with each new incident, possibly on another thread. Works as a decorator."""
        if not callable(callback):
            raise InputError(f"on_incident takes a function, not a {type(callback).__name__}.")
        self._extensions.callbacks.append(callback)
        return callback

    def add_rule(self, rule: Rule) -> Rule:
        """Runs `rule(step)` on each step; it returns an `Anomaly`, several or None. Works as a decorator."""
        if not callable(rule):
            raise InputError(f"add_rule takes a function, not a {type(rule).__name__}.")
        if (name := rule_name(rule)) in (*RULE_NAMES, "any", "error", *map(rule_name, self._extensions.rules)):
            raise InputError(f"A rule goes by its function's name, and {name!r} is taken. Rename the function.")
        self._extensions.rules.append(rule)
        return rule

    def note(self, **about_the_batch: Any) -> None:
        """For an incident to carry, such as sample ids. Call it before the micro-batch's forward or backward."""
        if self._session:
            self._session.note(plain(about_the_batch))

    def mark_checkpoint(self, name: object) -> None:
        """Says that a checkpoint was just saved. An incident names the last one from before it began."""
        if self._session:
            self._extensions.journal.mark_checkpoint(str(name), self._session.next_step)

    def latest(self) -> dict[str, list[dict[str, Any]]]:
        """The rows of the last recorded step, by kind. With `format: api` this is the only output."""
        return self._session.latest() if self._session else {}

    def flush(self) -> None:
        """Returns when every step that has ended is in its files."""
        if self._session:
            self._session.flush()

    def close(self) -> None:
        """Writes what is left and removes every hook. Also runs at exit, and at the end of a `with` block."""
        if self._session:
            self._session.close()

    def __enter__(self) -> TrainerMon:
        return self

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        if self._session:
            self._session.close(error if isinstance(error, Exception | KeyboardInterrupt) else None)

    def __reduce__(self) -> tuple[Any, ...]:
        """A model that holds its monitor can still be copied. The copy records nothing."""
        return TrainerMon, ()

    def state_dict(self) -> dict[str, Any]:
        """Plain values for a checkpoint: the run, the next step, and what the rules have learnt."""
        if self._session:
            checkpoints = [dict(checkpoint) for checkpoint in self._extensions.journal.checkpoints]
            state = {"version": STATE_VERSION, **self._session.state(), "checkpoints": checkpoints}
            if self._loaded_state and not self._settings.run_id:  # the rank that saves may not be one that records
                state["run_id"] = self._loaded_state["run_id"] or state["run_id"]
            return state
        return dict(self._loaded_state or {"version": STATE_VERSION, "run_id": None, "step": 0, "rules": {}})

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continues the checkpoint's run at its step. Call it before or after `monitor`."""
        if not isinstance(state, Mapping) or not {"version", "run_id", "step", "rules"} <= state.keys():
            raise InputError("load_state_dict takes what TrainerMon.state_dict() returned.")
        if state["version"] != STATE_VERSION:
            raise InputError(f"The state has version {state['version']!r}, which is too new. Upgrade trainermon.")
        self._loaded_state = {**state, "step": whole_number("The state's step", state["step"], least=0)}
        journal = self._extensions.journal
        marked = journal.checkpoints or state.get("checkpoints", [])
        journal.checkpoints = [dict(checkpoint) for checkpoint in marked if checkpoint["step"] <= state["step"]]
        if self._session:
            self._session.resume(self._loaded_state)

    # msprobe's methods

    def set_monitor(
        self,
        model: Any,
        optimizer: Any = None,
        grad_acc_steps: int = 1,
        tp_group: Any = None,
        dp_group: Any = None,
        start_iteration: int = 0,
    ) -> TrainerMon:
        if tp_group is not None or dp_group is not None:
            warn("tp_group and dp_group have no effect on what is recorded: each rank records all its parameters.")
        self._groups |= {"tensor": tp_group, "data": dp_group}
        optimizer = self._wrapped_optimizer if optimizer is None else optimizer
        return self.monitor(model, optimizer, grad_acc_steps=grad_acc_steps, start_iteration=start_iteration)

    monitor_gnorm_with_ad = set_monitor

    def set_wrapped_optimizer(self, optimizer: Any) -> None:
        self._wrapped_optimizer = optimizer

    def reload_xy(self, xy_distribution: bool = False) -> None:
        """Switches activations and their gradients on or off, from the next step."""
        if self._session:
            self._session.switch_activations(bool(xy_distribution))

    def adhoc_check(
        self,
        target_tensor: Any,
        module_name: str,
        tensor_name: str,
        rank_list: Iterable[int] = (),
        ops_list: Iterable[str] = (),
    ) -> None:
        """Records any tensor in the kind `adhoc`. One pass yields every op, so `ops_list` is not needed."""
        if self._session:
            self._session.measure(f"{module_name}.{tensor_name}", target_tensor, list(rank_list or ()))
