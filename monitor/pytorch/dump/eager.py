"""Runs compiled code eagerly for as long as any dump asks for it. The compiled graphs are kept for afterwards."""

from __future__ import annotations

from contextlib import ExitStack

import torch

_users: set[object] = set()
_stance = ExitStack()


def force_eager(user: object) -> None:
    if not _users and hasattr(torch.compiler, "set_stance"):
        _stance.enter_context(torch.compiler.set_stance("force_eager"))
    _users.add(user)


def release_eager(user: object) -> None:
    _users.discard(user)
    if not _users:
        _stance.close()
