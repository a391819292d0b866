"""Numbers the micro-steps of a step, and the calls of each module within them."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Hashable


class MicroSteps:
    """A micro-step ends with a backward, so two forwards before one backward are repeated calls.

    Where the user declared accumulation, each call of a model is a micro-step, as pipelines need.
    """

    def __init__(self, declared: int | None) -> None:
        self._by_model_call = declared is not None and declared > 1
        self.reset()

    def count_model_calls(self) -> None:
        self._by_model_call = True

    def reset(self) -> None:
        self.current = 0
        self._finished = False
        self._saw_forward = False
        self._model_calls: Counter[Hashable] = Counter()
        self._calls: defaultdict[int, dict[Hashable, int]] = defaultdict(dict)

    def start_forward(self, model: Hashable | None) -> int:
        """`model` is None where a part of a model is called on its own."""
        if self._by_model_call and model is not None:
            self.current = self._model_calls[model]
            self._model_calls[model] += 1
        elif self._finished:
            self.current += 1
        self._finished, self._saw_forward = False, True
        return self.current

    def start_backward(self) -> int:
        if self._finished and not self._saw_forward:  # a compiled forward is not seen
            self.current += 1
            self._finished = False
        return self.current

    def finish(self) -> None:
        self._finished = True

    def next_call(self, module: Hashable, micro_step: int) -> int:
        calls = self._calls[micro_step]
        call = calls.get(module, 0)
        calls[module] = call + 1
        return call

    def calls(self, module: Hashable, micro_step: int) -> int:
        return self._calls[micro_step].get(module, 1)

    def forget_before(self, micro_step: int) -> None:
        self._calls = defaultdict(dict, {micro: calls for micro, calls in self._calls.items() if micro >= micro_step})
