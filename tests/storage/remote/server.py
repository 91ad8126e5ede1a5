"""An HTTP server on loopback for the files of a folder. It injects faults, and stands in for the
Hugging Face Hub."""

import contextlib
import hashlib
import json
import re
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from urllib.parse import parse_qs, quote, unquote, urlsplit


class Request(NamedTuple):
    method: str
    path: str
    query: str
    headers: dict


class Server(ThreadingHTTPServer):
    """`/NAME` is a file. `/moved/NAME` redirects to it. The Hub's paths lead to `/signed/NAME`."""

    request_queue_size = 256
    HUB_PAGE = 2

    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.folder = folder
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.requests = []
        self.sent = []  # (name, start, bytes) of each body.
        self.faults = []  # One for each of the next requests: a status, "drop" or "stall".
        self.always = None  # A fault for every request.
        self.ignores_range = False
        self.seconds_per_64_kb = 0
        self.token = None  # What the Hub asks for.
        self.signature = "first"
        self.storage_url = self.url  # Where the Hub redirects to.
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


def _tag(path):
    status = path.stat()
    return hashlib.sha256(f"{status.st_size} {status.st_mtime_ns}".encode()).hexdigest()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def do_HEAD(self):
        self.do_GET()

    def do_GET(self):
        server, url = self.server, urlsplit(self.path)
        path = unquote(url.path)
        headers = {name.lower(): value for name, value in self.headers.items()}
        server.requests.append(Request(self.command, path, url.query, headers))
        fault = server.always
        with contextlib.suppress(IndexError):
            fault = fault or server.faults.pop(0)
        if isinstance(fault, int):
            return self.reply(fault)
        if fault == "stall":
            return server.closing.wait(60)
        if hub := re.fullmatch(
            r"(/api)?/datasets/me/data/(?:tree|resolve)/([^/]+)/?(.*)", url.path
        ):
            return self.hub(bool(hub[1]), unquote(hub[2]), unquote(hub[3]), parse_qs(url.query))
        if path.startswith("/moved/"):
            return self.reply(302, Location=self.path.removeprefix("/moved"))
        if path.startswith("/signed/") and url.query != f"Signature={server.signature}":
            return self.reply(403)
        self.file(path.removeprefix("/signed").lstrip("/"), drop=fault == "drop")

    def reply(self, status, body=b"", **headers):
        self.send_response(status)
        for name, value in {"Content_Length": len(body), **headers}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def file(self, name, drop):
        path = self.server.folder / name
        if not path.is_file():
            return self.reply(404)
        size = path.stat().st_size
        start, end, status = 0, size, 200
        headers = {"ETag": f'"{_tag(path)[:16]}"', "Last_Modified": self.date_time_string(0)}
        wanted = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
        if wanted and not self.server.ignores_range:
            start, end, status = int(wanted[1]), min(int(wanted[2] or size) + 1, size), 206
            if start >= size:
                return self.reply(416)
            headers["Content_Range"] = f"bytes {start}-{end - 1}/{size}"
        headers["Content_Length"] = end - start
        if self.command == "HEAD":
            return self.reply(status, **headers)
        if drop:
            end, self.close_connection = (start + end) // 2, True
        self.server.sent.append((name, start, end - start))  # Before the client can go on.
        self.reply(status, **headers)
        with path.open("rb") as file:
            file.seek(start)
            for offset in range(start, end, 65536):
                self.wfile.write(file.read(min(65536, end - offset)))
                time.sleep(self.server.seconds_per_64_kb)

    def hub(self, lists, revision, name, query):
        server = self.server
        if server.token and self.headers.get("Authorization") != f"Bearer {server.token}":
            return self.reply(401)
        path = server.folder / name
        if revision not in ("main", "refs/pr/1") or not path.exists():
            return self.reply(404)
        if not lists and path.is_dir():
            return self.reply(404)
        if not lists and name.endswith(".json"):  # Small files stay on the Hub itself.
            return self.reply(307, Location=f"/{quote(name)}")
        if not lists:
            return self.reply(
                302,
                Location=f"{server.storage_url}/signed/{quote(name)}?Signature={server.signature}",
                X_Linked_Etag=f'"{_tag(path)}"',
                X_Linked_Size=path.stat().st_size,
            )
        recursive = query.get("recursive", [""])[0].lower() == "true"
        entries = [
            {"type": "directory" if p.is_dir() else "file", "oid": "pointer"}
            | {"path": str(p.relative_to(server.folder)), "size": p.stat().st_size}
            | ({"lfs": {"oid": _tag(p)}} if p.suffix == ".tar" else {})
            for p in sorted(path.rglob("*") if recursive else path.iterdir())
        ]
        start = int(query.get("cursor", [0])[0])
        end = start + server.HUB_PAGE
        following = f"{server.url}{urlsplit(self.path).path}?recursive={recursive}&cursor={end}"
        more = {"Link": f'<{following}>; rel="next"'} if entries[end:] else {}
        self.reply(200, json.dumps(entries[start:end]).encode(), **more)
