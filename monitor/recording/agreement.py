"""Makes all ranks skip or stop at the same update. It goes through the job's store, and adds no collective."""

from __future__ import annotations

import json
import time
from collections import Counter
from collections.abc import Hashable
from contextlib import suppress
from dataclasses import asdict
from datetime import timedelta
from typing import Any

from monitor.messages import logger
from monitor.recording.responder import Action
from monitor.records.incidents import Incident

PATIENCE_SECONDS = 60.0
"""For the slowest rank to reach an update."""
_ROLL_CALL_SECONDS = 5.0
_VOTES: dict[Action | None, int] = {None: 0, "skip": 1 << 20, "stop": 1 << 40}
_ABANDONED = "abandoned"


class Agreement:
    """The first outcome that is written for an update holds for all, so ranks agree even when they give up."""

    def __init__(self, store: Any, prefix: str, world_size: int) -> None:
        self.cause: Incident | None = None
        """Of the last action."""
        self.is_abandoned = False
        self._store, self._prefix, self._world_size = store, prefix, world_size
        self._step, self._asked = -1, Counter[Hashable]()
        self._past: list[str] = []
        store.add(f"{prefix}/members", 1)

    def settle(self, step: int, optimizer: int, action: Action | None, cause: Incident | None) -> Action | None:
        """Alone, a rank may still stop. It may not skip, since its weights would part from the others'."""
        if step != self._step:
            self._step, self._asked = step, Counter()
        self._asked[optimizer] += 1
        key = f"{self._prefix}/{step}/{optimizer}/{self._asked[optimizer]}"
        if not self.is_abandoned:
            try:
                outcome = self._vote(key, action, cause)
                self.cause = Incident(**json.loads(self._store.get(f"{key}/cause"))) if outcome in _VOTES else None
            except RuntimeError as error:  # the store is gone
                logger.debug("The store failed:", exc_info=error)
                outcome = _ABANDONED
            if outcome != _ABANDONED:
                return "stop" if outcome == "stop" else "skip" if outcome == "skip" else None
            self.is_abandoned = True
        return action if action == "stop" else None

    def _vote(self, key: str, action: Action | None, cause: Incident | None) -> str:
        store, outcome = self._store, f"{key}/outcome"
        if not self._past and not self._all_are_members():
            return self._decide(outcome, _ABANDONED)
        if action and cause:
            store.compare_set(f"{key}/cause", "", json.dumps(asdict(cause) | {"effects": []}))
        self._past.append(key)
        total, done = store.add(key, 1 + _VOTES[action]), self._past[:-2]
        del self._past[:-2]
        if total % _VOTES["skip"] == self._world_size:
            decided = self._decide(
                outcome, "stop" if total >= _VOTES["stop"] else "skip" if total >= _VOTES["skip"] else "go"
            )
            with suppress(RuntimeError):  # every rank has voted twice since, and so has read them
                for name in (f"{old}{part}" for old in done for part in ("", "/outcome", "/cause")):
                    store.delete_key(name)
            return decided
        with suppress(RuntimeError):
            store.wait([outcome], timedelta(seconds=PATIENCE_SECONDS))
        return self._decide(outcome, _ABANDONED)

    def _decide(self, key: str, outcome: str) -> str:
        return self._store.compare_set(key, "", outcome).decode()

    def _all_are_members(self) -> bool:
        """After a first backward, a rank that has not attached a monitor has none."""
        deadline = time.monotonic() + _ROLL_CALL_SECONDS
        while self._store.add(f"{self._prefix}/members", 0) < self._world_size:
            if time.monotonic() > deadline:
                return False
            time.sleep(0.05)
        return True
