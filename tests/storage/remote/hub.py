"""A stand-in for the Hugging Face Hub, as strict as its documentation, with me/data."""

import collections
import hashlib
import json
import math
import re
import threading
import time
from urllib.parse import parse_qs, quote, unquote, urlsplit


def tag_of(path):
    status = path.stat()
    return hashlib.sha256(f"{status.st_size} {status.st_mtime_ns}".encode()).hexdigest()


class Hub:
    def __init__(self, server):
        self._server = server
        self.limits = {"api": 500, "resolvers": 3000}  # An anonymous user's, in a fixed window.
        self.window_seconds = 300
        self.window_starts_when_spent = False  # So a slow client still reaches the limit.
        self.asked = collections.Counter()  # In this window.
        self.refused = 0
        self.page = 2
        self.token, self.is_gated = None, False
        self.commit = "0" * 40
        self.signature, self.signed_seconds = "first", 3600
        self.skipped_seconds = 0  # Moves the signatures' clock forward.
        self.storage_url = self.linked_url = server.url  # For files, and for the next page.
        self._window = time.monotonic()
        self._lock = threading.Lock()

    def answer(self, request):
        """A status, a body and headers, unless the request is for a file's bytes."""
        query = {name: values[0] for name, values in parse_qs(request.query).items()}
        if request.path.startswith("/signed/"):
            is_valid = query.get("Signature") == self.signature
            is_in_range = query.get("Range") in (None, request.headers.get("range"))
            is_in_time = float(query.get("Expires", 0)) > self._now()
            return None if is_valid and is_in_range and is_in_time else (403, b"", {})
        pattern = r"(/api)?/datasets/me/data/(?:tree|resolve)/([^/]+)/?(.*)"
        if not (found := re.fullmatch(pattern, urlsplit(request.target).path)):
            return None
        is_allowed, limit = self._count("api" if found[1] else "resolvers")
        if not is_allowed:
            return 429, b"", limit
        status, body, headers = self._answer(request, query, *map(unquote, found.groups("")))
        return status, body, {**headers, **limit}

    def _now(self):
        return time.time() + self.skipped_seconds

    def _count(self, kind):
        with self._lock:
            now = time.monotonic()
            if self.window_starts_when_spent and not self.refused:
                self._window = now
            if now >= self._window + self.window_seconds:
                self._window, self.asked = now, collections.Counter()
            self.asked[kind] += 1
            left = self.limits[kind] - self.asked[kind]
            self.refused += left < 0
            reset = math.floor(self._window + self.window_seconds - now)
        policy = f'"fixed window";"{kind}";q={self.limits[kind]};w={self.window_seconds}'
        headers = {"RateLimit": f'"{kind}";r={max(left, 0)};t={reset}', "RateLimit_Policy": policy}
        return left >= 0, headers

    def _answer(self, request, query, lists, revision, name):
        given = request.headers.get("authorization")
        if self.token and given != f"Bearer {self.token}" and not (self.is_gated and lists):
            code = "GatedRepo" if self.is_gated else "RepoNotFound"
            return 403 if given and self.is_gated else 401, b"", {"X_Error_Code": code}
        path = self._server.folder / name
        if revision not in ("main", "refs/pr/1") or not (
            path.is_dir() if lists else path.is_file()
        ):
            return 404, b"", {"X_Error_Code": "EntryNotFound"}
        if lists:
            return self._listing(request, query, path)
        headers = {"X_Repo_Commit": self.commit, "X_Linked_Etag": f'"{tag_of(path)}"'}
        if name.endswith(".json"):  # Small files stay on the Hub itself.
            return 307, b"", {**headers, "Location": f"/{quote(name)}"}
        signed = f"Expires={self._now() + self.signed_seconds}&Signature={self.signature}"
        if "range" in request.headers:
            signed += f"&Range={quote(request.headers['range'])}"
        location = f"{self.storage_url}/signed/{quote(name)}?{signed}"
        return 302, b"", {**headers, "Location": location, "X_Linked_Size": path.stat().st_size}

    def _listing(self, request, query, folder):
        recursive = query.get("recursive", "").lower() == "true"
        paths = sorted(folder.rglob("*") if recursive else folder.iterdir())
        start = int(query.get("cursor", 0))
        entries = [
            {"type": "directory" if p.is_dir() else "file", "oid": "pointer"}
            | {"path": str(p.relative_to(self._server.folder)), "size": p.stat().st_size}
            | ({"lfs": {"oid": tag_of(p)}} if p.suffix == ".tar" else {})
            for p in paths[start : start + self.page]
        ]
        following = (
            f"{urlsplit(request.target).path}?recursive={recursive}&cursor={start + self.page}"
        )
        link = f'<{self.linked_url}{following}>; rel="next"' if paths[start + self.page :] else None
        return 200, json.dumps(entries).encode(), {"Link": link}
