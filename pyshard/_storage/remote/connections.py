"""Pools of HTTP connections: one for each origin, through the proxy that applies to it."""

import contextlib
import functools
import http.client
import io
import ipaddress
import logging
import re
import ssl
import threading
import urllib.request
from typing import Any
from urllib.parse import unquote, urlsplit

import urllib3
from urllib3.connection import HTTPConnection, HTTPSConnection

from pyshard._storage.remote import urls
from pyshard._storage.remote.options import Options
from pyshard._storage.remote.replies import REFUSED, Pace, RequestError
from pyshard._storage.remote.threads import THREAD_NAME

_MOST_ORIGINS = 64


class Connections:
    def __init__(self, options: Options) -> None:
        self._options = options
        self._managers: dict[str | None, urllib3.PoolManager] = {}  # By proxy.
        self._proxies: dict[str, str | None] = {}  # By origin.
        self._lock = threading.Lock()

    def manager_for(self, url: str) -> urllib3.PoolManager:
        origin = urls.origin_of(url)
        with self._lock:
            if origin not in self._proxies:
                self._proxies[origin] = self._proxy_for(origin)
            if (proxy := self._proxies[origin]) not in self._managers:
                self._managers[proxy] = self._manager(proxy)
            return self._managers[proxy]

    def _proxy_for(self, origin: str) -> str | None:
        scheme, _, host = origin.partition("://")
        proxies, client = urllib.request.getproxies(), self._options.client
        if "proxy_url" in client:
            proxies = {"all": client["proxy_url"], "no": client.get("proxy_excludes", "")}
        if urllib.request.proxy_bypass_environment(host, proxies):  # type: ignore[attr-defined]
            return None
        for entry in proxies.get("no", "").split(","):  # urllib knows no ranges of addresses.
            with contextlib.suppress(ValueError):
                address = ipaddress.ip_address(urlsplit(origin).hostname or "")
                if address in ipaddress.ip_network(entry.strip(), strict=False):
                    return None
        return proxies.get(scheme) or proxies.get("all")

    def _manager(self, proxy: str | None) -> urllib3.PoolManager:
        settings: dict[str, Any] = {
            "num_pools": _MOST_ORIGINS,
            "maxsize": self._options.connections,
            "timeout": self._options.silence_seconds,
            "retries": False,
            "ssl_context": self._tls,
            "cert_reqs": self._tls.verify_mode,
        }
        if proxy is None:
            manager = urllib3.PoolManager(**settings)
        else:
            proxy = proxy if "://" in proxy else f"http://{proxy}"
            headers = urllib3.make_headers(proxy_basic_auth=login_of(proxy))
            manager = urllib3.ProxyManager(
                urls.origin_of(proxy),
                proxy_headers=headers,
                proxy_ssl_context=self._tls,
                **settings,
            )
        manager.pool_classes_by_scheme = {"http": _Pool, "https": _SecurePool}
        return manager

    @functools.cached_property
    def _tls(self) -> ssl.SSLContext:
        """Loading the system's authorities takes tens of milliseconds."""
        context, client = ssl.create_default_context(), self._options.client
        # Python 3.13's strictness refuses authorities that other clients accept.
        context.verify_flags &= ~ssl.VERIFY_X509_STRICT
        try:
            for pem in filter(None, map(client.get, ("root_certificate", "proxy_ca_certificate"))):
                context.load_verify_locations(cadata=pem if isinstance(pem, str) else pem.decode())
        except (ssl.SSLError, ValueError, TypeError) as error:
            raise RequestError(
                REFUSED, f"a certificate in client_options is bad: {error}"
            ) from None
        if str(client.get("allow_invalid_certificates")).lower() in ("true", "1"):
            context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        return context


def login_of(url: str) -> str | None:
    parts = urlsplit(url)
    return parts.username and f"{unquote(parts.username)}:{unquote(parts.password or '')}"


class _PacedSocket(io.RawIOBase):
    def __init__(self, raw: Any, silence_seconds: float) -> None:
        self._raw, self._pace = raw, Pace(silence_seconds)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        return int(self._pace.timed(functools.partial(self._raw.readinto, buffer), int))

    def close(self) -> None:
        self._raw.close()
        super().close()


class _PacedResponse(http.client.HTTPResponse):
    def __init__(self, sock: Any, *arguments: Any, **options: Any) -> None:
        super().__init__(sock, *arguments, **options)
        self.fp = io.BufferedReader(_PacedSocket(self.fp.detach(), sock.gettimeout()))


class _Connection(HTTPConnection):
    response_class = _PacedResponse


class _SecureConnection(HTTPSConnection):
    response_class = _PacedResponse


class _Pool(urllib3.HTTPConnectionPool):
    ConnectionCls = _Connection


class _SecurePool(urllib3.HTTPSConnectionPool):
    ConnectionCls = _SecureConnection


def _without_queries(record: logging.LogRecord) -> bool:
    """urllib3 logs whole URLs, and a query may be a signature."""
    if record.threadName == THREAD_NAME:
        record.msg, record.args = re.sub(r"\?\S*", "", record.getMessage()), None
    return True


for _name in ("connection", "connectionpool"):
    logging.getLogger(f"urllib3.{_name}").addFilter(_without_queries)
