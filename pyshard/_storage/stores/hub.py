"""The store for the Hugging Face Hub.

huggingface_hub supplies the URLs, the endpoint and the token. pyshard sends the requests itself,
because that library's requests cannot be cancelled.
"""

import contextlib
import functools
import importlib.util
import json
import os
import re
import stat
import tempfile
import threading
import time
from collections.abc import Callable, Generator, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote, urlsplit

from filelock import FileLock
from urllib3 import BaseHTTPResponse as Response

from pyshard._base.errors import ShardError
from pyshard._storage import urls
from pyshard._storage.cache import digest
from pyshard._storage.options import Options
from pyshard._storage.stores.http import HttpClient, HttpStore, describe_response, normalize_etag
from pyshard._storage.stores.store import (
    EXPIRY_STATUSES,
    INVALID_REQUEST,
    TIMED_OUT,
    FileInfo,
    Listing,
    RequestError,
    RetryPolicy,
    Span,
    Stop,
)

_ORIGINS = "https://huggingface.co", "https://hf.co"
_JOB_START_SECONDS = 60  # All processes of a job are assumed to start within this time.
_MAX_SHARED_AGE_SECONDS = 2 * 3600  # The Hub's signatures are valid for one hour.


class _Location(NamedTuple):
    """The URL, usually signed, to which the Hub redirected the request for a file."""

    url: str
    tag: str | None  # The Hub's ETag, which does not depend on the server that has the bytes.
    commit: str | None
    time: float


class HubStore(HttpStore):
    """Reads files of Hub datasets, by their hf:// URLs or by their /resolve/ URLs."""

    def __init__(self, options: Options, retries: RetryPolicy, client: HttpClient) -> None:
        super().__init__(options, retries, client)
        self._locations = _LocationCache(options.stall_seconds)
        self._commits: dict[str, str | None] = {}  # The last commit seen, by repository@revision.
        self._created = time.time()
        self._first_request = threading.Lock()

    @staticmethod
    def handles(url: str) -> bool:
        return ("/resolve/" in url and _is_hub(url)) if urls.is_http(url) else url.startswith("hf:")

    def list(self, url: str, stop: Stop, recursive: bool = False) -> Listing | None:
        if urls.is_http(url):
            return super().list(url, stop, recursive)
        address = _parse_address(folder := url.rstrip("/"))
        revision, path = quote(address.revision or "main", safe=""), address.path_in_repo
        root = folder.removesuffix(f"/{path}") if path else folder
        tree = f"{_endpoint()}/api/datasets/{address.id}/tree/{revision}/{quote(path)}".rstrip("/")
        files: Listing = {}
        query: str | None = f"recursive={str(recursive).lower()}"
        while query is not None:
            read_page = functools.partial(self._read_page, f"{tree}?{query}", root, files)
            query = self._retry(folder, read_page, stop)
        return files if files or url.endswith("/") else None

    def _read_page(self, url: str, root: str, files: Listing) -> str | None:
        """Add one page of a Hugging Face listing to `files`. Return the next page's URL query."""
        with self._client.request("GET", url, self._headers_for(url)) as (_, response):
            _raise_for_status(response)
            body, link = response.read(), response.headers.get("Link", "")
        try:
            files |= {f"{root}/{e['path']}": None for e in json.loads(body) if e["type"] == "file"}
        except (ValueError, KeyError, TypeError):
            text = f"{urls.origin_of(url)} did not return a Hub file listing; check $HF_ENDPOINT"
            raise RequestError(INVALID_REQUEST, text) from None
        # A mirror passes on a link to the real Hub, so only the link's query is used.
        next_page = re.search(r'<([^>]+)>;\s*rel="?next', link)
        return urlsplit(next_page[1]).query if next_page else None

    def _get(self, url: str, span: Span | None) -> Generator[Any, None, None]:
        location = None
        while True:
            location, is_new = self._locate(url, expired=location)
            headers = self._headers_for(location.url)
            with contextlib.closing(self._client.get(location.url, headers, span)) as parts:
                try:
                    size, tag = next(parts)
                except RequestError as error:
                    if is_new or error.status not in (*EXPIRY_STATUSES, 404):
                        raise
                    continue
                yield FileInfo(size, location.tag or tag)
                yield from parts
                return

    def _locate(self, url: str, expired: _Location | None) -> tuple[_Location, bool]:
        """Return a Hugging Face file's download URL, and True if it is new and not from a cache."""
        if (known := self._locations.by_url.get(url)) and known != expired:
            return known, False
        resolve_url = _resolve_url_of(url)
        repository, _, rest = resolve_url.partition("/resolve/")
        revision = f"{repository}@{rest.partition('/')[0]}"
        headers = self._headers_for(resolve_url)

        def is_current(location: _Location) -> bool:
            """Return True if a cached download URL is for the commit that this process reads."""
            is_recent = location.commit or location.time > self._created - _JOB_START_SECONDS
            is_same = revision in self._commits and self._commits[revision] == location.commit
            return bool(is_recent and is_same and location != expired)

        def resolve() -> _Location:
            seen: dict[str, str] = {}  # The headers of the Hub's redirects.

            def should_follow(response: Response, target: str) -> bool:
                seen.update({name.lower(): value for name, value in response.headers.items()})
                return "x-linked-etag" not in seen and _is_hub(target)

            # The request has no range, because the signature could be limited to that range.
            with self._client.request("HEAD", resolve_url, headers, should_follow) as (found, last):
                _raise_for_status(last)
                commit = seen.get("x-repo-commit") or last.headers.get("X-Repo-Commit")
            self._commits[revision] = commit
            tag = seen.get("x-linked-etag")
            return _Location(found, tag and normalize_etag(tag), commit, time.time())

        key = digest([resolve_url, sorted(headers.items())])
        # Other threads wait until the commit is known, so that they can use shared locations.
        with _acquire(self._first_request, self._options.stall_seconds):
            if revision not in self._commits:
                return self._locations.get(url, key, is_current, resolve)
        return self._locations.get(url, key, is_current, resolve)

    def _headers_for(self, url: str) -> Mapping[str, str]:
        """Return the headers for a request. Credentials are sent only to the Hub itself.

        The token is looked up for every request, because the token of a login can be renewed.
        """
        headers = dict(self._options.headers)
        credentials = [name for name in headers if name.lower() in ("authorization", "cookie")]
        if not _is_hub(url):
            return {name: value for name, value in headers.items() if name not in credentials}
        token = self._options.extra.get("token")
        if "authorization" in map(str.lower, credentials) and not token:
            return headers
        if token in (True, None, ""):
            token = _saved_token(is_requested=token is True)
        if token and not re.fullmatch(r"[!-~]+", token := token.strip()):
            text = "the Hugging Face token contains spaces or invalid characters; copy it again"
            raise RequestError(INVALID_REQUEST, text)
        return {**headers, "Authorization": f"Bearer {token}"} if token else headers


class _LocationCache:
    """Shares signed download URLs among one user's processes, as the Hub limits requests.

    Signed URLs are secrets until they expire. So they are stored in a private temporary folder,
    and not in the cache folder, which people share and copy.
    """

    def __init__(self, stall_seconds: float) -> None:
        self._stall_seconds = stall_seconds
        self.by_url: dict[str, _Location] = {}
        self._locks: dict[str, threading.Lock] = {}  # By URL.
        self._is_pruned = False

    def get(
        self,
        url: str,
        key: str,
        is_current: Callable[[_Location], bool],
        resolve: Callable[[], _Location],
    ) -> tuple[_Location, bool]:
        """Return a cached download URL and False, or else a new one from `resolve` and True."""
        lock = self._locks.setdefault(url, threading.Lock())
        with _acquire(lock, self._stall_seconds), self._shared_file(key) as path:
            candidates = [self.by_url.get(url)]
            if path:
                with contextlib.suppress(OSError, ValueError, TypeError):
                    candidates.append(_Location(*json.loads(path.read_bytes())))
            for location in filter(None, candidates):
                if is_current(location):
                    self.by_url[url] = location
                    return location, False
            location = self.by_url[url] = resolve()
            if path:
                with contextlib.suppress(OSError):
                    path.write_text(json.dumps(location))
            return location, True

    @contextlib.contextmanager
    def _shared_file(self, key: str) -> Iterator[Path | None]:
        """Lock the file that stores a download URL, and yield its path, or None on failure."""
        with contextlib.ExitStack() as stack:
            path = None
            with contextlib.suppress(OSError):  # This includes the lock's timeout.
                if folder := self._private_folder():
                    lock = FileLock(folder / f"{key}.lock")
                    stack.enter_context(lock.acquire(self._stall_seconds, poll_interval=0.01))
                    path = folder / key
            yield path

    def _private_folder(self) -> Path | None:
        """Return the folder for shared download URLs, or None if other users can access it."""
        folder = Path(tempfile.gettempdir(), f"pyshard-{os.getuid()}")
        folder.mkdir(0o700, exist_ok=True)
        status = folder.lstat()
        if status.st_uid != os.getuid() or status.st_mode & ~0o7700 != stat.S_IFDIR:
            return None
        if not self._is_pruned:
            self._is_pruned = True
            for path in folder.iterdir():
                with contextlib.suppress(OSError):
                    if path.stat().st_mtime < time.time() - _MAX_SHARED_AGE_SECONDS:
                        path.unlink()
        return folder


@contextlib.contextmanager
def _acquire(lock: threading.Lock, seconds: float) -> Iterator[None]:
    """Hold a lock, with a timeout so that threads that wait behind a stalled request fail too."""
    if not lock.acquire(timeout=seconds):
        raise RequestError(None, TIMED_OUT)
    try:
        yield
    finally:
        lock.release()


def _raise_for_status(response: Response) -> None:
    if response.status < 400:
        return
    text = describe_response(response)
    login = "run `hf auth login` or set $HF_TOKEN"
    if response.headers.get("X-Error-Code") == "GatedRepo":
        text += f". The dataset is gated: accept its terms on its Hub page, and then {login}"
    elif response.status in (401, 403):
        text += f". Check the dataset's name and, if the dataset is private, {login}"
    raise RequestError(response.status, text)


def _saved_token(*, is_requested: bool) -> str | None:
    """Return the user's Hugging Face token, or None without one or without huggingface_hub."""
    if not importlib.util.find_spec("huggingface_hub"):
        return None
    from huggingface_hub import utils

    return utils.get_token() if is_requested else utils.get_token_to_send(None)  # type: ignore[attr-defined]


def _import_library() -> Any:
    try:
        import huggingface_hub
        from huggingface_hub import parse_hf_uri  # noqa: F401  Old releases lack it.
    except ImportError:
        raise ShardError(
            "hf:// URLs need a recent huggingface_hub; install pyshard's `remote` extra, or run "
            "`pip install --upgrade huggingface_hub`"
        ) from None
    return huggingface_hub


def _endpoint() -> str:
    """Return the Hub's base URL. huggingface_hub only reads $HF_ENDPOINT when it is imported."""
    endpoint: str = os.environ.get("HF_ENDPOINT") or _import_library().constants.ENDPOINT
    return endpoint.rstrip("/")


def _is_hub(url: str) -> bool:
    return urls.origin_of(url) in (*_ORIGINS, urls.origin_of(os.environ.get("HF_ENDPOINT", "")))


def _parse_address(url: str) -> Any:
    with contextlib.suppress(ValueError):
        if (address := _import_library().parse_hf_uri(url)).type == "dataset":
            return address
    raise ShardError(
        "this is not the URL of a Hub dataset; expected hf://datasets/OWNER/NAME[@REVISION]/PATH",
        url,
    )


def _resolve_url_of(url: str) -> str:
    """Return the /resolve/ URL at which the Hub redirects to a file's bytes."""
    if urls.is_http(url):
        return url.replace(_ORIGINS[1], _ORIGINS[0], 1) if url.startswith(_ORIGINS[1]) else url
    address = _parse_address(url)
    resolve_url: str = _import_library().hf_hub_url(
        address.id,
        address.path_in_repo,
        repo_type="dataset",
        revision=address.revision,
        endpoint=_endpoint(),
    )
    return resolve_url
