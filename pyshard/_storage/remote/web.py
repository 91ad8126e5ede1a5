"""HTTP and HTTPS. Each call is one try, and may raise RequestError.

obstore would hide a reply's headers, spell a path its own way, and need a pool for each signed URL.
"""

import base64
import contextlib
import email.utils
import re
import ssl
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any
from urllib.parse import urljoin

import urllib3
from urllib3 import BaseHTTPResponse as Reply
from urllib3 import exceptions

from pyshard._base.errors import logger
from pyshard._core import VERSION
from pyshard._storage.remote import urls
from pyshard._storage.remote.connections import Connections, login_of
from pyshard._storage.remote.options import Options
from pyshard._storage.remote.replies import (
    RANGE_IGNORED,
    RANGE_UNSATISFIED,
    REFUSED,
    SILENT,
    UNKNOWN_SIZE,
    ObjectInfo,
    RequestError,
    clean_tag,
    untrusted,
)

_CHUNK_BYTES = 1 << 20
_MOST_REDIRECTS = 10
_MOST_DRAINED_BYTES = 1 << 16
_REDIRECTS = 301, 302, 303, 307, 308


class Web:
    def __init__(self, options: Options) -> None:
        self._connections = Connections(options)
        self._headers = urllib3.HTTPHeaderDict(options.client.get("default_headers"))
        self._headers.setdefault(
            "User-Agent", options.client.get("user_agent", f"pyshard/{VERSION}")
        )
        self._holds: dict[str, tuple[float, int, str]] = {}  # By origin: until when, and why.

    def get(
        self, url: str, headers: Mapping[str, str], span: tuple[int, int] | None
    ) -> Iterator[Any]:
        """Yield the object's ObjectInfo, and then its bytes: those of a span in one buffer."""
        if span:
            headers = {**headers, "Range": f"bytes={span[0]}-{span[1] - 1}"}
        with self.request("GET", url, headers) as (_, reply):
            check(reply)
            length = reply.headers.get("Content-Length", "")
            size = int(length) if length.isdigit() else UNKNOWN_SIZE
            if reply.status == 206:
                size = _whole_size(reply, span)
            elif span and span != (0, size):
                raise RequestError(RANGE_IGNORED, "the server ignores ranges")
            tag = reply.headers.get("ETag") or reply.headers.get("Last-Modified", "")
            yield ObjectInfo(size, clean_tag(tag))
            if not span:
                yield from reply.stream(_CHUNK_BYTES)
                return
            wanted = (span[1] if size == UNKNOWN_SIZE else min(span[1], size)) - span[0]
            if len(data := reply.read(wanted + 1)) < wanted:
                raise RequestError(None, "the connection failed: it ended in the middle of a reply")
        yield data

    @contextlib.contextmanager
    def request(
        self,
        method: str,
        url: str,
        headers: Mapping[str, str],
        follows: Callable[[Reply, str], bool] = lambda reply, following: True,
    ) -> Iterator[tuple[str, Reply]]:
        """The last reply, and its URL or, if `follows` said no, where it leads."""
        (sent := self._headers.copy()).update(headers)
        if login := login_of(url):
            sent["Authorization"] = f"Basic {base64.b64encode(login.encode()).decode()}"
        for _ in range(_MOST_REDIRECTS):
            with _translating(), self._send(method, url, sent) as reply:
                location = reply.status in _REDIRECTS and reply.headers.get("Location")
                following = urljoin(url, location) if location else url
                if not location or not follows(reply, following):
                    yield following, reply
                    return
            if urls.origin_of(following) != urls.origin_of(url):
                for name in urllib3.Retry.DEFAULT_REMOVE_HEADERS_ON_REDIRECT:
                    sent.discard(name)
            url = following
        raise RequestError(REFUSED, "the server redirects in a circle")

    @contextlib.contextmanager
    def _send(self, method: str, url: str, headers: Mapping[str, str]) -> Iterator[Reply]:
        """When a server names a wait, all threads keep to it."""
        origin = urls.origin_of(url)
        until, status, text = self._holds.get(origin, (0, 0, ""))
        if (wait := until - time.monotonic()) > 0:
            raise RequestError(status, text, wait)
        plain = re.sub(r"(?<=://)[^/?#]*@", "", url, count=1) if login_of(url) else url
        reply = self._connections.manager_for(url).urlopen(
            method, plain, False, headers=headers, preload_content=False, decode_content=False
        )
        try:
            if reply.status in (429, 503) and (wait := _named_wait(reply)) > 0:
                text, now = answer_of(reply), time.monotonic()
                is_news = self._holds.get(origin, (0,))[0] < now
                self._holds[origin] = now + wait, reply.status, text
                if is_news:
                    logger.warning("%s: %s; waiting %.0f s, as it asks", origin, text, wait)
                raise RequestError(reply.status, text, wait)
            yield reply
        finally:
            if reply.length_remaining is not None and reply.length_remaining <= _MOST_DRAINED_BYTES:
                with contextlib.suppress(RequestError):
                    reply.drain_conn()  # So that the connection can be used again.
            reply.close()
            reply.release_conn()


def check(reply: Reply) -> None:
    if reply.status >= 300:
        raise RequestError(reply.status, answer_of(reply))


def answer_of(reply: Reply) -> str:
    """Of a body, only the code is safe to show: S3's repeats the signature."""
    code = re.search(rb"<Code>(\w+)</Code>", reply.read(1024))
    return f"the server answered {reply.status} {reply.reason}" + (
        f" ({code[1].decode()})" if code else ""
    )


def _whole_size(reply: Reply, span: tuple[int, int] | None) -> int:
    found = re.fullmatch(r"bytes (\d+)-(\d+)/(\d+|\*)", reply.headers.get("Content-Range", ""))
    size = int(found[3]) if found and found[3].isdigit() else UNKNOWN_SIZE
    if span and 0 <= size <= span[0]:
        raise RequestError(RANGE_UNSATISFIED, "the file is shorter than that")
    if not (found and span and int(found[1]) == span[0] and int(found[2]) + 1 in (span[1], size)):
        raise RequestError(RANGE_IGNORED, "the server sends other ranges than it is asked for")
    return size


def _named_wait(reply: Reply) -> float:
    """Retry-After has seconds or a date. The Hub has the draft standard's RateLimit."""
    after = reply.headers.get("Retry-After", "").strip()
    if re.fullmatch(r"\d+(\.\d+)?", after):
        return float(after)
    if date := email.utils.parsedate_tz(after):
        sent = email.utils.parsedate_tz(reply.headers.get("Date", ""))  # The clocks may differ.
        return email.utils.mktime_tz(date) - (email.utils.mktime_tz(sent) if sent else time.time())
    reset = re.search(r"\bt=(\d+)", reply.headers.get("RateLimit", ""))
    return int(reset[1]) + 1 if reset and reply.status == 429 else 0


@contextlib.contextmanager
def _translating() -> Iterator[None]:
    """Only the texts of the system's errors are shown. Those of the others may hold secrets."""
    try:
        yield
    except exceptions.HTTPError as error:
        causes: list[BaseException] = [error]
        while (cause := causes[-1].__cause__ or causes[-1].__context__) and cause not in causes:
            causes.append(cause)
        system = next((cause for cause in causes if isinstance(cause, OSError)), None)
        if isinstance(system, ssl.SSLCertVerificationError):
            raise untrusted(system.verify_message) from None
        if isinstance(system, TimeoutError):
            raise RequestError(None, SILENT) from None
        if isinstance(error, ValueError):
            text = f"the URL or its proxy can't be used ({type(error).__name__})"
            raise RequestError(REFUSED, text) from None
        reason = system or "it ended in the middle of a reply, or that was not HTTP"
        raise RequestError(None, urls.scrub(f"the connection failed: {reason}")) from None
