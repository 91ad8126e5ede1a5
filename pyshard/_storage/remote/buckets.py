"""The only code that calls obstore. Each call is one try, and runs through `forked.call`."""

import contextlib
import functools
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from datetime import timedelta
from typing import Any, NamedTuple, TypeVar

from pyshard._storage.remote import credentials
from pyshard._storage.remote.bucket_errors import WRONG_REGION, is_expiry, translating
from pyshard._storage.remote.options import Options, certificates_in
from pyshard._storage.remote.replies import (
    MAY_BE_EXPIRY,
    SILENT,
    ObjectInfo,
    Pace,
    RequestError,
    clean_tag,
)
from pyshard._storage.remote.web import Web, check

T = TypeVar("T")

_MOST_BUCKETS = 128
_CHUNK_BYTES = 1 << 20
_CAREFUL_SECONDS = 600.0
_RENEWAL_SECONDS = 1.0


class Target(NamedTuple):
    """A bucket, and how to reach it."""

    url: str
    options: Options
    owner: str  # Targets with the same URL and owner are the same.
    is_known: bool  # Whether the run is under way, if only in another process.


def get(target: Target, path: str, span: tuple[int, int] | None) -> Iterator[Any]:
    """Yield the object's ObjectInfo, and then its bytes: those of a span in one buffer."""
    bucket = _bucket(target)
    is_careful = span is None or time.monotonic() < bucket.careful_until
    options = {"range": span} if span else {}
    with bucket.careful_after_a_timeout():
        result = bucket.call(lambda store: store.get(path, options=options), is_careful)
        yield _info(result.meta)
        with translating(target.url):
            if not is_careful:  # One call, without the GIL.
                yield result.bytes()
                return
            chunks = _paced(result, target.options.silence_seconds)
            yield from [b"".join(chunks)] if span else chunks


def listing(target: Target, prefix: str, recursive: bool) -> Iterator[list[tuple[str, ObjectInfo]]]:
    """Yield the objects in a folder. obstore follows the service's pages."""

    def objects(store: Any) -> list[tuple[str, ObjectInfo]]:
        folder = prefix or None
        lots = store.list(folder) if recursive else [store.list_with_delimiter(folder)["objects"]]
        return [(meta["path"], _info(meta)) for lot in lots for meta in lot]

    yield _bucket(target).call(objects)


def listed(target: Target, path: str) -> Iterator[ObjectInfo]:
    """Yield what a listing says of one object, if it is there."""

    def found(store: Any) -> ObjectInfo | None:
        folder, _, name = path.rpartition("/")
        lots = store.list(folder or None, offset=path[:-1] if name[1:] else None, chunk_size=1)
        meta = next((meta for lot in lots for meta in lot if meta["path"] >= path), None)
        return _info(meta) if meta and meta["path"] == path else None

    yield from filter(None, [_bucket(target).call(found)])


def _info(meta: Mapping[str, Any]) -> ObjectInfo:
    return ObjectInfo(meta["size"], clean_tag(meta["e_tag"] or str(meta["last_modified"])))


def _paced(result: Any, silence_seconds: float) -> Iterator[bytes]:
    receive = functools.partial(next, iter(result.stream(1)), b"")
    pace, held = Pace(silence_seconds), bytearray()
    while chunk := pace.timed(receive, len):
        held += chunk
        if len(held) >= _CHUNK_BYTES:
            yield bytes(held)
            held.clear()
    yield bytes(held)


class _Provider:
    """Keeps the error of a credential provider, of which obstore would give only a text."""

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


class _Stores:
    """obstore's clients of a bucket, with the credentials as they were found at one time."""

    def __init__(self, target: Target, region: str | None) -> None:
        self._target, self.made = target, time.monotonic()
        self.settings = credentials.settings_for(target.url, target.options.store)
        if region:
            others = (
                item for item in self.settings.items() if not item[0].lower().endswith("region")
            )
            self.settings = {**dict(others), "region": region}
        provider = self.settings.pop("credential_provider", None)
        self.provider = provider and _Provider(provider)
        self.store = functools.cache(self._make)

    def _make(self, is_careful: bool) -> Any:
        """Unless it is careful, a request as a whole has a timeout, so that a trickle ends too."""
        from obstore import store

        options, config = self._target.options, dict(self.settings)
        silence = timedelta(seconds=options.silence_seconds)
        client: Any = {
            "allow_http": True,  # It is only used where an endpoint asks for it.
            "connect_timeout": silence,
            "read_timeout": silence,
            "timeout": timedelta(days=1) if is_careful else silence,
            "pool_idle_timeout": timedelta(seconds=15),
            "default_headers": dict(options.headers),
        }
        if bundle := config.pop("ca_file", None):
            client["root_certificate"] = certificates_in(bundle)
        retries: Any = {"max_retries": 0}  # obstore's own could not be cancelled.
        return store.from_url(
            self._target.url,
            config=config,  # type: ignore[call-overload]
            client_options={**client, **options.client},
            retry_config=retries,
            credential_provider=self.provider,
        )


class _Bucket:
    def __init__(self, target: Target) -> None:
        self._target = target
        self._stores: _Stores | None = None
        self._region: str | None = None
        self._has_worked = self.is_known = False
        self._lock = threading.Lock()
        self.careful_until = 0.0

    def call(self, request: Callable[[Any], T], is_careful: bool = False) -> T:
        """What is refused is asked once more, with credentials and a region that are found anew."""
        stores = self._current(None)
        try:
            return self._try(stores, request, is_careful)
        except RequestError as error:
            is_refused = error.status in (*MAY_BE_EXPIRY, WRONG_REGION)
            if not is_refused or (renewed := self._current(stores, error)) is stores:
                raise self._judged(error) from None
        try:
            return self._try(renewed, request, is_careful)
        except RequestError as error:
            raise self._judged(error) from None

    @contextlib.contextmanager
    def careful_after_a_timeout(self) -> Iterator[None]:
        """The link may be merely slow, and only a careful read can tell."""
        try:
            yield
        except RequestError as error:
            if error.text == SILENT:
                self.careful_until = time.monotonic() + _CAREFUL_SECONDS
            raise

    def _try(self, stores: _Stores, request: Callable[[Any], T], is_careful: bool) -> T:
        try:
            with translating(self._target.url):
                with self._lock:
                    store = stores.store(is_careful)
                result = request(store)
        except RequestError:
            if not (stores.provider and (cause := stores.provider.error)):
                raise
            error = credentials.lacking(self._target.url.partition(":")[0], cause)
            # A service that has given credentials before may be down for a moment.
            raise RequestError(None, error.text) if self.is_known else error from None
        self._has_worked = self.is_known = True
        return result

    def _judged(self, error: RequestError) -> RequestError:
        """Keys that have expired in mid-run are waited for, as something may be renewing them."""
        if not is_expiry(error):
            return error
        text = (
            f"{error.text}: the credentials are wrong, or have expired. Log in again; keys in "
            "variables or in storage_options can't be renewed in mid-run, unlike a profile's"
        )
        return RequestError(None if self.is_known else error.status, text)

    def _current(self, refused: _Stores | None, error: RequestError | None = None) -> _Stores:
        with self._lock, translating(self._target.url):
            if self._stores is None:
                self._stores = _Stores(self._target, None)
            elif self._stores is refused and error is not None:
                region = self._region
                if (
                    self._target.url.startswith("s3:")
                    and not self._has_worked
                    and error.status in (WRONG_REGION, 400)
                    and not is_expiry(error)
                ):
                    self._region = self._region_of(refused.settings) or region
                is_due = self.is_known and time.monotonic() > refused.made + _RENEWAL_SECONDS
                if self._region != region or is_due:
                    self._stores = _Stores(self._target, self._region)
            return self._stores

    def _region_of(self, settings: dict[str, Any]) -> str | None:
        """S3 tells anyone, in a header, even as it refuses them."""
        url = credentials.bucket_url(settings, self._target.url.removeprefix("s3://"))
        request = Web(self._target.options).request("HEAD", url, {}, lambda *_: False)
        with request as (_, reply):
            if reply.status >= 500:
                check(reply)
            return reply.headers.get("x-amz-bucket-region")


_buckets: OrderedDict[tuple[str, str], _Bucket] = OrderedDict()
_buckets_lock = threading.Lock()


def _bucket(target: Target) -> _Bucket:
    """Stores keep connections open, and take milliseconds to make."""
    key = target.url, target.owner
    with _buckets_lock:
        if key not in _buckets:
            _buckets[key] = _Bucket(target)
            if len(_buckets) > _MOST_BUCKETS:
                _buckets.popitem(last=False)
        _buckets.move_to_end(key)
        _buckets[key].is_known |= target.is_known
        return _buckets[key]
