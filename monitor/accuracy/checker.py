"""From a call to its verdicts. torch is imported when a `Checker` is made."""

from __future__ import annotations

import importlib.util
import warnings
from collections.abc import Callable
from functools import partial

from monitor.accuracy.calls import Call, CannotCheck
from monitor.accuracy.entries import CallEntries, Load, call_from
from monitor.accuracy.judge import Trial, judge
from monitor.accuracy.options import Options
from monitor.accuracy.registry import load_references
from monitor.accuracy.verdicts import Verdict, worst
from monitor.messages import InputError


def require_torch() -> None:
    if importlib.util.find_spec("torch") is None:
        raise InputError(
            "The reference of every call, MindSpore's too, is computed by PyTorch on the CPU, and PyTorch is not "
            "installed. Run `pip install 'trainermon[torch]'`, or check the dump on a machine that has it."
        )


class Checker:
    """For one thread at a time."""

    def __init__(self, options: Options) -> None:
        require_torch()
        for path in options.references:
            load_references(path)
        self.options = options

    def check(self, call: Call, *, forward: bool = True) -> list[Verdict]:
        """A verdict for the forward entry and for each backward. What cannot be judged is skipped, with the reason."""
        from monitor.accuracy.preparing import prepare

        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            try:
                trials, generated = prepare(call, self.options)
            except Exception as error:
                names = [call.name] * forward + [one.name for one in call.backwards]
                return [Verdict(name, "skipped", _reason(error), call.step, call.rank) for name in names]
            wanted: list[tuple[str, Callable[[], Trial]]] = [(call.name, trials.forward)] if forward else []
            wanted += [(one.name, partial(trials.backward, one)) for one in trials.call.backwards]
            return [_verdict(name, trial, call, generated) for name, trial in wanted]

    def check_entries(
        self,
        entries: CallEntries,
        load: Load,
        *,
        framework: str = "pytorch",
        is_ours: bool = True,
        step: int = 0,
        rank: int = 0,
        forward: bool = True,
    ) -> list[Verdict]:
        try:
            call = call_from(
                *entries,
                load,
                framework=framework,
                is_ours=is_ours,
                step=step,
                rank=rank,
                max_elements=self.options.max_elements,
            )
        except (CannotCheck, InputError) as error:
            names = entries.names if forward else [entry.name for entry in entries.backwards]
            return [Verdict(name, "skipped", str(error), step, rank) for name in names]
        return self.check(call, forward=forward)


def _verdict(name: str, trial: Callable[[], Trial], call: Call, generated: bool) -> Verdict:
    try:
        outputs = judge(trial())
    except Exception as error:
        return Verdict(name, "skipped", _reason(error), call.step, call.rank)
    status = worst(output.status for output in outputs)
    told = next((output for output in outputs if output.status == status and output.message), None)
    which = f"Output {told.index}: " if told and len(outputs) > 1 else ""
    return Verdict(name, status, which + told.message if told else "", call.step, call.rank, tuple(outputs), generated)


def _reason(error: Exception) -> str:
    """A dump's arguments can make an operator raise anything."""
    if isinstance(error, CannotCheck):
        return str(error)
    first_line = str(error).strip().partition("\n")[0][:200].rstrip(".")
    return f"The reference does not run with these arguments: {type(error).__name__}: {first_line}."
