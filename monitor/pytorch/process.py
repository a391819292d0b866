"""Who this process is in its job. Nothing here issues a collective."""

from __future__ import annotations

import itertools
import os
import socket
import uuid
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from monitor.pytorch.inventory import Inventory
from monitor.pytorch.private import find
from monitor.pytorch.stacks import coordinates
from monitor.pytorch.stacks.dtensor import tensor_coordinates
from monitor.recording.identity import library_versions, number_in_environment
from monitor.records.description import Process

_LIBRARIES = ("transformers", "torch_npu", "deepspeed", "megatron-core")
_launches = itertools.count()


def is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized()


def group_rank() -> int | None:
    return dist.get_rank() if is_distributed() else None


def size_of(group: Any) -> int:
    return dist.get_world_size(group) if group is not None and is_distributed() else 1


def own_rank() -> int:
    return dist.get_rank() if is_distributed() else number_in_environment("RANK", 0)


def describe_process(inventory: Inventory, groups: Mapping[str, Any]) -> Process:
    versions = library_versions(*_LIBRARIES, torch=str(torch.__version__))
    if is_distributed():
        world_size = dist.get_world_size()
        named = {name: group for name, group in groups.items() if group is not None}
        parallel = coordinates(inventory.models) | {name: dist.get_rank(group) for name, group in named.items()}
        parallel |= tensor_coordinates(named["tensor"]) if "tensor" in named else {}
    else:
        world_size, parallel = number_in_environment("WORLD_SIZE", 1), {}
    return Process(own_rank(), world_size, socket.gethostname(), str(inventory.device), parallel, versions)


def job_store() -> Any:
    default_store = find("torch.distributed.distributed_c10d._get_default_store")
    return default_store() if default_store and is_distributed() else None


def shared_launch_id(_output: Path) -> str:
    """The first rank to get here leaves its id in the store for the others. None waits for another."""
    proposal = uuid.uuid4().hex[:12]
    if is_distributed():
        key = f"trainermon/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{next(_launches)}"
        with suppress(AttributeError, RuntimeError):  # some stores cannot compare and set
            return job_store().compare_set(key, "", proposal).decode()
    return proposal
