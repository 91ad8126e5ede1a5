"""An HTTP server on loopback for the files of a folder. It injects faults."""

import contextlib
import re
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

from storage.remote.hub import Hub, tag_of


class Request(NamedTuple):
    method: str
    path: str
    query: str
    headers: dict
    target: str  # As it was sent.
    time: float


class Server(ThreadingHTTPServer):
    """`/NAME` is a file. `/moved/NAME` redirects to it. The Hub's paths lead to `/signed/NAME`."""

    request_queue_size = 256

    def __init__(self, folder, tls=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        if tls:
            self.socket = tls.wrap_socket(self.socket, True, do_handshake_on_connect=False)
        self.folder = folder
        self.url = f"http{'s' * bool(tls)}://127.0.0.1:{self.server_port}"
        self.connections = 0
        self.requests = []
        self.sent = []  # (name, start, bytes) of each body.
        # One for each of the next requests: a status; a status, a body and headers; or "drop",
        # "hang up", "stall", "trickle" or "whole".
        self.faults = []
        self.judge = lambda request: None  # It may give a fault too.
        self.tells_length = True
        self.tells_version = True
        self.always = None  # A fault for every request.
        self.ignores_range = False
        self.seconds_per_64_kb = 0
        self.hub = Hub(self)
        self.closing = threading.Event()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.closing.set()
        self.shutdown()
        self.server_close()

    def handle_error(self, *_):
        pass  # Clients hang up.

    def tar_reads(self):
        return [size for name, _, size in self.sent if ".tar" in name]

    def forget(self):
        self.requests.clear()
        self.sent.clear()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def setup(self):
        self.server.connections += 1
        super().setup()

    def log_message(self, *_):
        pass

    def do_HEAD(self):
        self.do_GET()

    def do_POST(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.do_GET()

    def do_PUT(self):
        self.do_POST()

    def do_GET(self):
        server, url = self.server, urlsplit(self.path)
        path = unquote(url.path)
        headers = {name.lower(): value for name, value in self.headers.items()}
        request = Request(self.command, path, url.query, headers, self.path, time.monotonic())
        server.requests.append(request)
        fault = server.always or server.judge(request) or None
        with contextlib.suppress(IndexError):
            fault = fault or server.faults.pop(0)
        if isinstance(fault, int):
            return self.reply(fault)
        if fault == "hang up":
            self.close_connection = True
            return None
        if fault == "stall":
            return server.closing.wait(60)
        if answer := fault if isinstance(fault, tuple) else server.hub.answer(request):
            return self.reply(answer[0], answer[1], **answer[2])
        if path.startswith("/moved/"):
            return self.reply(302, Location=self.path.removeprefix("/moved"))
        self.file(path.removeprefix("/signed").lstrip("/"), fault)

    def reply(self, status, body=b"", **headers):
        self.send_response(status)
        for name, value in {"Content_Length": len(body), **headers}.items():
            if value is not None:
                self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def file(self, name, fault):
        path = self.server.folder / name
        if not path.is_file():
            return self.reply(404)
        size = path.stat().st_size
        start, end, status = 0, size, 200
        headers = {"ETag": f'"{tag_of(path)[:16]}"', "Last_Modified": self.date_time_string(0)}
        if not self.server.tells_version:
            headers = {}
        wanted = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
        if wanted and not self.server.ignores_range and fault != "whole":
            start, end, status = int(wanted[1]), min(int(wanted[2] or size) + 1, size), 206
            if start >= size:
                return self.reply(416)
            headers["Content_Range"] = f"bytes {start}-{end - 1}/{size}"
        headers["Content_Length"] = end - start
        if self.command == "HEAD":
            return self.reply(status, **headers)
        if not self.server.tells_length:
            headers["Content_Length"], self.close_connection = None, True
        if fault == "drop":
            end, self.close_connection = (start + end) // 2, True
        self.server.sent.append((name, start, end - start))  # Before the client can go on.
        self.reply(status, **headers)
        with path.open("rb") as file:
            file.seek(start)
            while fault == "trickle" and not self.server.closing.wait(0.05):
                self.wfile.write(file.read(1))
            for offset in range(start, end, 65536):
                self.wfile.write(file.read(min(65536, end - offset)))
                time.sleep(self.server.seconds_per_64_kb)
