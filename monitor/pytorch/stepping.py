"""Follows the optimizers, and decides where a step ends."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from torch.amp.grad_scaler import GradScaler

from monitor.messages import logger
from monitor.pytorch.events import Update
from monitor.pytorch.gate import Gate
from monitor.pytorch.hooks import Hook, shield, untraced
from monitor.pytorch.inventory import Weight
from monitor.pytorch.measure import Scale, fetch_scalar
from monitor.pytorch.parts import AnyOptimizer, has_closure, parameter_ids
from monitor.pytorch.probe import Context
from monitor.pytorch.scaler import ScalerWatch, calling_scaler
from monitor.pytorch.stacks import StackOptimizer
from monitor.recording.frame import Frame
from monitor.recording.recorder import Recorder
from monitor.recording.responder import TrainingStopped
from monitor.records.incidents import Incident

PART = "optimizer steps"
_SCALARS = "the optimizer's scalars"
_SCALED_KINDS = ("actv_grad", "histogram_actv_grad", "grad_unreduced")
_KINDS_BEFORE_UPDATE = ("param_origin", "histogram_param_origin", "moe_router_weight_hook")


def _step_depth(optimizer: AnyOptimizer) -> int:
    """How many of the optimizer's `step` calls are open: a subclass that calls its parent's runs the hooks twice."""
    depth, frame = 0, sys._getframe(1)
    while frame := frame.f_back:  # type: ignore[assignment]
        if frame.f_code.co_name == "wrapper" and "profile_name" in frame.f_code.co_varnames:
            depth += frame.f_locals.get("self") is optimizer
    return depth


class StepTracker:
    """Outlives changes of config and model, so that steps are counted while nothing is recorded."""

    def __init__(
        self, recorder: Recorder, optimizers: Sequence[AnyOptimizer], rebuild: Callable[[], None], after_step: Hook
    ) -> None:
        self._recorder = recorder
        self._optimizers = {id(optimizer): optimizer for optimizer in optimizers}
        self._rebuild = rebuild
        self._after_step = after_step
        self._context: Context | None = None
        self._weights: list[Weight] = []
        self._scaler: ScalerWatch | None = None
        self._open: dict[int, tuple[Update, int]] = {}
        """The optimizers that are inside `step`, and how deep."""
        self._by_hand: Update | None = None
        self._stepped: set[int] = set()
        self._updated: dict[int, list[Weight]] = {}
        """By the optimizer that has them in this step."""
        self._has_new_gradients = False
        self._gate = Gate(recorder)
        self._ask_gate = shield(self._gate.guard, partial(recorder.fail, "stop_on and skip_on"))
        self._stopped_by: Incident | None = None
        self._stacks = [optimizer for optimizer in optimizers if isinstance(optimizer, StackOptimizer)]
        self._handles: list[Any] = []
        before, after = self._guard(self._before_step), self._guard(self._after_optimizer_step)
        for optimizer in optimizers:
            if isinstance(optimizer, StackOptimizer):
                self._handles.append(optimizer.watch(before, after))
            else:
                self._handles += (optimizer.register_step_pre_hook(before), optimizer.register_step_post_hook(after))
                self._handles.append(optimizer.register_step_pre_hook(untraced(self._screen_closure)))

    def use(self, context: Context | None) -> None:
        self._context = context
        self._weights = [w for w in context.weights if not w.home or w.home.elements] if context else []
        if context:
            context.backward.read_scale = self._loss_scale
            context.backward.on_end = self._after_backward

    def watch_scaler(self, scaler: GradScaler) -> None:
        self._scaler = ScalerWatch(scaler, self._guard, self._skip)

    def detach(self) -> None:
        for handle in self._handles:
            handle.remove()
        if self._scaler:
            self._scaler.detach()

    def forget_step(self) -> None:
        self._open.clear()
        self._stepped.clear()
        self._updated.clear()
        self._by_hand, self._has_new_gradients = None, False

    def end_by_hand(self, *, only_if_started: bool) -> None:
        """Ends the step without waiting for an optimizer."""
        if (only_if_started or self._optimizers) and not self._recorder.in_step:
            return
        if self._has_new_gradients or not (only_if_started or self._stepped):
            update = self._by_hand or self._start_update(None)
            if not only_if_started:
                self._screen(update)
            self._emit("after_update", update)
        self._close()

    def raise_if_stopped(self) -> None:
        """The one exception that we let into training, so it is raised outside every shield."""
        incident, self._stopped_by = self._stopped_by, None
        if incident:
            agreement = self._recorder.agreement
            raise TrainingStopped(incident, agreement is not None and not agreement.is_abandoned)

    def _loss_scale(self) -> Scale | None:
        return self._scaler.scale() if self._scaler else self._stacks[0].loss_scale() if self._stacks else None

    def _guard(self, callback: Callable[..., None]) -> Hook:
        shielded = shield(callback, partial(self._recorder.fail, PART))

        def guarded(*args: Any) -> None:
            shielded(*args)
            self.raise_if_stopped()

        return untraced(guarded)

    def _screen(self, update: Update) -> None:
        def preview() -> Frame:
            frame = Frame()
            self._emit("preview", update, frame)
            self._send_rows()
            return frame

        self._ask_gate(update.optimizer, update.number, preview)

    def _attempt(self, part: str, action: Callable[..., object], *args: Any) -> None:
        """Whatever else fails, a rank has to count its steps and vote, or the others wait for it."""
        try:
            action(*args)
        except Exception as error:
            self._recorder.fail(part, error)

    def _send_rows(self) -> None:
        if self._context:
            self._attempt("all rows", self._context.meter.send)

    def _emit(self, event: str, *args: Any) -> None:
        if self._context and self._recorder.active:
            self._context.emit(event, *args)

    def _before_step(self, optimizer: AnyOptimizer, args: Any = (), kwargs: Any = None) -> None:
        key = id(optimizer)
        if key not in self._optimizers:  # a shallow copy shares the hooks
            return
        if key in self._open and (depth := _step_depth(optimizer)) > 1:
            self._open[key] = (self._open[key][0], depth)
            return
        if isinstance(optimizer, StackOptimizer):
            optimizer.read_groups()
        unknown_scaler = None if self._scaler else calling_scaler()
        if unknown_scaler:
            self._adopt(unknown_scaler)
        if self._scaler:
            self._scaler.note_optimizer_call()
        if key in self._stepped:
            self._close(late=True)
        update = self._start_update(optimizer)
        self._open[key] = (update, 1)
        if not (has_closure(args, kwargs) or unknown_scaler):
            self._emit("gradients_ready", update)
            self._has_new_gradients = False
            self._screen(update)

    def _start_update(self, optimizer: AnyOptimizer | None) -> Update:
        self._recorder.note_training()
        if self._updated.pop(id(optimizer), None) is not None:  # its last step raised, and this is the next try
            self._recorder.frame.drop(*_KINDS_BEFORE_UPDATE)
        first = not self._stepped
        weights = self._weights_of(optimizer, first) if self._recorder.active else []
        # A fused optimizer is handed gradients that are still scaled, and the scale.
        scale = getattr(optimizer, "grad_scale", None) if self._scaler else None
        scale = optimizer.loss_scale() if isinstance(optimizer, StackOptimizer) else scale
        number = list(self._optimizers).index(id(optimizer)) + 1 if optimizer else 0
        update = Update(optimizer, weights, first, 1.0 if scale is None else scale, number)
        self._updated[id(optimizer)] = weights
        self._emit("before_update", update)
        return update

    def _weights_of(self, optimizer: AnyOptimizer | None, first: bool) -> list[Weight]:
        if optimizer is None or len(self._optimizers) == 1:
            chosen = self._weights
        else:
            order = {key: place for place, key in enumerate(parameter_ids(optimizer))}
            chosen = sorted((w for w in self._weights if id(w.held) in order), key=lambda w: order[id(w.held)])
            if first:
                held = {key for other in self._optimizers.values() for key in parameter_ids(other)}
                chosen += [weight for weight in self._weights if id(weight.held) not in held]
        taken = set().union(*self._updated.values())
        return [weight for weight in chosen if weight not in taken and weight.trainable]

    def _after_backward(self) -> None:
        self._has_new_gradients = True
        if not self._optimizers and self._by_hand is None:
            self._by_hand = self._start_update(None)
        for update, _ in self._open.values():
            self._emit("gradients_ready", update)

    def _screen_closure(self, optimizer: AnyOptimizer, args: Any, kwargs: Any) -> Any:
        """After the closure, not after its backward: a rank that records nothing sees none, and must vote too."""
        settings, (update, depth) = self._recorder.settings, self._open.get(id(optimizer), (None, 0))
        if not (update and depth == 1 and (settings.stop_on or settings.skip_on) and has_closure(args, kwargs)):
            return None

        def screened(closure: Callable[[], Any]) -> Any:
            loss = closure()
            untraced(self._screen)(update)
            return loss

        if callable(kwargs.get("closure")):
            return args, kwargs | {"closure": partial(screened, kwargs["closure"])}
        return (args[0], *(partial(screened, one) if callable(one) else one for one in args[1:])), kwargs

    def _after_optimizer_step(self, optimizer: AnyOptimizer, _args: Any = None, _kwargs: Any = None) -> None:
        key = id(optimizer)
        if key not in self._open:
            return
        update, depth = self._open.pop(key)
        if depth > 1:
            self._open[key] = (update, depth - 1)
            return
        skipped = self._gate.release(optimizer)
        self._emit("after_update", update)
        self._has_new_gradients = False
        if self._recorder.active and _SCALARS not in self._recorder.switched_off:
            self._attempt(_SCALARS, self._log_settings, optimizer, skipped)
        self._stepped.add(key)
        if len(self._stepped) == len(self._optimizers) or self._gate.stopping:
            self._close()
        else:
            self._recorder.seal()

    def _log_settings(self, optimizer: AnyOptimizer, skipped: bool) -> None:
        scalars = self._recorder.frame.noticed_scalars
        groups = [(other, group) for other in self._optimizers.values() for group in other.param_groups]
        for index, (owner, group) in enumerate(groups):
            if owner is optimizer and group.get("lr") is not None:
                scalars[f"lr/{index}" if index else "lr"].append(fetch_scalar(group["lr"]))
        if skipped:
            scalars["skipped"].append(1.0)
        elif isinstance(optimizer, StackOptimizer):
            if optimizer.overflowed() or optimizer.loss_scale() is not None:
                scalars["skipped"].append(float(optimizer.overflowed()))
            if len(self._optimizers) == 1 and (norm := optimizer.gradient_norm()) is not None:
                scalars["grad_norm"].append(fetch_scalar(norm))
        elif self._scaler:
            scalars["skipped"].append(self._scaler.overflowed(optimizer))

    def _skip(self, optimizer_id: int) -> None:
        if optimizer := self._optimizers.get(optimizer_id):
            self._before_step(optimizer)
            self._after_optimizer_step(optimizer)

    def _adopt(self, scaler: GradScaler) -> None:
        logger.warning(
            "The gradients are scaled by a GradScaler, but monitor() was given no scaler=. The scale is divided out "
            "from now on. Pass scaler= to record the gradients of step %d, and the steps skipped before it, too.",
            self._recorder.step,
        )
        self.watch_scaler(scaler)
        self._recorder.frame.drop(*_SCALED_KINDS)
        self._rebuild()

    def _close(self, *, late: bool = False) -> None:
        if not late:
            self._emit("end_step")
        if self._context:
            self._context.backward.running = False
        self._send_rows()
        self._recorder.close_step(keep_open_frame=late)
        self.forget_step()
        if self._gate.stopping:
            self._gate.stopping = False
            self._stopped_by = self._recorder.take_stop()
        self._after_step()
