"""Who this process is in its job, and its mode. Nothing here issues a collective."""

from __future__ import annotations

import itertools
import os
import socket
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import mindspore as ms
import psutil  # type: ignore[import-untyped]  # comes with MindSpore
from mindspore import communication
from mindspore.communication.management import GlobalComm

from monitor.mindspore.arrays import device_target
from monitor.recording.identity import library_versions, number_in_environment
from monitor.recording.rendezvous import agree_on_launch
from monitor.records.description import Process

_launches = itertools.count()


def in_graph_mode() -> bool:
    return ms.get_context("mode") == ms.GRAPH_MODE


def is_distributed() -> bool:
    return bool(GlobalComm.INITED)


def group_rank() -> int | None:
    return communication.get_rank() if is_distributed() else None


def own_rank() -> int:
    """Before `init`, what msrun says."""
    return communication.get_rank() if is_distributed() else number_in_environment("RANK_ID", 0)


def size_of(group: str | None) -> int:
    return communication.get_group_size(group) if group is not None and is_distributed() else 1


def describe_process(_inventory: Any, groups: Mapping[str, str | None]) -> Process:
    versions = library_versions("mindformers", mindspore=ms.__version__)
    if is_distributed():
        world_size = communication.get_group_size()
        parallel = {name: communication.get_rank(group) for name, group in groups.items() if group is not None}
    else:
        world_size, parallel = number_in_environment("MS_WORKER_NUM", 1), {}
    return Process(own_rank(), world_size, socket.gethostname(), device_target(), parallel, versions)


def job_store() -> None:
    """msrun's scheduler keeps nothing for its workers, and we open no port of our own."""


def shared_launch_id(output: Path) -> str:
    proposal = uuid.uuid4().hex[:12]
    if not is_distributed():
        return proposal
    job = [os.environ.get(name, "") for name in ("MS_SCHED_HOST", "MS_SCHED_PORT", "RANK_TABLE_FILE")]
    # `init` waits for all ranks, so each of them was started before any got here.
    return agree_on_launch(output, repr((job, next(_launches))), psutil.Process().create_time(), proposal)
