"""The halves of the hooks that MindSpore compiles. Each returns what it was given, tied to its report."""

from __future__ import annotations

from typing import Any

from mindspore import Tensor, nn, ops

from monitor.mindspore import portable
from monitor.mindspore.graphs import DeviceReporter, Reporter, Ties, redirected, tensors_of
from monitor.mindspore.hooks import Hook
from monitor.mindspore.meter import device_sample_of
from monitor.mindspore.optimizers import Optimizer, Watched


class CompiledHooks:
    def __init__(self, eps: float, on_host: bool) -> None:
        self._on_host = on_host
        self._report, self._report_in_order = (
            Reporter(order) if on_host else DeviceReporter(order, eps) for order in (False, True)
        )
        self._tie = Ties(self._report)

    def for_cell(self, port: int, with_gradients: bool, scale: tuple[Tensor, ...] = ()) -> Hook:
        report, tie = self._report, self._tie

        def compiled(inputs: Any, output: Any) -> Any:
            given, returned = tensors_of(inputs), tensors_of((output,))
            token = report(redirected(port), (len(given), len(returned), len(scale)), given + returned, scale)
            return tie(output, token, with_gradients)

        return compiled

    def for_loss(self, port: int, trainer: nn.Cell) -> Hook:
        """Its gradient is tapped so that the backward waits for the scale."""
        report, tie = self._report, self._tie

        def compiled(_inputs: Any, output: Any) -> Any:
            scale = (trainer.scale_sense,) if hasattr(trainer, "scale_sense") else ()
            loss = tensors_of((output,))[:1]
            return tie(output, report(port, (len(loss), len(scale)), loss, scale), True)

        return compiled

    def for_gradient(self, port: int) -> Hook:
        report = self._report

        def compiled(gradient: Tensor) -> Tensor:
            return ops.depend(gradient, report(port, (1,), (gradient,))) if isinstance(gradient, Tensor) else gradient

        return compiled

    def for_optimizer(self, ports: tuple[int, int], optimizer: Optimizer, watched: Watched, updates: bool) -> Hook:
        report, before, after = self._report_in_order, sum(watched.before, ()), sum(watched.after, ())
        each = ops.Map()
        places, size = tuple(watched.held.values()), len(optimizer.group_of)
        sampled = watched.before[0] if updates and not self._on_host else ()
        plans = tuple(device_sample_of(tuple(parameter.shape)) for parameter in sampled)
        steps_taken: Any = () if optimizer.steps_taken is None else (optimizer.steps_taken,)
        rates = tuple(Tensor(float(rate)) if isinstance(rate, int | float) else rate for rate in optimizer.rates)

        sizes_before = (*map(len, watched.before), len(places), len(sampled), len(rates))
        sizes_after = (*map(len, watched.after), len(sampled), len(steps_taken))

        def samples() -> tuple[Tensor, ...]:
            found: tuple[Tensor, ...] = ()
            for index, parameter in enumerate(sampled):
                found += (portable.sample(parameter, plans[index][0], plans[index][1]),)
            return found

        def compiled(construct: Hook, args: Any, kwargs: Any) -> Any:
            given, now = tensors_of(tuple(args[0])) if args else (), ()
            if len(given) != size:  # some are sparse, or it is not called as optimizers are
                return construct(*args, **kwargs)
            for rate in rates:
                now += (rate if isinstance(rate, Tensor) else rate(steps_taken[0]),)  # type: ignore[assignment]
            report(ports[0], sizes_before, before + each(ops.partial(_item, given), places), samples() + now)
            result = construct(*args, **kwargs)
            report(ports[1], sizes_after, after, samples() + steps_taken)
            return result

        return compiled


def _item(values: tuple[Tensor, ...], place: int) -> Tensor:
    return values[place]
