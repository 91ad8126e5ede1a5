"""The store for HTTP and HTTPS, and the HTTP client that other stores share.

The client is built on urllib3. obstore would hide response headers, re-encode paths, and need a
separate connection pool for each signed URL.
"""

import base64
import contextlib
import email.utils
import functools
import http.client
import io
import ipaddress
import logging
import re
import ssl
import threading
import time
import urllib.request
from collections.abc import Callable, Generator, Iterator, Mapping
from typing import Any
from urllib.parse import unquote, urljoin, urlsplit

import urllib3
from urllib3 import BaseHTTPResponse as Response
from urllib3.connection import HTTPConnection, HTTPSConnection

from pyshard._base.errors import ShardError, logger
from pyshard._core import VERSION
from pyshard._storage import urls
from pyshard._storage.options import Options
from pyshard._storage.stores.store import (
    CHUNK_BYTES,
    INVALID_REQUEST,
    RANGE_IGNORED,
    RANGE_UNSATISFIABLE,
    TIMED_OUT,
    UNKNOWN_SIZE,
    FileInfo,
    Listing,
    NetworkStore,
    RequestError,
    RetryPolicy,
    Span,
    StallDetector,
    Stop,
)
from pyshard._storage.threads import THREAD_NAME

_MAX_ORIGINS = 64
_MAX_REDIRECTS = 10
_MAX_DRAINED_BYTES = 1 << 16


class HttpStore(NetworkStore):
    """Reads files from web servers."""

    def __init__(self, options: Options, retries: RetryPolicy, client: "HttpClient") -> None:
        super().__init__(retries)
        self._options, self._client = options, client

    def list(self, url: str, stop: Stop, recursive: bool = False) -> Listing | None:
        if not (name := urls.name_of(url)).endswith("/"):
            return None
        raise ShardError(
            "HTTP cannot list the files in a folder; pass a brace pattern such as "
            "{0000..0099}.tar, or the URL of a published pyshard-index.json",
            name,
        )

    def _get(self, url: str, span: Span | None) -> Generator[Any, None, None]:
        if self._options.query and "?" not in url:
            url = f"{url}?{self._options.query}"
        return self._client.get(url, self._options.headers, span)


class HttpClient:
    """Sends HTTP requests. Each call makes one attempt, and raises RequestError if it fails."""

    def __init__(self, options: Options) -> None:
        self._pools = _ConnectionPools(options)
        self._headers = urllib3.HTTPHeaderDict(options.client.get("default_headers"))
        user_agent = options.client.get("user_agent", f"pyshard/{VERSION}")
        self._headers.setdefault("User-Agent", user_agent)
        # For each origin that asked for a wait: when the wait ends, and the status and message.
        self._rate_limits: dict[str, tuple[float, int, str]] = {}

    def get(
        self, url: str, headers: Mapping[str, str], span: Span | None
    ) -> Generator[Any, None, None]:
        """Download a file: yield its size and version, then its bytes. A `span` is one chunk."""
        if span:
            headers = {**headers, "Range": f"bytes={span[0]}-{span[1] - 1}"}
        with self.request("GET", url, headers) as (_, response):
            raise_for_status(response)
            length = response.headers.get("Content-Length", "")
            size = int(length) if length.isdigit() else UNKNOWN_SIZE
            if response.status == 206:
                size = _size_from_content_range(response, span)
            elif span and span != (0, size):
                raise RequestError(RANGE_IGNORED, "the server ignores range requests")
            tag = response.headers.get("ETag") or response.headers.get("Last-Modified", "")
            yield FileInfo(size, normalize_etag(tag))
            if not span:
                yield from response.stream(CHUNK_BYTES)
                return
            expected = (span[1] if size == UNKNOWN_SIZE else min(span[1], size)) - span[0]
            if len(data := response.read(expected + 1)) < expected:
                raise RequestError(None, "the connection failed: the response was incomplete")
        yield data

    @contextlib.contextmanager
    def request(
        self,
        method: str,
        url: str,
        headers: Mapping[str, str],
        should_follow: Callable[[Response, str], bool] = lambda response, target: True,
    ) -> Iterator[tuple[str, Response]]:
        """Send a request, follow redirects, and yield the final URL and the last response.

        If `should_follow` returns False for a redirect, this yields that redirect's target and
        response.
        """
        (sent := self._headers.copy()).update(headers)
        if login := _login_of(url):
            sent["Authorization"] = f"Basic {base64.b64encode(login.encode()).decode()}"
        # urllib3 would send every redirect through the proxy of the first URL, and cannot stop at
        # a chosen redirect, so they are followed here.
        for _ in range(_MAX_REDIRECTS):
            with _translate_errors(), self._send(method, url, sent) as response:
                location = response.get_redirect_location()
                target = urljoin(url, location) if location else url
                if not location or not should_follow(response, target):
                    yield target, response
                    return
            if urls.origin_of(target) != urls.origin_of(url):
                for name in urllib3.Retry.DEFAULT_REMOVE_HEADERS_ON_REDIRECT:
                    sent.discard(name)
            url = target
        raise RequestError(
            INVALID_REQUEST, f"the server redirected {_MAX_REDIRECTS} times in a row; check the URL"
        )

    @contextlib.contextmanager
    def _send(self, method: str, url: str, headers: Mapping[str, str]) -> Iterator[Response]:
        """Send one HTTP request, or raise at once if the server's rate limit is still in force."""
        origin = urls.origin_of(url)
        until, status, text = self._rate_limits.get(origin, (0, 0, ""))
        if (wait := until - time.monotonic()) > 0:
            raise RequestError(status, text, wait)
        if _login_of(url):
            url = re.sub(r"(?<=://)[^/?#]*@", "", url, count=1)
        response = self._pools.manager_for(origin).urlopen(
            method, url, False, headers=headers, preload_content=False, decode_content=False
        )
        try:
            if response.status in (429, 503) and (wait := _requested_wait(response)) > 0:
                text, now = describe_response(response), time.monotonic()
                is_new = self._rate_limits.get(origin, (0,))[0] < now
                self._rate_limits[origin] = now + wait, response.status, text
                if is_new:
                    logger.warning("%s: %s; waiting %.0f s, as it requested", origin, text, wait)
                raise RequestError(response.status, text, wait)
            yield response
        finally:
            unread = response.length_remaining
            if unread is not None and unread <= _MAX_DRAINED_BYTES:
                with contextlib.suppress(RequestError):
                    response.drain_conn()  # This lets the connection be reused.
            response.close()
            response.release_conn()


def raise_for_status(response: Response) -> None:
    if response.status >= 300:
        raise RequestError(response.status, describe_response(response))


def describe_response(response: Response) -> str:
    """Describe an HTTP error response, without its body, which may quote a secret signature."""
    code = re.search(rb"<Code>(\w+)</Code>", response.read(1024))
    text = f"the server answered {response.status} {response.reason}"
    return f"{text} ({code[1].decode()})" if code else text


def normalize_etag(etag: str) -> str:
    return etag.removeprefix("W/").strip('"')


def certificate_error(cause: str) -> RequestError:
    return RequestError(
        INVALID_REQUEST,
        f"the server's certificate is not trusted ({cause}). If a private certificate authority "
        "issued it, pass that authority's PEM file as ca_file in storage_options",
    )


def _login_of(url: str) -> str | None:
    parts = urlsplit(url)
    return parts.username and f"{unquote(parts.username)}:{unquote(parts.password or '')}"


def _size_from_content_range(response: Response, span: Span | None) -> int:
    """Return the size of the whole file, after checking that the server sent the right range."""
    found = re.fullmatch(r"bytes (\d+)-(\d+)/(\d+|\*)", response.headers.get("Content-Range", ""))
    size = int(found[3]) if found and found[3].isdigit() else UNKNOWN_SIZE
    if span and 0 <= size <= span[0]:
        raise RequestError(RANGE_UNSATISFIABLE, "the file ends before the requested range")
    if not (found and span and int(found[1]) == span[0] and int(found[2]) + 1 in (span[1], size)):
        raise RequestError(RANGE_IGNORED, "the server sent a range that was not requested")
    return size


def _requested_wait(response: Response) -> float:
    """Return how many seconds a response's Retry-After or RateLimit header says to wait."""
    after = response.headers.get("Retry-After", "").strip()
    if re.fullmatch(r"\d+(\.\d+)?", after):
        return float(after)
    if date := email.utils.parsedate_tz(after):
        sent = email.utils.parsedate_tz(response.headers.get("Date", ""))  # Our clock may differ.
        return email.utils.mktime_tz(date) - (email.utils.mktime_tz(sent) if sent else time.time())
    reset = re.search(r"\bt=(\d+)", response.headers.get("RateLimit", ""))
    return int(reset[1]) + 1 if reset and response.status == 429 else 0


@contextlib.contextmanager
def _translate_errors() -> Iterator[None]:
    """Convert urllib3's errors to RequestError, without their text, which may contain secrets."""
    try:
        yield
    except urllib3.exceptions.HTTPError as error:
        causes: list[BaseException] = [error]
        while (cause := causes[-1].__cause__ or causes[-1].__context__) and cause not in causes:
            causes.append(cause)
        os_error = next((cause for cause in causes if isinstance(cause, OSError)), None)
        if isinstance(os_error, ssl.SSLCertVerificationError):
            raise certificate_error(os_error.verify_message) from None
        if isinstance(os_error, TimeoutError):
            raise RequestError(None, TIMED_OUT) from None
        if isinstance(error, ValueError):
            text = f"the URL or the address of its proxy is invalid ({type(error).__name__})"
            raise RequestError(INVALID_REQUEST, text) from None
        reason = os_error or "the response was incomplete, or was not HTTP"
        raise RequestError(None, urls.scrub(f"the connection failed: {reason}")) from None


class _ConnectionPools:
    """Keeps a pool of connections for each server, through the proxy that applies to it."""

    def __init__(self, options: Options) -> None:
        self._options = options
        self._managers: dict[str | None, urllib3.PoolManager] = {}  # By proxy.
        self._proxies: dict[str, str | None] = {}  # By origin.
        self._lock = threading.Lock()

    def manager_for(self, origin: str) -> urllib3.PoolManager:
        with self._lock:
            if origin not in self._proxies:
                self._proxies[origin] = self._proxy_for(origin)
            if (proxy := self._proxies[origin]) not in self._managers:
                self._managers[proxy] = self._create_manager(proxy)
            return self._managers[proxy]

    def _proxy_for(self, origin: str) -> str | None:
        scheme, _, host = origin.partition("://")
        proxies, client = urllib.request.getproxies(), self._options.client
        if "proxy_url" in client:
            proxies = {"all": client["proxy_url"], "no": client.get("proxy_excludes", "")}
        if urllib.request.proxy_bypass_environment(host, proxies):  # type: ignore[attr-defined]
            return None
        for entry in proxies.get("no", "").split(","):  # urllib does not support CIDR ranges.
            with contextlib.suppress(ValueError):
                address = ipaddress.ip_address(urlsplit(origin).hostname or "")
                if address in ipaddress.ip_network(entry.strip(), strict=False):
                    return None
        return proxies.get(scheme) or proxies.get("all")

    def _create_manager(self, proxy: str | None) -> urllib3.PoolManager:
        settings: dict[str, Any] = {
            "num_pools": _MAX_ORIGINS,
            "maxsize": self._options.connections,
            "timeout": self._options.stall_seconds,
            "retries": False,
            "ssl_context": self._tls,
            "cert_reqs": self._tls.verify_mode,
        }
        if proxy is None:
            manager = urllib3.PoolManager(**settings)
        else:
            proxy = proxy if "://" in proxy else f"http://{proxy}"
            manager = urllib3.ProxyManager(
                urls.origin_of(proxy),
                proxy_headers=urllib3.make_headers(proxy_basic_auth=_login_of(proxy)),
                proxy_ssl_context=self._tls,
                **settings,
            )
        manager.pool_classes_by_scheme = {"http": _Pool, "https": _SecurePool}
        return manager

    @functools.cached_property
    def _tls(self) -> ssl.SSLContext:
        """Create the TLS context once, because loading CA certificates takes tens of ms."""
        context, client = ssl.create_default_context(), self._options.client
        # Python 3.13's strict mode rejects certificate authorities that other clients accept.
        context.verify_flags &= ~ssl.VERIFY_X509_STRICT
        try:
            for pem in filter(None, map(client.get, ("root_certificate", "proxy_ca_certificate"))):
                context.load_verify_locations(cadata=pem if isinstance(pem, str) else pem.decode())
        except (ssl.SSLError, ValueError, TypeError) as error:
            text = f"a certificate in client_options is not valid PEM data: {error}"
            raise RequestError(INVALID_REQUEST, text) from None
        if str(client.get("allow_invalid_certificates")).lower() in ("true", "1"):
            context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        return context


class _MonitoredSocket(io.RawIOBase):
    """Wraps a socket so that reading raises an error if the bytes arrive too slowly."""

    def __init__(self, raw: Any, stall_seconds: float) -> None:
        self._raw, self._detector = raw, StallDetector(stall_seconds)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        return int(self._detector.measure(functools.partial(self._raw.readinto, buffer), int))

    def close(self) -> None:
        self._raw.close()
        super().close()


class _MonitoredResponse(http.client.HTTPResponse):
    def __init__(self, sock: Any, *arguments: Any, **options: Any) -> None:
        super().__init__(sock, *arguments, **options)
        self.fp = io.BufferedReader(_MonitoredSocket(self.fp.detach(), sock.gettimeout()))


class _Connection(HTTPConnection):
    response_class = _MonitoredResponse


class _SecureConnection(HTTPSConnection):
    response_class = _MonitoredResponse


class _Pool(urllib3.HTTPConnectionPool):
    ConnectionCls = _Connection


class _SecurePool(urllib3.HTTPSConnectionPool):
    ConnectionCls = _SecureConnection


def _remove_queries(record: logging.LogRecord) -> bool:
    """Remove query strings, which may hold secrets, from urllib3's log of pyshard's requests."""
    if record.threadName == THREAD_NAME:
        record.msg, record.args = re.sub(r"\?\S*", "", record.getMessage()), None
    return True


for _name in ("connection", "connectionpool"):
    logging.getLogger(f"urllib3.{_name}").addFilter(_remove_queries)
