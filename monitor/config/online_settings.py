"""The config keys of online checking. One file can serve training and the checker."""

from __future__ import annotations

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, StringConstraints, create_model

from monitor.config.dump_settings import Calls, DumpSettings, Names, Spans
from monitor.config.fields import PathText, whole
from monitor.config.loading import load
from monitor.messages import InputError

_OWN_KEYS = ("insecure", "queue_mb", "wait_seconds")
"""Those that msprobe's `tensor` section lacks."""

MaybePath = PathText | Literal[""]


class Online(Calls):
    host: Annotated[str, StringConstraints(pattern=r"^[\w.:\[\]-]*$", max_length=255)] = ""
    """The checker's address. Empty: `127.0.0.1`."""
    port: Annotated[int, BeforeValidator(whole), Field(ge=-1, le=65535)] = -1
    """The checker's port. -1: 29617."""
    nfs_path: MaybePath = ""
    """A directory that both sides see. If set, it is used instead of `host` and `port`."""
    tls_path: MaybePath = ""
    """A directory with `ca.crt`, and `client.key` and `client.crt`, or `server.key` and `server.crt`."""
    insecure: bool = False
    """Allows an address that is not loopback without TLS."""
    queue_mb: Annotated[float, Field(gt=0, le=1e6)] = 512
    """What one process may hold for sending. A larger call waits until it has the queue to itself."""
    wait_seconds: Annotated[float, Field(ge=0, le=86400)] = 15
    """How long training waits for a checker that gives no sign of life; 20 times as long for one that is busy. With 0,
    only its exit waits."""
    white_list: Names = []
    """Only these APIs are sent, named as for `trainermon check --allow`, such as `conv2d`."""
    black_list: Names = []
    """These APIs are not sent, even if they are in `white_list`."""
    is_online: bool = False
    """Makes `trainermon check --config` listen."""
    rank_list: Spans = []
    """The checker ends when as many processes have finished as there are ranks here."""

    error_data_path: Any = None


def online_section(section: Any, name: str = "run_ut") -> Online:
    schema: Any = create_model("Config", **{name: (Online, ...)})  # type: ignore[call-overload]
    return getattr(load(schema, {name: {} if section is None else section}, ""), name)


def sender_settings(settings: DumpSettings) -> Online | None:
    """None for a dump that goes to files."""
    if settings.task == "run_ut":
        online = online_section(settings.run_ut)
    elif settings.task == "tensor" and settings.tensor.online_run_ut:
        beside = settings.run_ut if isinstance(settings.run_ut, dict) else {}
        own = {key: beside[key] for key in _OWN_KEYS if key in beside}
        given = {key: value for key, value in settings.tensor if value is not None}
        online = online_section(given, "tensor").model_copy(update=online_section(own).model_dump(include=set(own)))
    else:
        return None
    if settings.level not in ("L1", "mix"):
        raise InputError(f"Online checking judges API calls, which the level {settings.level} lacks. Use the level L1.")
    return online
