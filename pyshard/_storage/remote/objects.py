"""Reads and lists the objects of any store, patiently. Errors are ShardErrors without secrets."""

import base64
import functools
import threading
import uuid
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar
from urllib.parse import unquote, urlsplit

from pyshard._base.errors import ShardError
from pyshard._storage.remote import client, forked, urls
from pyshard._storage.remote.client import ObjectInfo, Target
from pyshard._storage.remote.hub import Address, Hub, Location
from pyshard._storage.remote.options import Options
from pyshard._storage.remote.retry import (
    RANGE_IGNORED,
    RANGE_UNSATISFIED,
    RequestError,
    RetryPolicy,
)
from pyshard._storage.remote.threads import Stop

T = TypeVar("T")


class Objects:
    """One process's connections. Any thread may call it, with an event that cancels the call."""

    def __init__(self, options: Options) -> None:
        self._options = options
        self._retries = RetryPolicy(options.timeout_seconds)
        self._owner = uuid.uuid4().hex
        self._locations: dict[str, Location] = {}
        self._locating: dict[str, threading.Lock] = {}
        self._without_ranges: set[str] = set()  # Origins.

    def info(self, url: str, stop: Stop) -> ObjectInfo:
        """It asks for a byte, because a signed URL is not valid for HEAD."""

        def attempt() -> ObjectInfo:
            try:
                return self._get(url, (0, 1), lambda info, _: info)
            except RequestError as error:
                if error.status not in (RANGE_IGNORED, RANGE_UNSATISFIED):
                    raise
                return self._get(url, None, lambda info, _: info)

        return self._retries.insist(urls.name_of(url), attempt, stop)

    def read(self, url: str, begin: int, end: int, stop: Stop) -> tuple[ObjectInfo, Any] | None:
        """None if the server ignores ranges. An object that has shrunk gives too few bytes."""

        def attempt() -> tuple[ObjectInfo, Any] | None:
            try:
                return self._get(url, (begin, end), lambda info, parts: (info, next(parts)))
            except RequestError as error:
                if error.status == RANGE_UNSATISFIED:
                    return ObjectInfo(-1, ""), b""
                if error.status != RANGE_IGNORED:
                    raise
                self._without_ranges.add(urls.origin_of(url))
                return None

        if urls.origin_of(url) in self._without_ranges:
            return None
        return self._retries.insist(urls.name_of(url), attempt, stop)

    def read_whole(
        self, url: str, consume: Callable[[ObjectInfo, Iterator[bytes]], T], stop: Stop
    ) -> T:
        """After a failure that may pass, `consume` is called again, from the start."""
        return self._retries.insist(urls.name_of(url), lambda: self._get(url, None, consume), stop)

    def files_in(self, url: str, recursive: bool, stop: Stop) -> dict[str, ObjectInfo | None]:
        """The URLs of a folder's files, with their info where the listing has those."""
        if urls.is_http(url):
            raise ShardError(
                "HTTP can't list files; name them with braces, as {0000..0099}.tar, or name "
                "an index's pyshard-index.json",
                urls.name_of(url),
            )
        if url.startswith("hf:"):
            return dict.fromkeys(self._files_in_hub(url, recursive, stop))

        def attempt() -> dict[str, ObjectInfo | None]:
            target, prefix = self._target(url, {}), urls.path_of(url).strip("/")
            lots = forked.call(client.listing, target, prefix, recursive)
            return {f"{target.url}/{path}": info for lot in lots for path, info in lot}

        return self._retries.insist(url, attempt, stop)

    @functools.cached_property
    def _hub(self) -> Hub:
        return Hub(self._options.store.get("token"), self._retries.silence_seconds)

    def _files_in_hub(self, url: str, recursive: bool, stop: Stop) -> Iterator[str]:
        address = Address.of(url.rstrip("/"))
        page: str | None = self._hub.first_page(address, recursive)
        while page:
            read = functools.partial(self._hub.read_page, page)
            paths, page = self._retries.insist(url, read, stop)
            yield from (f"{address.root}/{path}" for path in paths)

    def _get(
        self,
        url: str,
        span: tuple[int, int] | None,
        consume: Callable[[ObjectInfo, Iterator[Any]], T],
    ) -> T:
        if not url.startswith("hf:"):
            return self._get_at(Location(url, self._options.headers, None), span, consume)
        known = self._locations.get(url)
        if known is not None:
            try:
                return self._get_at(known, span, consume)
            except RequestError as error:
                if error.status not in (400, 401, 403, 410):  # Its signature has expired.
                    raise
        with self._locating.setdefault(url, threading.Lock()):
            if self._locations.get(url) is known:
                self._locations[url] = self._hub.locate(Address.of(url))
        return self._get_at(self._locations[url], span, consume)

    def _get_at(
        self,
        location: Location,
        span: tuple[int, int] | None,
        consume: Callable[[ObjectInfo, Iterator[Any]], T],
    ) -> T:
        target = self._target(location.url, location.headers)
        path = "" if target.url == location.url else urls.path_of(location.url)
        parts = forked.call(client.get, target, path, span)
        size, tag = next(parts)
        return consume(ObjectInfo(size, location.tag or tag), parts)

    def _target(self, url: str, headers: Mapping[str, str]) -> Target:
        root = urls.origin_of(url)
        if urls.is_http(url):
            parts = urlsplit(url)
            # obstore would spell a path its own way, and a signature may cover the spelling.
            if parts.query or "%2f" in parts.path.lower() or "//" in parts.path:
                root = url
            if parts.username:
                secret = f"{unquote(parts.username)}:{unquote(parts.password or '')}".encode()
                headers = {**headers, "Authorization": f"Basic {base64.b64encode(secret).decode()}"}
        owner = f"{self._owner} {hash(frozenset(headers.items()))}"
        return Target(root, headers, self._options.store, self._retries.silence_seconds, owner)
