"""Real parts for online checking, all on loopback. It needs no framework."""

import json
import socket
import subprocess
import sys
import threading
import time
from contextlib import suppress

PATIENCE = 240
"""Seconds, for what is bound to happen. No test waits this long unless it fails."""


def wait_for(condition):
    deadline = time.monotonic() + PATIENCE
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return found


def journal(directory):
    """The whole lines, with any repeats."""
    path = directory / "verdicts.jsonl"
    return [json.loads(line) for line in path.read_text().split("\n")[1:-1]] if path.exists() else []


def judged(directory):
    return sorted((line["step"], line["rank"], line["name"], line["status"]) for line in journal(directory))


class CheckerProcess:
    def __init__(self, output, place, *options):
        self.log = output.with_name(f"{output.name}-{time.monotonic_ns()}.log")
        command = ["-c", "from dumps_to_tb.cli import main; main()", "check", "--listen", place, "-o", output, "--json"]
        with self.log.open("w") as log:
            self.process = subprocess.Popen([sys.executable, *command, *options], stdout=subprocess.PIPE, stderr=log)

    def port(self):
        def said():
            assert self.process.poll() is None, self.log.read_text()
            return self.log.read_text().partition("Listening on ")[2].partition("\n")[0]

        return int(wait_for(said).rpartition(":")[2])

    def result(self):
        printed = self.process.communicate(timeout=PATIENCE)[0]
        assert printed, self.log.read_text()
        return self.process.returncode, json.loads(printed)

    def kill(self):
        with self.process:
            self.process.kill()


class Relay:
    """Passes connections on to `target`, and cuts each once `cut_after` bytes have gone through it."""

    def __init__(self, target=None, cut_after=float("inf")):
        self.target, self.cut_after, self.cuts = target, cut_after, 0
        self._server = socket.create_server(("127.0.0.1", 0))
        self.port = self._server.getsockname()[1]
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self):
        self._server.shutdown(socket.SHUT_RDWR)
        self._server.close()

    def _accept(self):
        with suppress(OSError):
            while True:
                threading.Thread(target=self._serve, args=(self._server.accept()[0],), daemon=True).start()

    def _serve(self, near):
        with near, suppress(OSError):
            if self.target:
                with socket.create_connection(("127.0.0.1", self.target)) as far:
                    threading.Thread(target=self._pass, args=(far, near), daemon=True).start()
                    self._pass(near, far)

    def _pass(self, source, sink):
        passed = 0
        with suppress(OSError):
            while passed < self.cut_after and (data := source.recv(2**16)):
                sink.sendall(data)
                passed += len(data)
        self.cuts += passed >= self.cut_after
        for end in (source, sink):
            with suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)


def make_certificates(directory):
    """As docs/checking-online.md says."""
    directory.mkdir()
    new = ["openssl", "req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes", "-days", "2"]
    signed = ["-CA", "ca.crt", "-CAkey", "ca.key", "-addext", "basicConstraints=CA:FALSE"]
    for name, more in {
        "ca": [],
        "server": [*signed, "-addext", "subjectAltName=IP:127.0.0.1"],
        "client": signed,
    }.items():
        files = ["-subj", f"/CN={name}", "-keyout", f"{name}.key", "-out", f"{name}.crt"]
        subprocess.run([*new, *files, *more], cwd=directory, check=True, capture_output=True)
    return directory
