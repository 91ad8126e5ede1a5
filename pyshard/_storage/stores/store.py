"""The `Store` interface, and the retry logic that all network stores share."""

import abc
import contextlib
import functools
import hashlib
import random
import re
import time
import weakref
from collections.abc import Callable, Generator, Iterator
from typing import Any, ClassVar, NamedTuple, TypeAlias, TypeVar

from pyshard._base.errors import (
    CancelledError,
    ReadError,
    ShardError,
    ShardNotFoundError,
    TransientError,
    logger,
    warn,
)
from pyshard._storage import urls
from pyshard._storage.options import stall_timeout

T = TypeVar("T")

CHUNK_BYTES = 1 << 20
UNKNOWN_SIZE = -1
WILDCARD = re.compile(r"[*?[]")

# Special values of `RequestError.status`.
INVALID_REQUEST = 0  # The problem is on the client's side, so a retry would not help.
RANGE_IGNORED = 200
RANGE_UNSATISFIABLE = 416
EXPIRY_STATUSES = 400, 401, 403, 410  # Services return these for expired keys and signatures.

TIMED_OUT = (
    "the server sent nothing for too long; if it is only slow, increase timeout_seconds in "
    "storage_options"
)

_CHANGED_DURING_DOWNLOAD = "the file has changed during its download; open the dataset again"
_STOP_POLL_SECONDS = 0.05
_MIN_BYTES_PER_SECOND = 256
_FIRST_PAUSE_SECONDS = 0.1
_MAX_PAUSE_SECONDS = 15.0
_MAX_TRIES_BEFORE_CONTACT = 4
_MAX_REQUESTED_WAIT_SECONDS = 3600.0  # The total of a server's Retry-After waits for one request.
_LOG_AFTER_SECONDS = 10.0  # Shorter outages are not logged.
_LOG_INTERVAL_SECONDS = 60.0
_RANGE_TRIES = 3
_WITHOUT_RANGES_SECONDS = 600.0

_jitter = random.SystemRandom()  # This does not advance the user's seeded generator.


class Stop:
    """A flag that is passed to reads and downloads, and cancels them when it is set.

    Unlike `threading.Event`, it takes no lock, because the garbage collector may set it from any
    thread.
    """

    _instances: ClassVar["weakref.WeakValueDictionary[int, Stop]"] = weakref.WeakValueDictionary()

    def __init__(self) -> None:
        self._is_set = False
        self._instances[id(self)] = self

    @classmethod
    def set_all(cls) -> None:
        for stop in filter(None, (reference() for reference in cls._instances.valuerefs())):
            stop.set()

    def set(self) -> None:
        self._is_set = True

    def is_set(self) -> bool:
        return self._is_set

    def wait(self, seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while not self._is_set and (left := deadline - time.monotonic()) > 0:
            time.sleep(min(left, _STOP_POLL_SECONDS))
        return self._is_set


class FileInfo(NamedTuple):
    size: int  # UNKNOWN_SIZE if the server does not report it.
    tag: str  # This changes whenever the file does. It is empty if the server reports no version.


class Content(NamedTuple):
    """The result of `Store.read`: a file's size and version tag, and an iterator of its bytes."""

    info: FileInfo
    chunks: Iterator[Any]


Span: TypeAlias = tuple[int, int]  # A range of bytes. The end is exclusive.
Listing: TypeAlias = dict[str, FileInfo | None]  # Files by URL, with their info if it was listed.


class RangesUnsupportedError(Exception):
    """A store cannot read part of this file, so the caller must read all of it."""


class Store(abc.ABC):
    """Reads files from one kind of location, such as the local disk or a web server.

    A store belongs to one process, and any of its threads may call it. Methods raise ShardError,
    whose text contains no secrets, or CancelledError once `stop` is set.
    """

    uses_network = False

    @abc.abstractmethod
    def stat(self, url: str, stop: Stop) -> FileInfo:
        """Return the current size and version tag of a file."""

    @abc.abstractmethod
    def read(
        self, url: str, stop: Stop, span: Span | None = None
    ) -> contextlib.AbstractContextManager[Content]:
        """Read a file as a stream, or one range of its bytes.

        Without `span`, chunks arrive as the caller iterates, each byte exactly once. Leaving the
        block ends the transfer. With `span`, there is exactly one chunk, which is short if the file
        ends earlier. A store that cannot read the range raises RangesUnsupportedError.
        """

    @abc.abstractmethod
    def list(self, url: str, stop: Stop, recursive: bool = False) -> Listing | None:
        """Return the contents of a folder, or None if `url` is not a folder."""

    def glob(self, pattern: str, stop: Stop) -> Listing:
        """Return the files that match a pattern, by the rules of Python's recursive `glob`."""
        from fsspec.utils import glob_translate  # Importing fsspec is slow.

        parts = pattern.split("/")
        first = next(n for n, part in enumerate(parts) if n > 2 and WILDCARD.search(part))
        folder, wanted = "/".join(parts[:first]) + "/", parts[first:]
        files = self.list(folder, stop, recursive=len(wanted) > 1 or wanted == ["**"]) or {}
        # fsspec rejects ** inside a name, where it means the same as *.
        wanted = [part if part == "**" else re.sub(r"\*+", "*", part) for part in wanted]
        regex = re.compile(re.escape(folder) + glob_translate("/".join(wanted)))
        # fsspec's wildcards match hidden names. Allow only those that the pattern spells out.
        return {
            url: info
            for url, info in files.items()
            if regex.match(url) and url.count("/.") == pattern.count("/.")
        }

    def listed_info(self, url: str, stop: Stop) -> FileInfo | None:
        """Return a file's size and version tag from a listing of its folder, or None if unknown."""
        return None


class RequestError(Exception):
    """One attempt at a network request failed.

    Attributes:
        status: The HTTP status, or None if the connection failed.
        text: A description that contains no secrets.
        wait_seconds: How long the server asked the client to wait.
    """

    def __init__(self, status: int | None, text: str, wait_seconds: float = 0.0) -> None:
        super().__init__(status, text, wait_seconds)
        self.status, self.text, self.wait_seconds = status, text, wait_seconds

    @property
    def is_transient(self) -> bool:
        is_timeout = self.status == 408 or "(RequestTimeout)" in self.text  # S3's has status 400.
        return self.status is None or self.status == 429 or self.status >= 500 or is_timeout


class RetryPolicy:
    """Retries a request with exponential backoff, until it has made no progress for the timeout."""

    def __init__(self, timeout_seconds: float) -> None:
        self._timeout_seconds = timeout_seconds
        # Until a server has replied, a failure is more likely a misspelt host than an outage.
        self.had_contact = False
        self._next_log_time = 0.0

    def retry(self, name: str, attempt: Callable[[], T], stop: Stop) -> T:
        """Call `attempt` until it succeeds, or raise a ShardError about the file `name`."""
        left, stall = self._timeout_seconds, stall_timeout(self._timeout_seconds)
        requested_wait, tries = 0.0, 0
        while not stop.is_set():
            started = time.monotonic()
            try:
                result = attempt()
            except RequestError as error:
                self.had_contact |= error.status is not None
                if not error.is_transient:
                    raise _permanent_error(name, error) from None
                if error.wait_seconds:  # A wait that the server asks for does not use the timeout.
                    requested_wait += max(error.wait_seconds, 1)
                    if requested_wait > _MAX_REQUESTED_WAIT_SECONDS:
                        raise _rate_limit_error(name, error) from None
                    stop.wait(error.wait_seconds + _jitter.uniform(0, _FIRST_PAUSE_SECONDS))
                    continue
                tries += 1
                # An attempt that outlasted the stall timeout received bytes in the other time.
                left -= min(time.monotonic() - started, stall)
                spare = left - stall  # The next attempt may stall too.
                if spare <= 0 or (tries == _MAX_TRIES_BEFORE_CONTACT and not self.had_contact):
                    raise TransientError(f"{error.text} (tried {tries} times)", name) from None
                is_long = self._timeout_seconds - left > _LOG_AFTER_SECONDS
                if is_long and started > self._next_log_time:
                    self._next_log_time = started + _LOG_INTERVAL_SECONDS
                    logger.warning("%s: %s; retrying for %.0f s more", name, error.text, left)
                pause = min(_FIRST_PAUSE_SECONDS * 2 ** min(tries, 20), _MAX_PAUSE_SECONDS)
                pause = min(pause * _jitter.uniform(0.5, 1), spare)
                left -= pause
                stop.wait(pause)
            else:
                self.had_contact = True
                return result
        raise CancelledError


class NetworkStore(Store):
    """A store whose requests are retried. A subclass implements one attempt, in `_get`."""

    uses_network = True

    def __init__(self, retries: RetryPolicy) -> None:
        self._retries = retries
        self._no_ranges_until: dict[str, float] = {}  # By URL.

    @abc.abstractmethod
    def _get(self, url: str, span: Span | None) -> Generator[Any, None, None]:
        """Try once to download a file: yield its size and version tag, and then its bytes.

        If `span` gives a range of bytes, they must come in one buffer. A failure raises
        RequestError.
        """

    def stat(self, url: str, stop: Stop) -> FileInfo:
        """Get a file's size and version tag by reading one byte, as signed URLs forbid HEAD."""

        def attempt() -> FileInfo:
            with contextlib.suppress(RangesUnsupportedError):
                if content := self._get_span(url, (0, 1), stop):
                    return content.info
            with contextlib.closing(self._get(url, None)) as parts:
                info: FileInfo = next(parts)
                return info

        return self._retry(url, attempt, stop)

    @contextlib.contextmanager
    def read(self, url: str, stop: Stop, span: Span | None = None) -> Iterator[Content]:
        if span:
            content = self._retry(url, lambda: self._get_span(url, span, stop), stop)
            yield content or Content(FileInfo(0, ""), iter([b""]))
            return
        with contextlib.closing(self._stream(url, stop)) as parts:
            yield Content(next(parts), parts)

    def _retry(self, url: str, attempt: Callable[[], T], stop: Stop) -> T:
        return self._retries.retry(urls.name_of(url), attempt, stop)

    def _get_span(self, url: str, span: Span, stop: Stop) -> Content | None:
        """Read a range of bytes, or return None if the file ends before the range starts."""
        if time.monotonic() < self._no_ranges_until.get(url, 0):
            raise RangesUnsupportedError
        for tries in range(_RANGE_TRIES):  # A CDN may ignore ranges only until it has the file.
            stop.wait(0.05 * tries**2)
            try:
                with contextlib.closing(self._get(url, span)) as parts:
                    return Content(next(parts), iter([next(parts)]))
            except RequestError as error:
                if error.status == RANGE_UNSATISFIABLE:
                    return None
                if error.status != RANGE_IGNORED:
                    raise
        if not urls.is_sequential(url):
            if not self._no_ranges_until:
                warn(
                    f"{urls.name_of(url)}: the server ignores range requests, so such files are "
                    "downloaded whole. Set disk_cache_gb in storage_options high enough to hold "
                    "all of them"
                )
            self._no_ranges_until[url] = time.monotonic() + _WITHOUT_RANGES_SECONDS
        raise RangesUnsupportedError

    def _stream(self, url: str, stop: Stop) -> Generator[Any, None, None]:
        """Download a file, resuming after errors. Yield its size and version, then its bytes."""
        download = _Download(urls.name_of(url), functools.partial(self._get, url, None), stop)
        with contextlib.closing(download):
            chunk = self._retry(url, download.next_chunk, stop)
            yield download.info
            while chunk:
                yield chunk
                chunk = self._retry(url, download.next_chunk, stop)


class _Download:
    """A download that requests its file again after a failure, and skips what it has delivered.

    It raises if the file has changed in between. If the server gives no version tag, the skipped
    bytes must have the same hash as the delivered ones.
    """

    def __init__(
        self, name: str, get: Callable[[], Generator[Any, None, None]], stop: Stop
    ) -> None:
        self._name, self._get, self._stop = name, get, stop
        self._parts: Generator[Any, None, None] | None = None
        self._delivered = self._left_to_skip = 0
        self._delivered_hash, self._skipped_hash = hashlib.sha256(), hashlib.sha256()
        self.info = FileInfo(UNKNOWN_SIZE, "")

    def next_chunk(self) -> bytes:
        """Return the file's next bytes, or no bytes at its end."""
        try:
            if self._parts is None:
                self._parts = self._get()
                self._left_to_skip, self._skipped_hash = self._delivered, hashlib.sha256()
                previous, self.info = self.info, next(self._parts)
                if self._delivered and self.info != previous:
                    raise ReadError(_CHANGED_DURING_DOWNLOAD, self._name)
            for chunk in self._parts:
                if self._stop.is_set():
                    raise CancelledError
                if new := self._skip(chunk) if self._left_to_skip else chunk:
                    self._delivered += len(new)
                    if not self.info.tag:
                        self._delivered_hash.update(new)
                    return bytes(new)
            if self._left_to_skip:
                raise RequestError(
                    None, "the download was restarted, and ended earlier than the first attempt"
                )
        except RequestError:
            self._parts = None
            raise
        return b""

    def _skip(self, chunk: Any) -> Any:
        """After a download restarts, drop the bytes of `chunk` that the caller already received.

        This raises if those bytes differ from the first attempt's.
        """
        skipped = chunk[: self._left_to_skip]
        self._left_to_skip -= len(skipped)
        if not self.info.tag:
            self._skipped_hash.update(skipped)
        if not self._left_to_skip and self._skipped_hash.digest() != self._delivered_hash.digest():
            raise ReadError(_CHANGED_DURING_DOWNLOAD, self._name)
        return chunk[len(skipped) :]

    def close(self) -> None:
        if self._parts is not None:
            self._parts.close()


class StallDetector:
    """Fails a response that arrives too slowly, which a timeout on each read would not detect."""

    def __init__(self, stall_seconds: float) -> None:
        self._stall_seconds = stall_seconds
        self._seconds = self._bytes = 0.0

    def measure(self, receive: Callable[[], T], size_of: Callable[[T], int]) -> T:
        """Return the result of `receive()`, or raise if the download is persistently too slow.

        Only the time inside `receive` counts, so a slow consumer does not cause an error.
        """
        start = time.monotonic()
        received = receive()
        self._seconds += time.monotonic() - start
        self._bytes += size_of(received)
        if self._seconds > self._stall_seconds:
            if (rate := self._bytes / self._seconds) < _MIN_BYTES_PER_SECOND:
                raise RequestError(None, f"the connection stalled at {rate:.1f} bytes a second")
            self._seconds = self._bytes = 0
        return received


def _permanent_error(name: str, error: RequestError) -> ShardError:
    if error.status == 404:
        return ShardNotFoundError("there is no such file (HTTP 404)", name)
    if error.status in (401, 403):
        return ReadError(f"{error.text}; check the credentials and their permissions", name)
    return ReadError(error.text, name)


def _rate_limit_error(name: str, error: RequestError) -> ShardError:
    return TransientError(
        f"{error.text}, and asks for a wait of {error.wait_seconds:.0f} s. A request waits for at "
        f"most {_MAX_REQUESTED_WAIT_SECONDS:.0f} s in total; try again later, or use an account "
        "with a higher rate limit",
        name,
    )
