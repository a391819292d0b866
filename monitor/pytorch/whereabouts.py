"""Where a rank is when it stalls or ends. torch's own flight recorder knows its collectives, DDP's included."""

from __future__ import annotations

import json
import os
import sys
import threading
import time
import traceback
from types import TracebackType
from typing import Any

import torch

from monitor.pytorch.private import find
from monitor.recording.identity import OWN_DIRECTORY
from monitor.records.description import Collective, Whereabouts

_RECORDERS = ("_dump_fr_trace_json", "_dump_nccl_trace_json")
TORCH_DIRECTORY = os.path.dirname(torch.__file__) + os.sep
"""With the separator, or it would take in torchtitan and the like."""
_LIBRARIES = (TORCH_DIRECTORY, OWN_DIRECTORY)
_SIGNS_OF_A_LOST_PEER = ("gloo", "nccl", "hccl", "connection closed", "connection reset", "timed out")


def locate(step: int, stalled_seconds: float, failure: BaseException | None) -> Whereabouts:
    """From any thread. With no stall and no failure, the job is ending in order."""
    frames = _frames(failure.__traceback__ if failure else None) if failure or stalled_seconds else []
    own = next((frame for frame in reversed(frames) if not frame.filename.startswith(_LIBRARIES)), None)
    entries = _entries()
    has_lost_peer = isinstance(failure, RuntimeError) and any(s in str(failure).lower() for s in _SIGNS_OF_A_LOST_PEER)
    pending = next((at for at, entry in enumerate(entries) if not entry.get("retired", True)), None)
    pending = len(entries) - 1 if pending is None and has_lost_peer and entries else pending
    done = entries[:pending]
    is_inside = bool(frames) and not failure and frames[-1].filename.endswith("distributed_c10d.py")
    return Whereabouts(
        time.time(),
        step,
        stalled_seconds,
        is_waiting=has_lost_peer or is_inside or (pending is not None and bool(stalled_seconds)),
        source=own and f"{own.filename}:{own.lineno}",
        pending=None if pending is None else _collective(entries[pending]),
        last=_collective(done[-1]) if done else None,
    )


def _frames(trace: TracebackType | None) -> list[traceback.FrameSummary]:
    if trace:
        return list(traceback.extract_tb(trace))
    frame = sys._current_frames().get(threading.main_thread().ident or 0)
    return list(traceback.extract_stack(frame)) if frame else []


def _entries() -> list[dict[str, Any]]:
    recorders = filter(None, (find(f"torch._C._distributed_c10d.{name}") for name in _RECORDERS))
    entries = [entry for dump in recorders for entry in json.loads(dump(True, False)).get("entries", ())]
    return sorted(entries, key=lambda entry: entry.get("time_created_ns", 0))


def _collective(entry: dict[str, Any]) -> Collective:
    name = str(entry["profiling_name"]).partition(":")[2]
    return Collective(name, str(entry["process_group"][0]), int(entry["collective_seq_id"]), entry["input_sizes"][:1])
