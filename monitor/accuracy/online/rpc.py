"""Carries the inbox's requests and answers over gRPC, as plain bytes. The training process never imports this."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import grpc

from monitor.accuracy.online.inbox import MAX_REQUEST_BYTES, Answer, Inbox
from monitor.accuracy.online.link import Link, Side, certificate_files
from monitor.messages import InputError

SERVICE, METHOD = "trainermon.Inbox", "Put"
_DEADLINE_SECONDS = 30
_THREADS = 8
_MAX_WAITING_REQUESTS = 256

_CLIENT_OPTIONS = {
    "grpc.enable_http_proxy": 0,  # else $http_proxy would take even loopback elsewhere
    "grpc.initial_reconnect_backoff_ms": 200,
    "grpc.max_reconnect_backoff_ms": 1000,
    "grpc.max_receive_message_length": 2**16,
}
_SERVER_OPTIONS = {
    "grpc.so_reuseport": 0,  # else two checkers would each get some parcels of a sender
    "grpc.max_receive_message_length": MAX_REQUEST_BYTES,
}


def connect(link: Link) -> Callable[[bytes], bytes]:
    # Without the scheme, a host named `unix` would mean a file.
    target, options = f"dns:///{link.address}", list(_CLIENT_OPTIONS.items())
    if link.tls_path:
        channel = grpc.secure_channel(target, grpc.ssl_channel_credentials(*_certificates(link, "client")), options)
    else:
        channel = grpc.insecure_channel(target, options)
    put = channel.unary_unary(f"/{SERVICE}/{METHOD}")

    def ask(request: bytes) -> bytes:
        try:
            return put(request, timeout=_DEADLINE_SECONDS)
        except grpc.RpcError as error:
            return Answer(problem=str(error.details()).rpartition("last error: ")[2]).encode()

    return ask


@contextmanager
def serving(link: Link, inbox: Inbox) -> Iterator[str]:
    """Yields the address, with the port that was chosen for port 0."""
    handler = grpc.unary_unary_rpc_method_handler(lambda request, _context: inbox.answer(request))
    server = grpc.server(
        ThreadPoolExecutor(_THREADS),
        [grpc.method_handlers_generic_handler(SERVICE, {METHOD: handler})],
        options=list(_SERVER_OPTIONS.items()),
        maximum_concurrent_rpcs=_MAX_WAITING_REQUESTS,
    )
    try:
        if link.tls_path:
            authority, key, certificate = _certificates(link, "server")
            credentials = grpc.ssl_server_credentials([(key, certificate)], authority, require_client_auth=True)
            port = server.add_secure_port(link.address, credentials)
        else:
            port = server.add_insecure_port(link.address)
    except RuntimeError as error:
        raise InputError(
            f"Cannot listen on {link.address}: the port is in use, or the address is not this machine's. Give another."
        ) from error
    server.start()
    try:
        yield f"{link.address.rpartition(':')[0]}:{port}"
    finally:
        server.stop(grace=1).wait()


def _certificates(link: Link, side: Side) -> list[bytes]:
    return [path.read_bytes() for path in certificate_files(Path(link.tls_path), side)]
