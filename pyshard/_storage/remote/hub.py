"""The Hugging Face Hub: where its files are, and what its folders hold.

These requests need headers of the reply, which obstore does not show, so they use urllib.
"""

import contextlib
import http.client
import json
import os
import re
import urllib.error
import urllib.request
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote, unquote, urljoin

from pyshard._base.errors import ShardError
from pyshard._storage.remote import urls
from pyshard._storage.remote.client import clean_tag
from pyshard._storage.remote.retry import REFUSED, RequestError

_URL = re.compile(
    r"(hf://datasets/([^/@]+/[^/@]+)(?:@(refs/pr/\d+|refs/convert/\w+|[^/]+))?)(?:/(.*))?"
)
_MOST_REDIRECTS = 5
_LONGEST_WAIT_SECONDS = 300  # The Hub counts requests over five minutes.


class Address(NamedTuple):
    root: str  # Of the hf:// URL.
    repository: str
    revision: str
    path: str

    @classmethod
    def of(cls, url: str) -> "Address":
        if not (found := _URL.fullmatch(url)):
            raise ShardError("expected hf://datasets/OWNER/NAME[@REVISION]/PATH", url)
        return cls(found[1], found[2], quote(unquote(found[3] or "main"), safe=""), found[4] or "")


class Location(NamedTuple):
    url: str
    headers: Mapping[str, str]
    tag: str | None  # The Hub's, which does not depend on the server that has the bytes.


class Hub:
    """Each method makes one try, and may raise RequestError."""

    def __init__(self, token: str | bool | None, silence_seconds: float) -> None:
        self._endpoint = (os.environ.get("HF_ENDPOINT") or "https://huggingface.co").rstrip("/")
        if token is True or token in (None, ""):  # True and False mean what they do to its tools.
            token = _saved_token()
        token = token and str(token).strip()
        self._headers = {"Authorization": f"Bearer {token}"} if token else {}
        self._silence_seconds = silence_seconds
        self._opener = urllib.request.build_opener(_NoRedirects)

    def locate(self, address: Address) -> Location:
        """The Hub limits how often this is asked, so the result should be kept while it works."""
        _, repository, revision, path = address
        url = f"{self._endpoint}/datasets/{repository}/resolve/{revision}/{quote(path)}"
        url, headers, _ = self._follow("HEAD", url)
        tag = headers.get("X-Linked-Etag")
        return Location(url, self._headers if self._is_own(url) else {}, tag and clean_tag(tag))

    def first_page(self, address: Address, recursive: bool) -> str:
        _, repository, revision, path = address
        url = f"{self._endpoint}/api/datasets/{repository}/tree/{revision}/{quote(path)}"
        return f"{url.rstrip('/')}?recursive={str(recursive).lower()}"

    def read_page(self, url: str) -> tuple[list[str], str | None]:
        """The paths of its files, and the next page."""
        url, headers, body = self._follow("GET", url)
        try:
            paths = [entry["path"] for entry in json.loads(body) if entry["type"] == "file"]
        except (ValueError, KeyError, TypeError):
            raise RequestError(REFUSED, "the Hub's listing makes no sense") from None
        following = re.search(r'<([^>]+)>;\s*rel="?next', headers.get("Link", ""))
        return paths, urljoin(url, following[1]) if following else None

    def _is_own(self, url: str) -> bool:
        return urls.origin_of(url) == urls.origin_of(self._endpoint)

    def _follow(self, method: str, url: str) -> tuple[str, Any, bytes]:
        """Stops before a signed URL or another host, which must not see the token."""
        headers: Any = {}
        for _ in range(_MOST_REDIRECTS):
            if not self._is_own(url) or "X-Linked-Etag" in headers:
                return url, headers, b""
            status, headers, body = self._request(method, url)
            if status < 300:
                return url, headers, body
            url = urljoin(url, headers.get("Location", ""))
        raise RequestError(REFUSED, "the Hub redirects in a circle")

    def _request(self, method: str, url: str) -> tuple[int, Any, bytes]:
        request = urllib.request.Request(url, headers=self._headers, method=method)
        try:
            with self._opener.open(request, timeout=self._silence_seconds) as reply:
                return reply.status, reply.headers, reply.read()
        except urllib.error.HTTPError as error:
            with error:
                if error.code < 400:
                    return error.code, error.headers, b""
                text = f"the Hub answered {error.code} {error.reason}"
                if error.code in (401, 403):
                    text += ". A private or gated dataset needs `hf auth login`, or $HF_TOKEN"
                reset = re.search(r"\bt=(\d+)", error.headers.get("RateLimit", ""))
                wait = min(int(reset[1]), _LONGEST_WAIT_SECONDS) if reset else 0
                raise RequestError(error.code, text, wait if error.code == 429 else 0) from None
        except (OSError, http.client.HTTPException) as error:
            raise RequestError(None, urls.scrub(f"the connection failed: {error}")) from None


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    def redirect_request(self, *_: Any, **__: Any) -> None:
        return None


def _saved_token() -> str | None:
    """From where the Hub's own tools keep it."""
    cache = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    home = os.environ.get("HF_HOME") or f"{cache}/huggingface"
    token = os.environ.get("HF_TOKEN")
    with contextlib.suppress(OSError):
        path = Path(os.environ.get("HF_TOKEN_PATH") or f"{home}/token")
        token = token or path.expanduser().read_text()
    return token and token.strip()
