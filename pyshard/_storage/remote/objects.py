"""Reads and lists the objects of any store, patiently. Errors are ShardErrors without secrets."""

import contextlib
import functools
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from pyshard._base.errors import ShardError, warn
from pyshard._storage.remote import buckets, forked, urls
from pyshard._storage.remote.hub import Hub, is_on_hub
from pyshard._storage.remote.options import Options
from pyshard._storage.remote.replies import (
    MAY_BE_EXPIRY,
    RANGE_IGNORED,
    RANGE_UNSATISFIED,
    ObjectInfo,
    RequestError,
)
from pyshard._storage.remote.retry import RetryPolicy
from pyshard._storage.remote.threads import Stop
from pyshard._storage.remote.web import Web

T = TypeVar("T")
Consume = Callable[[ObjectInfo, Iterator[Any]], T]

_TRIES_OF_A_RANGE = 3
_WITHOUT_RANGES_SECONDS = 600.0


class Objects:
    """One process's connections. Any thread may call it, with an event that cancels the call."""

    def __init__(self, options: Options) -> None:
        self._options = options
        self.retries = RetryPolicy(options.timeout_seconds)
        self._owner = uuid.uuid4().hex
        self._web = Web(options)
        self._hub_lock = threading.Lock()
        self._own_hub: Hub | None = None
        self._without_ranges: dict[str, float] = {}  # By URL, until when.

    def info(self, url: str, stop: Stop) -> ObjectInfo:
        """It asks for a byte, because a signed URL is not valid for HEAD."""

        def attempt() -> ObjectInfo:
            try:
                if found := self._get_range(url, (0, 1), stop):
                    return found[0]
            except RequestError as error:
                if error.status != RANGE_UNSATISFIED:
                    raise
            return self._get(url, None, lambda info, _: info)

        return self.retries.insist(urls.name_of(url), attempt, stop)

    def read(self, url: str, begin: int, end: int, stop: Stop) -> tuple[ObjectInfo, Any] | None:
        """None if the server ignores ranges. An object that has shrunk gives too few bytes."""

        def attempt() -> tuple[ObjectInfo, Any] | None:
            try:
                return self._get_range(url, (begin, end), stop)
            except RequestError as error:
                if error.status != RANGE_UNSATISFIED:
                    raise
                return ObjectInfo(0, ""), b""

        return self.retries.insist(urls.name_of(url), attempt, stop)

    def read_whole(self, url: str, consume: Consume[T], stop: Stop) -> T:
        """After a failure that may pass, `consume` is called again, from the start."""
        return self.retries.insist(urls.name_of(url), lambda: self._get(url, None, consume), stop)

    def files_in(self, url: str, recursive: bool, stop: Stop) -> dict[str, ObjectInfo | None]:
        """The URLs of a folder's files, with their info where the listing has those."""
        if urls.is_http(url):
            raise ShardError(
                "HTTP can't list files; name them with braces, as {0000..0099}.tar, or name "
                "an index's pyshard-index.json",
                urls.name_of(url),
            )
        if is_on_hub(url):
            return dict.fromkeys(self._files_in_hub(url, recursive, stop))

        def attempt() -> dict[str, ObjectInfo | None]:
            target, prefix = self._target(url), urls.path_of(url).strip("/")
            lots = forked.call(buckets.listing, target, prefix, recursive)
            return {f"{target.url}/{path}": info for lot in lots for path, info in lot}

        return self.retries.insist(url, attempt, stop)

    def listed(self, url: str, stop: Stop) -> ObjectInfo | None:
        """What a listing says of one object now. None if its place can't be listed."""

        def attempt() -> ObjectInfo | None:
            try:
                return next(forked.call(buckets.listed, self._target(url), urls.path_of(url)), None)
            except RequestError as error:
                if error.may_pass:
                    raise
                return None

        return (
            None if urls.is_http(url) or is_on_hub(url) else self.retries.insist(url, attempt, stop)
        )

    @property
    def _hub(self) -> Hub:
        with self._hub_lock:
            self._own_hub = self._own_hub or Hub(self._options, self._web)
            return self._own_hub

    def _files_in_hub(self, url: str, recursive: bool, stop: Stop) -> Iterator[str]:
        page: str | None
        root, page = self._hub.folder(url, recursive)
        while page:
            read = functools.partial(self._hub.read_page, page)
            paths, page = self.retries.insist(url, read, stop)
            yield from (f"{root}/{path}" for path in paths)

    def _get_range(
        self, url: str, span: tuple[int, int], stop: Stop
    ) -> tuple[ObjectInfo, Any] | None:
        """A CDN may ignore a range only while it lacks the file, so one refusal settles nothing."""
        if time.monotonic() < self._without_ranges.get(url, 0):
            return None
        for tried in range(_TRIES_OF_A_RANGE):
            stop.wait(0.05 * tried**2)
            try:
                return self._get(url, span, lambda info, parts: (info, next(parts)))
            except RequestError as error:
                if error.status != RANGE_IGNORED:
                    raise
        if not self._without_ranges and not urls.is_packed(url):
            warn(
                f"{urls.name_of(url)}: the server ignores ranges, so such files are downloaded "
                "whole. Give the disk cache room for all, with disk_cache_gb in storage_options"
            )
        if not urls.is_packed(url):
            self._without_ranges[url] = time.monotonic() + _WITHOUT_RANGES_SECONDS
        return None

    def _get(self, url: str, span: tuple[int, int] | None, consume: Consume[T]) -> T:
        if is_on_hub(url):
            return self._get_from_hub(url, span, consume)
        if not urls.is_http(url):
            return _consumed(
                forked.call(buckets.get, self._target(url), urls.path_of(url), span), consume
            )
        if self._options.query and "?" not in url:
            url = f"{url}?{self._options.query}"
        return _consumed(self._web.get(url, self._options.headers, span), consume)

    def _get_from_hub(self, url: str, span: tuple[int, int] | None, consume: Consume[T]) -> T:
        location = None
        while True:
            location, is_new = self._hub.location(url, location)
            parts = self._web.get(location.url, self._hub.headers_for(location.url), span)
            try:
                return _consumed(parts, consume, location.tag)
            except RequestError as error:
                if is_new or error.status not in (*MAY_BE_EXPIRY, 404):
                    raise

    def _target(self, url: str) -> buckets.Target:
        return buckets.Target(
            urls.origin_of(url), self._options, self._owner, self.retries.is_known
        )


def _consumed(parts: Any, consume: Consume[T], tag: str | None = None) -> T:
    with contextlib.closing(parts):
        size, own_tag = next(parts)
        return consume(ObjectInfo(size, tag or own_tag), parts)
