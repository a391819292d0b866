"""Call stacks. Taking one is cheap, since a stack that was seen before is not formatted again."""

from __future__ import annotations

import linecache
import os
from dataclasses import dataclass
from types import CodeType, FrameType

from monitor.recording.identity import OWN_DIRECTORY

MAX_FRAMES = 200
MAX_KNOWN = 10_000

_PSEUDO_PARENTS = {f"{os.sep}clip_grad.py": "clip_grad", f"{os.sep}optim{os.sep}optimizer.py": "optimizer"}


@dataclass(frozen=True, slots=True)
class Stack:
    frames: tuple[str, ...]
    """Innermost first, without our own."""
    pseudo_parent: str | None
    """What a call outside any module belongs to."""


class Stacks:
    def __init__(self, outermost: CodeType | None = None) -> None:
        """Stacks end at `outermost`."""
        self._outermost = outermost
        self._known: dict[tuple[int, ...], Stack] = {}
        self._codes: dict[int, CodeType] = {}
        """Keeps the ids in the keys in use. Hashing the code itself would cost more than all the rest."""

    def take(self, innermost: FrameType | None) -> Stack:
        places, frame = [], innermost
        while frame is not None:
            places.append(id(frame.f_code))
            places.append(frame.f_lasti)
            frame = frame.f_back
        key = tuple(places)
        if (stack := self._known.get(key)) is None:
            if len(self._known) >= MAX_KNOWN:
                self._known.clear()
                self._codes.clear()
            stack = self._known[key] = self._format(innermost)
        return stack

    def _format(self, frame: FrameType | None) -> Stack:
        frames, pseudo_parent, is_inside = [], None, True
        while frame is not None:
            code, line = frame.f_code, frame.f_lineno
            self._codes[id(code)] = code
            path = code.co_filename
            is_inside = is_inside and code is not self._outermost
            if is_inside and not path.startswith(OWN_DIRECTORY):
                text = linecache.getline(path, line or 0, frame.f_globals).strip()
                frames.append(f"File {path}, line {line or 0}, in {code.co_name}, \n {text}")
                pseudo_parent = pseudo_parent or next((p for e, p in _PSEUDO_PARENTS.items() if path.endswith(e)), None)
            frame = frame.f_back
        return Stack(tuple(frames[:MAX_FRAMES]), pseudo_parent)
