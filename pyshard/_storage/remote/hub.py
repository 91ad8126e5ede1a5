"""The Hugging Face Hub: where its files are, and what its folders hold.

huggingface_hub knows the URLs, the endpoint and the token. The requests are ours, since its own
can't be cancelled.
"""

import importlib.util
import json
import os
import re
import threading
import time
from collections.abc import Mapping
from typing import Any, NamedTuple
from urllib.parse import quote, urlsplit

from urllib3 import BaseHTTPResponse as Reply

from pyshard._base.errors import ShardError
from pyshard._storage.cache import digest
from pyshard._storage.remote import urls
from pyshard._storage.remote.locations import Location, Locations, turn
from pyshard._storage.remote.options import Options
from pyshard._storage.remote.replies import REFUSED, RequestError, clean_tag
from pyshard._storage.remote.web import Web, answer_of

_ORIGINS = "https://huggingface.co", "https://hf.co"
_START_SECONDS = 60  # Within which the processes of a job begin.


class Folder(NamedTuple):
    root: str  # Of the hf:// URL.
    first_page: str


def is_on_hub(url: str) -> bool:
    """Whether it is an hf:// URL, or one that the Hub resolves."""
    if not urls.is_http(url):
        return url.startswith("hf:")
    return "/resolve/" in url and _is_hub(url)


class Hub:
    """Each method makes one try, and may raise RequestError."""

    def __init__(self, options: Options, web: Web) -> None:
        self._options, self._web = options, web
        self._locations = Locations(options.silence_seconds)
        self._commits: dict[str, str | None] = {}  # By repository, as this process last saw it.
        self._started = time.time()
        self._first = threading.Lock()

    def location(self, url: str, expired: Location | None) -> tuple[Location, bool]:
        """Also whether the Hub was asked just now. It limits that, so a node's processes share."""
        if (known := self._locations.own.get(url)) not in (None, expired):
            assert known is not None
            return known, False
        resolver = _resolver_of(url)
        repository, _, rest = resolver.partition("/resolve/")
        revision = f"{repository}@{rest.partition('/')[0]}"
        headers = self.headers_for(resolver)

        def is_current(location: Location) -> bool:
            """A process asks once for itself, so that an earlier run's files never stand in."""
            is_recent = location.commit or location.time > self._started - _START_SECONDS
            is_same = revision in self._commits and self._commits[revision] == location.commit
            return bool(is_recent and is_same and location != expired)

        def resolve() -> Location:
            # With a range, the signature could hold for that range alone.
            first: dict[str, str] = {}

            def follows(reply: Reply, following: str) -> bool:
                first.update({name.lower(): value for name, value in reply.headers.items()})
                return "x-linked-etag" not in first and _is_hub(following)

            with self._web.request("HEAD", resolver, headers, follows) as (found, reply):
                _check(reply)
                tag = first.get("x-linked-etag")
                commit = first.get("x-repo-commit") or reply.headers.get("X-Repo-Commit")
            self._commits[revision] = commit
            return Location(found, tag and clean_tag(tag), commit, time.time())

        key = digest([resolver, sorted(headers.items())])
        silence = self._options.silence_seconds
        with turn(self._first, silence):  # The others wait for the commit, to use what is shared.
            if revision not in self._commits:
                return self._locations.find(url, key, is_current, resolve)
        return self._locations.find(url, key, is_current, resolve)

    def headers_for(self, url: str) -> Mapping[str, str]:
        """Only the Hub sees the token. It is asked for each time, since a login's is renewed."""
        headers = dict(self._options.headers)
        own = [name for name in headers if name.lower() in ("authorization", "cookie")]
        if not _is_hub(url):
            return {name: value for name, value in headers.items() if name not in own}
        token = self._options.store.get("token")
        if "authorization" in map(str.lower, own) and not token:
            return headers
        if token in (True, None, ""):
            token = _saved_token(is_asked_for=token is True)
        if token and not re.fullmatch(r"[!-~]+", token := token.strip()):
            raise RequestError(REFUSED, "the Hub's token holds spaces or odd characters")
        return {**headers, "Authorization": f"Bearer {token}"} if token else headers

    def folder(self, url: str, recursive: bool) -> Folder:
        address = _address_of(url := url.rstrip("/"))
        revision, path = quote(address.revision or "main", safe=""), address.path_in_repo
        page = f"{_endpoint()}/api/datasets/{address.id}/tree/{revision}/{quote(path)}".rstrip("/")
        root = url.removesuffix(f"/{path}") if path else url
        return Folder(root, f"{page}?recursive={str(recursive).lower()}")

    def read_page(self, url: str) -> tuple[list[str], str | None]:
        """The paths of its files, and the next page."""
        with self._web.request("GET", url, self.headers_for(url)) as (_, reply):
            _check(reply)
            body, link = reply.read(), reply.headers.get("Link", "")
        try:
            paths = [entry["path"] for entry in json.loads(body) if entry["type"] == "file"]
        except (ValueError, KeyError, TypeError):
            text = f"{urls.origin_of(url)} does not list files as the Hub does; check $HF_ENDPOINT"
            raise RequestError(REFUSED, text) from None
        # A mirror passes on the Hub's own link, so only its query counts.
        following = re.search(r'<([^>]+)>;\s*rel="?next', link)
        return paths, following and f"{url.partition('?')[0]}?{urlsplit(following[1]).query}"


def _check(reply: Reply) -> None:
    if reply.status < 400:
        return
    text = answer_of(reply)
    if reply.headers.get("X-Error-Code") == "GatedRepo":
        text += ". The dataset is gated: accept its terms on its page, and then use that account's "
        text += "`hf auth login` or $HF_TOKEN"
    elif reply.status in (401, 403):
        text += ". The name may be misspelt; a private dataset needs `hf auth login`, or $HF_TOKEN"
    raise RequestError(reply.status, text)


def _saved_token(*, is_asked_for: bool) -> str | None:
    """URLs that the Hub resolves work without the library."""
    if not importlib.util.find_spec("huggingface_hub"):
        return None
    from huggingface_hub import utils

    return utils.get_token() if is_asked_for else utils.get_token_to_send(None)  # type: ignore[attr-defined]


def _library() -> Any:
    try:
        import huggingface_hub
        from huggingface_hub import parse_hf_uri  # noqa: F401  Old releases lack it.
    except ImportError:
        raise ShardError(
            "the Hub needs a recent huggingface_hub, which is in pyshard's `remote` extra: "
            "pip install --upgrade huggingface_hub"
        ) from None
    return huggingface_hub


def _endpoint() -> str:
    """huggingface_hub reads the variable only when it is imported."""
    endpoint: str = os.environ.get("HF_ENDPOINT") or _library().constants.ENDPOINT
    return endpoint.rstrip("/")


def _is_hub(url: str) -> bool:
    return urls.origin_of(url) in (*_ORIGINS, urls.origin_of(os.environ.get("HF_ENDPOINT", "")))


def _address_of(url: str) -> Any:
    try:
        if (address := _library().parse_hf_uri(url)).type == "dataset":
            return address
    except ValueError:
        pass
    raise ShardError("expected hf://datasets/OWNER/NAME[@REVISION]/PATH", url)


def _resolver_of(url: str) -> str:
    if urls.is_http(url):
        return url.replace(_ORIGINS[1], _ORIGINS[0], 1) if url.startswith(_ORIGINS[1]) else url
    address, library = _address_of(url), _library()
    resolver: str = library.hf_hub_url(
        address.id,
        address.path_in_repo,
        repo_type="dataset",
        revision=address.revision,
        endpoint=_endpoint(),
    )
    return resolver
