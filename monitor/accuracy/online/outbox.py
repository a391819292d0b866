"""The queue between training and the checker, bounded in bytes, and the thread that empties it.

Training waits for room while the checker makes progress. When that has given no sign for `wait_seconds`, or has taken
nothing for `BUSY_FACTOR` times as long, calls that do not fit are counted and left out, with no more waiting, until it
is back.
"""

from __future__ import annotations

import math
import os
import socket
import threading
import time
import uuid
from collections import Counter, deque
from collections.abc import Callable
from typing import NamedTuple

from monitor.accuracy.online.courier import Courier
from monitor.accuracy.online.inbox import CHUNK_BYTES, Request
from monitor.accuracy.online.link import Link
from monitor.accuracy.online.parcel import MAX_ENTRIES, SentEntry, Standing, pack
from monitor.config.online_settings import Online
from monitor.messages import logger
from monitor.recording.exits import close_at_exit
from monitor.records.dump import EntryName
from monitor.records.tensor_file import StoredTensor

PARCEL_BYTES = 4 * 2**20
GATHER_SECONDS = 0.1
"""Small calls travel together."""
PULSE_SECONDS = 2.0
BUSY_FACTOR = 20
"""One large call can take the checker minutes."""
_LEAST_EXIT_SECONDS = 2.0
_RETRY_SECONDS = (0.02, 0.5)
_START_SECONDS = 60
"""For the courier's imports, on a busy machine with a slow file system."""


class Item(NamedTuple):
    entry: SentEntry
    tensors: dict[str, StoredTensor]
    size: int


class Outbox:
    def __init__(self, link: Link, settings: Online, rank: int) -> None:
        self.is_open = True
        self.rounds_ended = 0
        self._link, self._rank = link, rank
        self._limit, self._patience = settings.queue_mb * 1e6, settings.wait_seconds
        self._id = uuid.uuid4().bytes
        self._changed = threading.Condition()
        self._queue: deque[Item] = deque()
        self._queued_bytes = 0
        """With the parcel that is on its way."""
        self._unacknowledged: Counter[str] = Counter()
        self._unsent: Counter[str] = Counter()
        self._sent: Counter[str] = Counter()
        """These three count entries by direction."""
        self._taken_at = self._heard_at = time.monotonic() + _START_SECONDS
        """When the checker last took something, and last showed that it lives. Infinite while it is not asked."""
        self._problem = ""
        self._is_hurried = self._is_closing = self._has_ended = self._told = False
        self._courier = Courier(link)
        threading.Thread(target=self._run, name="trainermon-sender", daemon=True).start()
        close_at_exit(self)

    def make_room(self, size: int) -> bool:
        """Waits until `size` more bytes fit, or have the queue to themselves. False if the checker takes nothing."""
        with self._changed:
            most = max(self._limit - size, 0)
            if not self._has_ended and self._wait_until(lambda: self._queued_bytes <= most, self._patience):
                return True
            if not self._told:
                self._told = True
                logger.warning("Calls are left out. %s Training goes on.", self._why())
            return False

    def put(self, item: Item) -> None:
        with self._changed:
            self._queue.append(item)
            self._queued_bytes += item.size
            self._unacknowledged[_direction(item.entry.name)] += 1
            if len(self._queue) == 1 or self._queued_bytes >= PARCEL_BYTES:
                self._changed.notify_all()

    def leave_out(self, name: str) -> None:
        with self._changed:
            self._unsent[_direction(name)] += 1

    def end_round(self) -> None:
        with self._changed:
            self.rounds_ended += 1
            self._changed.notify_all()

    def close(self, failure: BaseException | None = None) -> None:
        if not self.is_open:
            return
        try:
            with self._changed:
                self._is_closing = True
                self._wait_until(lambda: self._has_ended, max(self._patience, _LEAST_EXIT_SECONDS))
        finally:
            with self._changed:
                self.is_open = False
                self._changed.notify_all()
                self._report()
            self._courier.end()

    def abandon(self) -> None:
        self.is_open = False
        self._courier.let_go()

    def _wait_until(self, is_done: Callable[[], bool], patience: float) -> bool:
        while not is_done():
            left = min(self._heard_at + patience, self._taken_at + BUSY_FACTOR * patience) - time.monotonic()
            if left <= 0 or not patience or self._has_ended:
                return False
            self._is_hurried = True
            self._changed.notify_all()
            self._changed.wait(min(left, _RETRY_SECONDS[1]))
        return True

    def _why(self) -> str:
        problem = self._problem or ("no answer" if self._patience else "the queue is full, and wait_seconds is 0")
        return f"They do not reach the checker at {self._link}: {problem.rstrip('.')}."

    def _report(self) -> None:
        unsent, sent = self._unsent + self._unacknowledged, self._sent
        summary = f"Sent {sent['forward']} forward and {sent['backward']} backward calls to {self._link}."
        if unsent:
            reason = f" {self._why()}" if self._unacknowledged or self._problem else ""
            logger.warning("%s Not sent: %d forward, %d backward.%s", summary, *_counts(unsent), reason)
        else:
            logger.info("%s", summary)

    def _run(self) -> None:
        try:
            self._courier.wait_until_ready()
            number, standing = 0, Standing()
            while self.is_open and not standing.finished:
                if taken := self._take(standing):
                    standing, items = taken
                    self._deliver(number, standing, items)
                    number += 1
                else:
                    self._courier.ask(Request(self._id))
        except Exception as error:
            self._problem = f"sending failed ({type(error).__name__}: {error})"
        finally:
            with self._changed:
                self._has_ended = True
                self._queue.clear()
                self._changed.notify_all()
            self._courier.end()
            self._courier.let_go()

    def _take(self, told: Standing) -> tuple[Standing, list[Item]] | None:
        """None where there was nothing new to say for a while."""
        with self._changed:
            self._taken_at = self._heard_at = math.inf
            if not self._changed.wait_for(lambda: self._queue or self._standing() != told, PULSE_SECONDS):
                self._start_clock()
                return None
            self._changed.wait_for(
                lambda: self._is_hurried or self._is_closing or self._queued_bytes >= PARCEL_BYTES, GATHER_SECONDS
            )
            self._is_hurried = False
            items: list[Item] = []
            room = min(PARCEL_BYTES, self._limit / 4)
            while self._queue and len(items) < MAX_ENTRIES and (not items or self._queue[0].size <= room):
                items.append(self._queue.popleft())
                room -= items[-1].size
            return self._standing(), items

    def _standing(self) -> Standing:
        forward, backward = _counts(self._unsent)
        return Standing(
            host=socket.gethostname(),
            pid=os.getpid(),
            rank=self._rank,
            rounds_ended=self._queue[0].entry.round if self._queue else self.rounds_ended,
            unsent_forward=forward,
            unsent_backward=backward,
            finished=self._is_closing and not self._queue,
        )

    def _deliver(self, number: int, standing: Standing, items: list[Item]) -> None:
        entries, size = [item.entry for item in items], sum(item.size for item in items)
        parcel = memoryview(pack(standing, entries, {key: value for i in items for key, value in i.tensors.items()}))
        items.clear()
        offset, furthest, pause, last_pulse = 0, 0, _RETRY_SECONDS[0], ""
        self._start_clock()
        while offset < len(parcel) and self.is_open:
            # After a refusal, an empty chunk asks whether it is worth sending one.
            chunk = parcel[offset : offset + (0 if self._problem else CHUNK_BYTES)]
            have, self._problem, pulse = self._courier.ask(Request(self._id, number, len(parcel), offset, chunk))
            if pulse and pulse != last_pulse:
                self._heard_at, last_pulse = time.monotonic(), pulse
            if self._problem or (chunk and have <= offset):
                time.sleep(pause)
                pause = min(2 * pause, _RETRY_SECONDS[1])
            offset = offset if self._problem else have
            if offset > furthest:
                furthest, pause = offset, _RETRY_SECONDS[0]
                self._start_clock()
        if offset < len(parcel):
            return
        with self._changed:
            directions = Counter(_direction(entry.name) for entry in entries)
            self._unacknowledged -= directions
            self._sent += directions
            self._queued_bytes -= size
            self._changed.notify_all()

    def _start_clock(self) -> None:
        self._taken_at = self._heard_at = time.monotonic()


def _direction(name: str) -> str:
    return EntryName.parse(name).direction


def _counts(by_direction: Counter[str]) -> tuple[int, int]:
    return by_direction["forward"], by_direction["backward"]
