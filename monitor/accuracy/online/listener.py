"""The online checker: judges what arrives in the inbox, until every sender has finished or fallen silent."""

from __future__ import annotations

import shutil
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from monitor.accuracy.online.arrivals import PROGRESS, Arrivals
from monitor.accuracy.online.inbox import Inbox, beat
from monitor.accuracy.online.judge import Judge
from monitor.accuracy.online.link import Link
from monitor.accuracy.options import Options
from monitor.messages import InputError

INBOX = "inbox"
SILENCE_SECONDS = 60.0
LINGER_SECONDS = 2.0
"""After the last sender has finished, for a rank that is late."""
_POLL_SECONDS = 0.1
_BEAT_SECONDS = 0.5
_REPORT_SECONDS = 5.0

Say = Callable[[str], None]


@dataclass(frozen=True)
class Listening:
    link: Link
    senders: int | None = None
    """How many to wait for. 0: no end. None: those that come."""
    silence_seconds: float = SILENCE_SECONDS


@dataclass(frozen=True)
class Heard:
    directories: list[Path]
    """Of the results. There are several where a rank sent a step again."""
    sources: dict[tuple[int, int, str], str]
    caveats: list[str]
    """A sentence for each thing that was not judged."""


def listen(listening: Listening, options: Options, output: Path, say: Say, *, resume: bool = False) -> Heard:
    """Goes on by itself where an earlier checker was stopped. SIGINT and SIGTERM stop it after the current call."""
    link = listening.link
    inbox = Inbox(Path(link.directory) if link.directory else output / INBOX)
    with ExitStack() as stack:
        stack.enter_context(_owning(inbox.root))
        stopped = stack.enter_context(_stop_signals())
        with ExitStack() as receiving:
            receiving.enter_context(_beating(inbox.root))
            place = link.directory
            if link.address:
                from monitor.accuracy.online.rpc import serving

                place = receiving.enter_context(serving(link, inbox))
            was_stopped = any((directory / PROGRESS).exists() for directory in inbox.senders())
            say(f"Listening on {place}")
            if was_stopped:
                say(f"Going on with the check in {output}, which was stopped.")
            judge = Judge(options, output, say, resume=resume or was_stopped)
            stack.callback(judge.close)
            loop = _Loop(listening, inbox, judge, say, stopped)
            loop.run()
        heard = Heard(judge.directories, judge.sources, loop.caveats())
        if loop.all_ended():
            for sender in loop.senders.values():
                shutil.rmtree(sender.directory, ignore_errors=True)
        return heard


class _Loop:
    def __init__(self, listening: Listening, inbox: Inbox, judge: Judge, say: Say, stopped: threading.Event) -> None:
        self.senders: dict[Path, Arrivals] = {}
        self._listening, self._inbox, self._judge, self._say, self._stopped = listening, inbox, judge, say, stopped
        self._worked_at = time.monotonic()

    def run(self) -> None:
        report_at = 0.0
        while not self._stopped.is_set():
            self._meet_senders()
            if sum(map(self._judge_a_parcel, self.senders.values())):
                self._worked_at = time.monotonic()
                self._leave_room()
            elif self.is_over():
                return
            else:
                time.sleep(_POLL_SECONDS)
            if (began := time.monotonic()) > report_at and self._judge.report():
                # The summary is written whole, so it is written more rarely as it grows.
                report_at = began + max(_REPORT_SECONDS, 20 * (time.monotonic() - began))

    def is_over(self) -> bool:
        wanted = self._listening.senders
        if wanted is None:
            return time.monotonic() > self._worked_at + LINGER_SECONDS and self.all_ended()
        return 0 < wanted <= len(self.senders) and self.all_ended()

    def all_ended(self) -> bool:
        return bool(self.senders) and all(map(self._has_ended, self.senders.values()))

    def caveats(self) -> list[str]:
        found = []
        for sender in sorted(self.senders.values(), key=lambda sender: sender.progress.standing.rank):
            progress, standing = sender.progress, sender.progress.standing
            who = standing if progress.next_parcel > progress.damaged_parcels else f"The {sender.directory.name}"
            if standing.unsent_forward or standing.unsent_backward:
                found.append(
                    f"{who} did not send {standing.unsent_forward} forward and {standing.unsent_backward} backward "
                    "calls. Raise wait_seconds or queue_mb."
                )
            if progress.damaged_parcels:
                found.append(f"{who}: {progress.damaged_parcels} of its parcels could not be read.")
            if not standing.finished:
                silent = "fell silent before it had finished, so its last calls may be missing"
                running = "had not finished. Run this command again to go on"
                found.append(f"{who} {silent if self._has_ended(sender) else running}.")
        return found

    def _has_ended(self, sender: Arrivals) -> bool:
        if sender.progress.standing.finished:
            return True
        return sender.silent_seconds > self._listening.silence_seconds and sender.next_number() is None

    def _meet_senders(self) -> None:
        for directory in self._inbox.senders():
            if directory not in self.senders:
                self.senders[directory] = sender = Arrivals(directory)
                self._judge.meet(sender)

    def _judge_a_parcel(self, sender: Arrivals) -> bool:
        number = None if sender.progress.standing.finished or self._stopped.is_set() else sender.next_number()
        if number is None:
            return False
        try:
            arrivals = sender.read(number)
        except InputError as error:
            self._say(f"Warning: {error}")
            return True
        for arrived in arrivals:
            if self._stopped.is_set():
                break
            self._judge.judge(sender, arrived)
        return True

    def _leave_room(self) -> None:
        """Forward calls that wait for their backward may take half of the disk's room."""
        free, senders = shutil.disk_usage(self._inbox.root).free, self.senders.values()
        held = sum(sender.held_bytes for sender in senders)
        allowed = (free + held) / 2
        while held > allowed:
            max(senders, key=lambda sender: sender.held_bytes).release_oldest()
            held = sum(sender.held_bytes for sender in senders)


@contextmanager
def _owning(root: Path) -> Iterator[None]:
    try:
        root.mkdir(parents=True, exist_ok=True)
        with FileLock(root / "checker.lock", timeout=0):
            yield
    except Timeout:
        raise InputError(f"Another checker is using {root}. Stop it, or give this one its own directory.") from None
    except OSError as error:
        raise InputError(f"Cannot use {error.filename or root}: {error.strerror}.") from error


@contextmanager
def _beating(root: Path) -> Iterator[None]:
    """Tells senders that a checker which takes nothing is at work on a long call."""
    ended = threading.Event()

    def keep_beating() -> None:
        while not ended.wait(_BEAT_SECONDS):
            beat(root)

    threading.Thread(target=keep_beating, daemon=True).start()
    try:
        yield
    finally:
        ended.set()


@contextmanager
def _stop_signals() -> Iterator[threading.Event]:
    """The second signal acts as it did before."""
    stopped = threading.Event()
    is_main = threading.current_thread() is threading.main_thread()
    before = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM) if is_main}

    def stop(*_: object) -> None:
        stopped.set()
        for number, handler in before.items():
            signal.signal(number, handler)

    for number in before:
        signal.signal(number, stop)
    try:
        yield stopped
    finally:
        stop()
