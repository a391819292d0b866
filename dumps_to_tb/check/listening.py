"""The options of `trainermon check --listen`."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Annotated, Any

import typer

from monitor.accuracy.online.link import DEFAULT_PORT, link_of
from monitor.accuracy.online.listener import SILENCE_SECONDS, Listening
from monitor.config.online_settings import online_section
from monitor.config.parsing import parse_file
from monitor.messages import InputError

_ADDRESS = re.compile(r"(?:([\w.-]*|\[[0-9A-Fa-f:.]+\]):)?([0-9]{1,10})")
_HOST = re.compile(r"localhost|[0-9]{1,3}(\.[0-9]{1,3}){3}|\[[0-9A-Fa-f:.]+\]")


def _option(text: str, *names: str, **more: Any) -> Any:
    return typer.Option(*names, help=text, rich_help_panel="While training runs", **more)


Listen = Annotated[
    bool,
    _option(
        f"Judge the calls that training sends. DUMP is then HOST:PORT (127.0.0.1:{DEFAULT_PORT}) or a directory.",
        "--listen",
    ),
]
TlsPath = Annotated[Path | None, _option("Holds ca.crt, server.key and server.crt, for mutual TLS.", metavar="DIR")]
Insecure = Annotated[bool, _option("Allow an address that is not loopback without TLS.", "--insecure")]
Senders = Annotated[int | None, _option("End only when N processes have finished. 0: never.", min=0, metavar="N")]
Silence = Annotated[
    float | None,
    _option(f"A sender that is silent for so long is dead. Default: {SILENCE_SECONDS:g}.", min=3, metavar="SECONDS"),
]


def listening_from(
    listen: bool,
    place: Path | None,
    config: Path | None,
    tls_path: Path | None,
    insecure: bool,
    senders: int | None,
    silence: float | None,
) -> Listening | None:
    """None for a check of a dump. The arguments override the config's section `run_ut`."""
    content = parse_file(config) if config else {}
    section = content.get("run_ut") if isinstance(content, dict) else None
    section = dict(section) if isinstance(section, dict) else {}
    if not (listen or (section.get("is_online") is True and place is None)):
        if tls_path or insecure or senders is not None or silence is not None:
            raise InputError("--tls-path, --insecure, --senders and --silence need --listen.")
        return None
    section |= _keys_for(str(place)) if place else {}
    section |= {"tls_path": tls_path} if tls_path else {}
    section |= {"insecure": True} if insecure else {}
    online = online_section(section)
    if senders is None and online.rank_list:
        senders = sum(map(len, online.rank_list))
    return Listening(link_of(online, "server"), senders, silence or SILENCE_SECONDS)


def _keys_for(place: str) -> dict[str, Any]:
    if found := _ADDRESS.fullmatch(place):
        return {"nfs_path": "", "host": found[1] or "", "port": int(found[2])}
    if _HOST.fullmatch(place):
        return {"nfs_path": "", "host": place}
    if ":" in place and "/" not in place:
        raise InputError(f"{place[:100]!r} is no address. Write HOST:PORT, or [HOST]:PORT for IPv6.")
    return {"nfs_path": place}
