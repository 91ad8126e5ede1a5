"""The store for buckets on S3, Google Cloud Storage and Azure. Only this module calls obstore.

obstore's threads do not survive a fork, so its calls hang in a child of a process that has loaded
it, such as a DataLoader worker. Such a child sends its calls to a helper process instead.
"""

import contextlib
import functools
import multiprocessing
import os
import pickle
import re
import signal
import socket
import subprocess
import sys
import threading
import time
import uuid
from collections import OrderedDict
from collections.abc import Callable, Generator, Iterator, Mapping
from datetime import timedelta
from typing import Any, NamedTuple, TypeVar
from urllib.parse import quote, urlencode
from xml.etree import ElementTree

from pyshard._base.errors import describe
from pyshard._storage import urls
from pyshard._storage.options import Options, read_certificates
from pyshard._storage.stores import credentials
from pyshard._storage.stores.http import (
    HttpClient,
    certificate_error,
    normalize_etag,
    raise_for_status,
)
from pyshard._storage.stores.store import (
    CHUNK_BYTES,
    EXPIRY_STATUSES,
    INVALID_REQUEST,
    RANGE_IGNORED,
    TIMED_OUT,
    FileInfo,
    Listing,
    NetworkStore,
    RequestError,
    RetryPolicy,
    Span,
    StallDetector,
    Stop,
)

T = TypeVar("T")

_MAX_OPEN_BUCKETS = 128
_STREAMING_SECONDS = 600.0  # How long ranges are streamed after a request has timed out.
_RENEWAL_SECONDS = 1.0  # The minimum time between two lookups of credentials.
_WRONG_REGION = 301
_INVALID_KEY = 422
_EXPIRED = re.compile(
    r"\((ExpiredToken|TokenRefreshRequired|InvalidAccessKeyId|InvalidAuthenticationInfo)\)"
)


class CloudStore(NetworkStore):
    """Reads objects from s3://, gs:// and az:// URLs."""

    def __init__(self, options: Options, retries: RetryPolicy) -> None:
        super().__init__(retries)
        self._options = options
        self._id = uuid.uuid4().hex

    def list(self, url: str, stop: Stop, recursive: bool = False) -> Listing | None:
        prefix = urls.path_of(url).strip("/")

        def attempt() -> Listing:
            [objects] = self._call(url, _Bucket.list, prefix, recursive)
            return {f"{urls.origin_of(url)}/{path}": info for path, info in objects}

        files = self._retry(url, attempt, stop)
        return files if files or not prefix or url.endswith("/") else None

    def listed_info(self, url: str, stop: Stop) -> FileInfo | None:
        def attempt() -> FileInfo | None:
            try:
                return next(self._call(url, _Bucket.listed_info, urls.path_of(url)), None)
            except RequestError as error:
                if error.is_transient:
                    raise
                return None  # The credentials may not allow listing.

        return self._retry(url, attempt, stop)

    def _get(self, url: str, span: Span | None) -> Generator[Any, None, None]:
        return self._call(url, _Bucket.get, urls.path_of(url), span)

    def _call(self, url: str, method: Any, *arguments: Any) -> Generator[Any, None, None]:
        """Call a `_Bucket` method for this URL, through a helper process after a fork."""
        target = _Target(urls.origin_of(url), self._options, self._id, self._retries.had_contact)
        return (_call_helper if _needs_helper else _call_bucket)(target, method, arguments)


class _Target(NamedTuple):
    """Describes a bucket and how to connect to it, in a form that the helper process can use."""

    url: str
    options: Options
    store_id: str  # Targets with the same URL and store id share their connections.
    had_contact: bool  # True if a request of this job has succeeded, in any process.


class _Bucket:
    """Sends requests to one cloud bucket without retries, and keeps its credentials and region."""

    def __init__(self, target: _Target) -> None:
        self._target = target
        self._clients: _Clients | None = None
        self._region: str | None = None
        self._has_succeeded = self.had_contact = False
        self._lock = threading.Lock()
        self._stream_until = 0.0

    def get(self, path: str, span: Span | None) -> Iterator[Any]:
        """Yield an object's FileInfo and then its bytes. A range of bytes comes in one buffer."""
        streaming = span is None or time.monotonic() < self._stream_until
        options = {"range": span} if span else {}
        try:
            result = self._request(lambda client: client.get(path, options=options), streaming)
            yield _file_info(result.meta)
            with _translate_errors(self._target.url):
                if not streaming:  # One call reads everything, without holding the GIL.
                    yield result.bytes()
                    return
                chunks = _stream_chunks(result, self._target.options.stall_seconds)
                yield from [b"".join(chunks)] if span else chunks
        except RequestError as error:
            if error.text == TIMED_OUT:  # Only streaming can distinguish a slow link from a stall.
                self._stream_until = time.monotonic() + _STREAMING_SECONDS
            raise

    def list(self, prefix: str, recursive: bool) -> Iterator[Any]:
        """Yield one list with the path and FileInfo of every object in a folder."""

        def objects(client: Any) -> Any:
            if recursive:
                pages = client.list(prefix or None)
            else:
                pages = [client.list_with_delimiter(prefix or None)["objects"]]
            return [(meta["path"], _file_info(meta)) for page in pages for meta in page]

        try:
            yield self._request(objects)
        except RequestError as error:
            if error.status != _INVALID_KEY:
                raise
            yield [*self._list_over_http(prefix, recursive, error)]

    def _list_over_http(
        self, prefix: str, recursive: bool, refusal: RequestError
    ) -> Iterator[tuple[str, FileInfo]]:
        """List a folder on S3, in which obstore has met a key such as "a//b" and given up."""
        if not self._target.url.startswith("s3:"):
            raise refusal
        clients, http = self._current_clients(), HttpClient(self._target.options)
        settings = {**clients.settings, "credential_provider": clients.provider}
        bucket = credentials.bucket_url(settings, self._target.url.removeprefix("s3://"))
        query = {"list-type": "2", "prefix": prefix and f"{prefix}/"}
        query |= {} if recursive else {"delimiter": "/"}
        while True:
            url = f"{bucket}?{urlencode(query, quote_via=quote)}"
            if (signed := credentials.signed_headers(settings, url)) is None:
                raise refusal
            with http.request("GET", url, {**self._target.options.headers, **signed}) as (_, reply):
                raise_for_status(reply)
                try:
                    page = ElementTree.fromstring(reply.read())
                except ElementTree.ParseError:
                    raise refusal from None
            for entry in page.iterfind("{*}Contents"):
                key, size, tag = (entry.findtext(f"{{*}}{n}", "") for n in ("Key", "Size", "ETag"))
                if not {"", ".", ".."} & {*key.split("/")}:
                    yield key, FileInfo(int(size), normalize_etag(tag))
            if not (token := page.findtext("{*}NextContinuationToken")):
                return
            query["continuation-token"] = token

    def listed_info(self, path: str) -> Iterator[FileInfo]:
        """Yield an object's size and version tag as a listing of the bucket shows them, if any."""

        def find(client: Any) -> Any:
            folder, _, name = path.rpartition("/")
            offset = path[:-1] if name[1:] else None
            pages = client.list(folder or None, offset=offset, chunk_size=1)
            return next((meta for page in pages for meta in page if meta["path"] >= path), None)

        if (meta := self._request(find)) and meta["path"] == path:
            yield _file_info(meta)

    def _request(self, send: Callable[[Any], T], streaming: bool = False) -> T:
        """Send a bucket request. If it is refused, renew the credentials and region and retry."""
        clients = self._current_clients()
        try:
            return self._send(clients, send, streaming)
        except RequestError as error:
            is_rejected = error.status in (*EXPIRY_STATUSES, _WRONG_REGION)
            if not is_rejected or (renewed := self._current_clients(clients, error)) is clients:
                raise self._explain_expiry(error) from None
        try:
            return self._send(renewed, send, streaming)
        except RequestError as error:
            raise self._explain_expiry(error) from None

    def _send(self, clients: "_Clients", send: Callable[[Any], T], streaming: bool) -> T:
        try:
            with _translate_errors(self._target.url):
                with self._lock:
                    client = clients.get(streaming)
                result = send(client)
        except RequestError:
            if not (clients.provider and (cause := clients.provider.error)):
                raise
            error = credentials.missing_error(self._target.url.partition(":")[0], cause)
            # A service that has issued credentials before may be down only for a moment.
            raise RequestError(None, error.text) if self.had_contact else error from None
        self._has_succeeded = self.had_contact = True
        return result

    def _explain_expiry(self, error: RequestError) -> RequestError:
        """If an error says that the cloud credentials have expired, add advice on renewing them.

        If earlier requests have reached the server, the error is also marked to be retried, because
        another program may be renewing the credentials.
        """
        if not _EXPIRED.search(error.text):
            return error
        text = (
            f"{error.text}: the credentials are wrong or have expired. Log in again. A running job "
            "can renew keys from a profile, but not from environment variables or storage_options"
        )
        return RequestError(None if self.had_contact else error.status, text)

    def _current_clients(
        self, rejected: "_Clients | None" = None, error: RequestError | None = None
    ) -> "_Clients":
        """Return the bucket's obstore clients.

        If the server has rejected them, they are first recreated with new credentials or region.
        """
        with self._lock, _translate_errors(self._target.url):
            if self._clients is None:
                self._clients = _Clients(self._target, None)
            elif self._clients is rejected and error is not None:
                region = self._region
                if (
                    self._target.url.startswith("s3:")
                    and not self._has_succeeded
                    and error.status in (_WRONG_REGION, 400)
                    and not _EXPIRED.search(error.text)
                ):
                    self._region = self._find_region(rejected.settings) or region
                is_due = self.had_contact and time.monotonic() > rejected.created + _RENEWAL_SECONDS
                if self._region != region or is_due:
                    self._clients = _Clients(self._target, self._region)
            return self._clients

    def _find_region(self, settings: dict[str, Any]) -> str | None:
        """Ask S3 for the bucket's region, which it reports even to unauthenticated requests."""
        url = credentials.bucket_url(settings, self._target.url.removeprefix("s3://"))
        request = HttpClient(self._target.options).request("HEAD", url, {}, lambda *_: False)
        with request as (_, response):
            if response.status >= 500:
                raise_for_status(response)
            return response.headers.get("x-amz-bucket-region")


class _Clients:
    """The obstore clients for one bucket. They are replaced when the credentials are renewed."""

    def __init__(self, target: _Target, region: str | None) -> None:
        self._target, self.created = target, time.monotonic()
        given = target.options.extra
        if region:
            others = {k: v for k, v in given.items() if not k.lower().endswith("region")}
            given = {**others, "region": region}
        self.settings = credentials.settings_for(target.url, given)
        provider = self.settings.pop("credential_provider", None)
        self.provider = provider and _RecordingProvider(provider)
        self.get = functools.cache(self._create)

    def _create(self, streaming: bool) -> Any:
        """Create an obstore client. Without `streaming`, the timeout covers a whole request."""
        from obstore import store

        options, config = self._target.options, dict(self.settings)
        stall = timedelta(seconds=options.stall_seconds)
        client: Any = {
            "allow_http": True,  # This only matters if the endpoint starts with http://.
            "connect_timeout": stall,
            "read_timeout": stall,
            "timeout": timedelta(days=1) if streaming else stall,
            "pool_idle_timeout": timedelta(seconds=15),
            "default_headers": dict(options.headers),
        }
        if self._target.url.startswith("gs:"):
            # Otherwise Google unpacks an object that has this encoding, and sends no size.
            client["default_headers"].setdefault("Accept-Encoding", "gzip")
        if bundle := config.pop("ca_file", None):
            client["root_certificate"] = read_certificates(bundle)
        retries: Any = {"max_retries": 0}  # obstore's own retries cannot be cancelled.
        return store.from_url(
            self._target.url,
            config=config,  # type: ignore[call-overload]
            client_options={**client, **options.client},
            retry_config=retries,
            credential_provider=self.provider,
        )


class _RecordingProvider:
    """Wraps a credential provider to record its exception, which obstore would reduce to text."""

    def __init__(self, provide: Callable[[], Any]) -> None:
        self._provide = provide
        self.error: Exception | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._provide, name)  # obstore looks for `config` and `refresh_threshold`.

    def __call__(self) -> Any:
        try:
            found = self._provide()
        except Exception as error:
            self.error = error
            raise
        self.error = None
        return found


def _file_info(meta: Mapping[str, Any]) -> FileInfo:
    return FileInfo(meta["size"], normalize_etag(meta["e_tag"] or str(meta["last_modified"])))


def _stream_chunks(result: Any, stall_seconds: float) -> Iterator[bytes]:
    receive = functools.partial(next, iter(result.stream(1)), b"")
    detector, buffer = StallDetector(stall_seconds), bytearray()
    while chunk := detector.measure(receive, len):
        buffer += chunk
        if len(buffer) >= CHUNK_BYTES:
            yield bytes(buffer)
            buffer.clear()
    yield bytes(buffer)


@contextlib.contextmanager
def _translate_errors(url: str) -> Iterator[None]:
    """Convert obstore's exceptions to RequestError."""
    try:
        from obstore import exceptions
    except ImportError:
        text = "reading from a cloud bucket needs obstore; install pyshard with its [remote] extra"
        raise RequestError(INVALID_REQUEST, text) from None
    statuses = {
        FileNotFoundError: 404,
        exceptions.PermissionDeniedError: 403,
        exceptions.UnauthenticatedError: 401,
    }
    try:
        yield
    except exceptions.UnknownConfigurationKeyError as error:
        text = (
            f"{error} For a cloud bucket, storage_options accepts obstore's settings, such as "
            "access_key_id, secret_access_key, endpoint, region and skip_signature"
        )
        raise RequestError(INVALID_REQUEST, text) from None
    except (exceptions.BaseError, OSError, ValueError, TypeError) as error:
        raise _parse_error(url, str(error), statuses.get(type(error))) from None
    except BaseException as error:
        if type(error).__name__ != "PanicException":  # This class cannot be imported.
            raise
        text = "obstore cannot build a request; check the bucket's settings for invalid characters"
        raise RequestError(INVALID_REQUEST, text) from None


def _parse_error(url: str, message: str, status: int | None) -> RequestError:
    """Classify an obstore error by its message, because most have no type of their own.

    test_clouds.py checks each pattern against the installed release of obstore.
    """
    text, _, debug = message.partition("Debug source")
    if found := re.search(r"status code: ((\d{3})[^:]*)", text):
        # Only the body's error code is safe to show, because S3's body repeats the signature.
        code = re.search(r"<Code>(\w+)</Code>", text)
        status = status or int(found[2])
        text = f"the server answered {found[1]}" + (f" ({code[1]})" if code else "")
    # Reading uses neither PUT nor POST, so such a request went to a credential service.
    if re.search(r"performing (token request|PUT|POST|GET http://169\.254\.)", message):
        error = credentials.missing_error(url.partition(":")[0], text.strip())
        return RequestError(None, error.text) if status is None or status >= 500 else error
    if status:
        return RequestError(status, urls.scrub(text.strip()))
    if key := re.search(r'Path "(.*)" contained empty path|parsing Path "(.*)"', text):
        text = (
            f"the folder cannot be listed, because of the key {key[1] or key[2]!r} in it. Delete "
            "that object, or name the shards with a brace pattern such as {0000..0099}.tar"
        )
        return RequestError(_INVALID_KEY, text)
    if "redirect without LOCATION" in text:
        text = "the bucket is in another region; set region in storage_options"
        return RequestError(_WRONG_REGION, text)
    if "non-partial response" in text:
        return RequestError(RANGE_IGNORED, "the server ignores range requests")
    if certificate := re.search(r"InvalidCertificate\(\s*(\w+)", debug):
        return certificate_error(certificate[1])
    if "TimedOut" in debug or "kind: Timeout" in debug:
        return RequestError(None, TIMED_OUT)
    if "HTTP error" in text:
        reasons = re.findall(r'message: "([^"]+)"|error: "([^"]+)"', debug)
        reason = "".join(reasons[-1]) if reasons else text.strip()
        return RequestError(None, urls.scrub(f"the connection failed: {reason}"))
    return RequestError(INVALID_REQUEST, urls.scrub(text.strip()))


# Buckets are reused, because their clients keep connections open and take milliseconds to create.
_open_buckets: OrderedDict[tuple[str, str], _Bucket] = OrderedDict()
_open_buckets_lock = threading.Lock()


def _call_bucket(target: _Target, method: Any, arguments: Any) -> Generator[Any, None, None]:
    key = target.url, target.store_id
    with _open_buckets_lock:
        if key not in _open_buckets:
            _open_buckets[key] = _Bucket(target)
            if len(_open_buckets) > _MAX_OPEN_BUCKETS:
                _open_buckets.popitem(last=False)
        _open_buckets.move_to_end(key)
        bucket = _open_buckets[key]
        bucket.had_contact |= target.had_contact
    yield from method(bucket, *arguments)


# The initial value covers the case in which this module is first imported after the fork.
_needs_helper = "obstore" in sys.modules and multiprocessing.parent_process() is not None
_helper: tuple[subprocess.Popen[bytes], socket.socket] | None = None
_helper_lock = threading.Lock()


def _after_fork() -> None:
    global _needs_helper, _helper, _helper_lock
    if _helper is not None:
        _helper[1].close()
        _helper[0].returncode = 0  # Only the parent can wait for its helper.
    _needs_helper, _helper, _helper_lock = "obstore" in sys.modules, None, threading.Lock()


os.register_at_fork(after_in_child=_after_fork)


def _call_helper(target: _Target, method: Any, arguments: Any) -> Generator[Any, None, None]:
    """Send a bucket request to the helper process, and yield its results.

    A forked process needs that helper, because the obstore library hangs after a fork.
    """
    try:
        request = pickle.dumps((target, method, arguments))
    except Exception as error:
        text = f"storage_options must be picklable to read a bucket in a forked process: {error}"
        raise RequestError(INVALID_REQUEST, text) from None
    try:
        with _connect_to_helper() as connection, connection.makefile("rb") as replies:
            connection.sendall(request)
            while (reply := pickle.load(replies)) is not None:
                if isinstance(reply, Exception):
                    raise reply
                yield reply
    except (OSError, EOFError, pickle.UnpicklingError) as error:
        text = f"the helper process that downloads from cloud buckets has exited: {error!r}"
        raise RequestError(None, text) from None


def _connect_to_helper() -> socket.socket:
    """Connect to the helper process that sends bucket requests on behalf of a forked process.

    Each request has its own connection, and closing the connection cancels the request.
    """
    global _helper
    with _helper_lock:
        if _helper is None or _helper[0].poll() is not None:
            control, theirs = socket.socketpair()
            with theirs:
                path = [entry for entry in sys.path if isinstance(entry, str)]
                script = f"import sys; sys.path[:] = {path!r}; import {__name__} as m; m.serve()"
                process = subprocess.Popen([sys.executable, "-c", script], stdin=theirs.fileno())
                _helper = process, control
        ours, theirs = socket.socketpair()
        with theirs:
            socket.send_fds(_helper[1], [b"."], [theirs.fileno()])
    return ours


def serve() -> None:
    """Run the helper process, which sends bucket requests for its parent until the parent exits."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    control = socket.socket(fileno=0)
    while descriptors := socket.recv_fds(control, 1, 1)[1]:
        threading.Thread(target=_serve_call, args=descriptors, daemon=True).start()
    os._exit(0)


def _serve_call(descriptor: int) -> None:
    with (
        contextlib.suppress(OSError),
        socket.socket(fileno=descriptor) as connection,
        connection.makefile("rb") as requests,
        connection.makefile("wb") as replies,
    ):
        failure = None
        try:
            for value in _call_bucket(*pickle.load(requests)):
                is_picklable = isinstance(value, (tuple, list, bytes))
                pickle.dump(value if is_picklable else pickle.PickleBuffer(value), replies, 5)
                replies.flush()
        except RequestError as error:
            failure = error
        except Exception as error:
            failure = RequestError(INVALID_REQUEST, describe(error))
        pickle.dump(failure, replies)
