"""Serves a folder on loopback, with ranges and a delay, from a process of its own."""

from __future__ import annotations

import contextlib
import multiprocessing
import re
import time
from collections.abc import Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any, NamedTuple

import psutil


class Totals(NamedTuple):
    requests: float
    bytes: float
    cpu_seconds: float

    def since(self, earlier: Totals) -> Totals:
        return Totals(*(now - then for now, then in zip(self, earlier, strict=True)))


class SlowServer:
    def __init__(self, url: str, pid: int, counts: Any) -> None:
        self.url, self._process, self._counts = url, psutil.Process(pid), counts

    def totals(self) -> Totals:
        """Requests and bytes count only for tars."""
        times = self._process.cpu_times()
        return Totals(self._counts[0], self._counts[1], times.user + times.system)


@contextlib.contextmanager
def serving(folder: Path, delay_s: float) -> Iterator[SlowServer]:
    context = multiprocessing.get_context("fork")
    counts = context.Array("d", 2)

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"
        disable_nagle_algorithm = True

        def log_message(self, *_: Any) -> None:
            pass

        def do_GET(self) -> None:
            time.sleep(delay_s)
            path = folder / self.path.lstrip("/")
            size = path.stat().st_size
            wanted = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
            start, end = (int(wanted[1]), min(int(wanted[2]) + 1, size)) if wanted else (0, size)
            self.send_response(206 if wanted else 200)
            self.send_header("Content-Length", str(end - start))
            self.send_header("ETag", '"unchanging"')
            if wanted:
                self.send_header("Content-Range", f"bytes {start}-{end - 1}/{size}")
            self.end_headers()
            with counts.get_lock():
                counts[0] += path.suffix == ".tar"
                counts[1] += (end - start) * (path.suffix == ".tar")
            with path.open("rb") as file:
                self.connection.sendfile(file, start, end - start)

    class Server(ThreadingHTTPServer):
        request_queue_size = 256

        def handle_error(self, *_: Any) -> None:
            pass  # Clients hang up.

    with Server(("127.0.0.1", 0), Handler) as server:
        process = context.Process(target=server.serve_forever, daemon=True)
        process.start()
        assert process.pid is not None
        try:
            yield SlowServer(f"http://127.0.0.1:{server.server_port}", process.pid, counts)
        finally:
            process.kill()
            process.join()
