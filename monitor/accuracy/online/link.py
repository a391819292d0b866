"""Where parcels go, and the rule for addresses: loopback, or mutual TLS, or the user's explicit word."""

from __future__ import annotations

import importlib.util
import ipaddress
import ssl
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from monitor.dumping.disk import usable_root
from monitor.messages import InputError

if TYPE_CHECKING:  # the courier loads this module, and needs no config
    from monitor.config.online_settings import Online

DEFAULT_PORT = 29617

Side = Literal["client", "server"]


@dataclass(frozen=True)
class Link:
    """Where parcels go: a directory, or else an address."""

    directory: str = ""
    address: str = ""
    tls_path: str = ""

    def __str__(self) -> str:
        return self.directory or self.address


def link_of(online: Online, side: Side) -> Link:
    """Refuses what is unsafe or cannot work. It looks up no name and opens no socket."""
    _require("safetensors", *(() if online.nfs_path else ("grpc",)))
    if online.nfs_path:
        return Link(directory=str(usable_root(online.nfs_path, key="nfs_path")))
    host = online.host.strip("[]") or "127.0.0.1"
    port = DEFAULT_PORT if online.port == -1 else online.port
    if side == "client" and not port:
        raise InputError("port is 0. Give the port that `trainermon check --listen` printed.")
    if host == "localhost" and not online.tls_path:  # with TLS, the certificate may name it
        host = "127.0.0.1"
    if not (online.tls_path or online.insecure or _is_loopback(host)):
        tls, flag = ("--tls-path", "--insecure") if side == "server" else ("tls_path", '"insecure": true')
        raise InputError(
            f"{host} is not a loopback address, and calls hold weights and data. Use mutual TLS ({tls}), "
            f"or allow plain text on a network that you trust ({flag})."
        )
    tls_path = online.tls_path and str(_checked_certificates(Path(online.tls_path).expanduser().absolute(), side))
    return Link(address=f"[{host}]:{port}" if ":" in host else f"{host}:{port}", tls_path=tls_path)


def certificate_files(directory: Path, side: Side) -> tuple[Path, Path, Path]:
    """The authority, the key and the certificate."""
    return directory / "ca.crt", directory / f"{side}.key", directory / f"{side}.crt"


def _require(*modules: str) -> None:
    if missing := [module for module in modules if importlib.util.find_spec(module) is None]:
        raise InputError(f"Online checking needs {missing[0]}: pip install grpcio safetensors (the extra `online`).")


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def _checked_certificates(directory: Path, side: Side) -> Path:
    authority, key, certificate = files = certificate_files(directory, side)
    if missing := [path.name for path in files if not path.is_file()]:
        raise InputError(f"{directory} lacks {', '.join(missing)}. Put them there, or leave tls_path empty for no TLS.")
    if (directory / "crl.pem").exists():
        raise InputError(
            f"{directory / 'crl.pem'}: revocation lists cannot be applied, so a revoked certificate would be let in. "
            "Issue certificates from a new authority, and remove the file."
        )

    def no_password() -> str:
        raise InputError(f"{key} is encrypted. Decrypt it, as with `openssl pkey`, into a file that only you can read.")

    try:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.load_verify_locations(authority)
        context.load_cert_chain(certificate, key, no_password)
    except OSError as error:
        raise InputError(
            f"{directory}: ca.crt, {key.name} and {certificate.name} must be PEM files, and the key that of the "
            f"certificate. {error}."
        ) from error
    return directory
