"""From a call to its verdicts. torch is imported when a `Checker` is made."""

from __future__ import annotations

import importlib.util
import warnings
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING

from monitor.accuracy.calls import Backward, Call, CannotCheck, first_line
from monitor.accuracy.entries import CallEntries, Load, call_from
from monitor.accuracy.judge import judge
from monitor.accuracy.options import Options
from monitor.accuracy.registry import load_references
from monitor.accuracy.verdicts import Verdict
from monitor.messages import InputError

if TYPE_CHECKING:
    from monitor.accuracy.trials import Trials

_MINDSPORE_DEVICES = ("cpu", "ascend", "gpu")


def require_torch() -> None:
    if importlib.util.find_spec("torch") is None:
        raise InputError(
            "The reference of every call, MindSpore's too, is computed by PyTorch on the CPU, and PyTorch is not "
            "installed. Run `pip install torch`, or check the dump on a machine that has it."
        )
    try:
        importlib.import_module("monitor.accuracy.preparing")
    except (ImportError, AttributeError) as error:  # it uses names that torch does not promise to keep
        raise InputError(f"This torch cannot check calls: {first_line(error)}. Upgrade torch or trainermon.") from error


class Checker:
    """For one thread at a time."""

    def __init__(self, options: Options) -> None:
        require_torch()
        for path in options.references:
            load_references(path)
        if options.device.lower().partition(":")[0] not in _MINDSPORE_DEVICES:
            from monitor.accuracy.devices import check_device

            check_device(options.device)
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
            unjudged = Verdict("", "skipped", "", call.step, call.rank, generated=generated)
            first = [self._verdict(trials, None, replace(unjudged, name=call.name))] if forward else []
            return first + [
                self._verdict(trials, one, replace(unjudged, name=one.name)) for one in trials.call.backwards
            ]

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

    def _verdict(self, trials: Trials, backward: Backward | None, unjudged: Verdict) -> Verdict:
        try:
            trial = trials.backward(backward) if backward else trials.forward()
            verdict = unjudged.with_outputs(judge(trial))
            if backward and verdict.status != "pass":
                verdict = _apart_from_its_forward(trials, backward, verdict)
        except Exception as error:
            return replace(unjudged, message=_reason(error), generated=False)
        if verdict.status == "error" and self.options.scripts:
            from monitor.accuracy.script import write_script

            try:
                note = f"Script: {write_script(self.options.scripts, trials, trial, verdict, self.options.device)}"
            except (CannotCheck, OSError) as error:
                note = f"No script was written: {error}."
            return replace(verdict, message=f"{verdict.message} {note}")
        return verdict


def _apart_from_its_forward(trials: Trials, backward: Backward, verdict: Verdict) -> Verdict:
    """A backward is not to blame for a wrong result that its forward saved for it."""
    with suppress(Exception):  # the first verdict stands
        if (second := verdict.with_outputs(judge(trials.backward(backward, from_recorded=True)))).status == "pass":
            return second
    return verdict


def _reason(error: Exception) -> str:
    """A dump's arguments can make an operator raise anything."""
    if isinstance(error, CannotCheck):
        return str(error)
    return f"The reference does not run with these arguments: {type(error).__name__}: {first_line(error)}."
