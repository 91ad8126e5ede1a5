"""A bucket and a Hub on loopback, whose keys and signatures expire, and which often fail."""

from __future__ import annotations

import collections
import contextlib
import random
import re
import socket
import struct
import threading
import time
from collections.abc import Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

# Of the requests.
CHANCES = {"reset": 0.01, "cut": 0.01, "503": 0.01, "429": 0.002, "slow": 0.005, "trickle": 0.0005}
OUTAGE_SECONDS, OUTAGE_EVERY_SECONDS = 10, 90


class Clouds(ThreadingHTTPServer):
    """A key's name, and a signed URL's query, hold the time at which it expires."""

    request_queue_size = 256

    def __init__(self, folder: Path, key_seconds: float) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.folder, self.key_seconds = folder, key_seconds
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.counts = collections.Counter[str]()
        self._random, self._start = random.Random(0), time.monotonic()

    def fault(self) -> str | None:
        if -(time.monotonic() - self._start) % OUTAGE_EVERY_SECONDS < OUTAGE_SECONDS:
            return "outage"
        weights = [*CHANCES.values(), 1 - sum(CHANCES.values())]
        return self._random.choices([*CHANCES, None], weights)[0]

    def handle_error(self, *_: Any) -> None:
        pass  # Clients hang up.


@contextlib.contextmanager
def serving(folder: Path, key_seconds: float) -> Iterator[Clouds]:
    with Clouds(folder, key_seconds) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: Clouds

    def log_message(self, *_: Any) -> None:
        pass

    def do_HEAD(self) -> None:
        self.do_GET()

    def do_GET(self) -> None:
        server, path = self.server, self.path.partition("?")[0]
        name = path.rpartition("/")[2]
        expiry = re.search(r"(?:Credential=K|Expires=)(\d+)", f"{self.headers} {self.path}")
        is_expired = "/resolve/" not in path and (not expiry or int(expiry[1]) < time.time())
        fault = "expired" if is_expired else server.fault()
        server.counts.update(["requests", *filter(None, [fault])])
        if fault in ("outage", "reset"):
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            self.close_connection = True
        elif fault in ("429", "503"):
            self._reply(int(fault), {"Retry-After": "2"} if fault == "429" else {})
        elif fault == "expired":
            self._reply(403 if "Expires" in self.path else 400, {}, b"<Code>ExpiredToken</Code>")
        elif "/resolve/" in path:
            signed = f"/signed/{name}?Expires={int(time.time() + server.key_seconds)}"
            self._reply(302, {"Location": signed, "X-Linked-Etag": name, "X-Repo-Commit": "0"})
        else:
            self._send_range(server.folder / name, fault)

    def _reply(self, status: int, headers: dict[str, str], body: bytes = b"") -> None:
        self.send_response(status)
        for name, value in {"Content-Length": str(len(body)), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body * (self.command == "GET"))

    def _send_range(self, path: Path, fault: str | None) -> None:
        size = path.stat().st_size
        first, last = map(int, re.findall(r"\d+", self.headers["Range"]))
        with path.open("rb") as file:
            file.seek(first)
            data = file.read(last + 1 - first)
        span = f"bytes {first}-{first + len(data) - 1}/{size}"
        self._reply(206, {"Content-Range": span, "Content-Length": str(len(data)), "ETag": "same"})
        if fault == "cut":
            data, self.close_connection = data[: len(data) // 2], True
        piece, pause = {"slow": (1 << 15, 0.1), "trickle": (1, 0.4)}.get(fault or "", (1 << 30, 0))
        for start in range(0, len(data), piece):
            self.wfile.write(data[start : start + piece])
            time.sleep(pause)
