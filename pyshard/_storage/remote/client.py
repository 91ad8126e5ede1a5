"""The only code that calls obstore. Each call is one try, and runs through `forked.call`."""

import os
import re
import threading
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, NamedTuple

from pyshard._storage.remote import urls
from pyshard._storage.remote.retry import RANGE_IGNORED, REFUSED, RequestError

_MOST_STORES = 128
_CHUNK_BYTES = 1 << 20


class Target(NamedTuple):
    """A host or a bucket, and how to reach it."""

    url: str
    headers: Mapping[str, str]
    config: Mapping[str, Any]
    silence_seconds: float
    owner: str  # Targets with the same URL and owner are the same.


class ObjectInfo(NamedTuple):
    size: int
    tag: str  # It changes when the object does.


def clean_tag(etag: str) -> str:
    return etag.removeprefix("W/").strip('"')


def get(target: Target, path: str, span: tuple[int, int] | None) -> Iterator[Any]:
    """Yield the object's ObjectInfo, and then its bytes: those of a span in one buffer."""
    with _translating():
        result = _store(target).get(path, options={"range": span} if span else {})
        yield _info(result.meta)
        yield from [result.bytes()] if span else result.stream(_CHUNK_BYTES)


def listing(target: Target, prefix: str, recursive: bool) -> Iterator[list[tuple[str, ObjectInfo]]]:
    """Yield the objects in a folder, in lots. obstore follows the service's pages."""
    with _translating():
        store, folder = _store(target), prefix or None
        lots = store.list(folder) if recursive else [store.list_with_delimiter(folder)["objects"]]
        for lot in lots:
            yield [(meta["path"], _info(meta)) for meta in lot]


def _info(meta: Mapping[str, Any]) -> ObjectInfo:
    return ObjectInfo(meta["size"], clean_tag(meta["e_tag"] or str(meta["last_modified"])))


@contextmanager
def _translating() -> Iterator[None]:
    try:
        from obstore import exceptions
    except ImportError:
        text = "remote shards need obstore: install pyshard with its [remote] extra"
        raise RequestError(REFUSED, text) from None
    try:
        yield
    except exceptions.NotSupportedError:
        raise RequestError(RANGE_IGNORED, "the server ignores ranges") from None
    except (exceptions.BaseError, OSError, ValueError, TypeError) as error:
        text, _, debug = str(error).partition("Debug source")
        status: int | None = REFUSED
        if found := re.search(r"status code: (\d{3})", text):
            status, text = int(found[1]), f"the server answered {_answer(text[found.start(1) :])}"
        elif isinstance(error, FileNotFoundError):
            status = 404
        elif "TimedOut" in debug:
            status, text = None, "the server sent nothing for too long; see timeout_seconds"
        elif re.search(r"HTTP error: (error|request|.*body)|Error performing .* - HTTP", text):
            reasons = re.findall(r'message: "([^"]+)"|error: "([^"]+)"', debug)
            status, text = (
                None,
                f"the connection failed: {''.join(reasons[-1]) if reasons else text}",
            )
        raise RequestError(status, urls.scrub(text.strip())) from None


def _answer(text: str) -> str:
    """Of a body, only the code is safe to show: S3's repeats the signature."""
    status, _, body = text.partition(":")
    code = re.search(r"<Code>(\w+)</Code>", body)
    return f"{status} ({code[1]})" if code else status


_stores: OrderedDict[tuple[str, str], Any] = OrderedDict()
_stores_lock = threading.Lock()


def _store(target: Target) -> Any:
    """Stores keep connections open, and take milliseconds to make."""
    key = target.url, target.owner
    with _stores_lock:
        if key not in _stores:
            _stores[key] = _make_store(target)
            if len(_stores) > _MOST_STORES:
                _stores.popitem(last=False)
        _stores.move_to_end(key)
        return _stores[key]


def _make_store(target: Target) -> Any:
    from obstore import store

    config = dict(target.config)
    silence = timedelta(seconds=target.silence_seconds)
    client: Any = {
        "allow_http": True,  # It is only used where a URL or an endpoint asks for it.
        "connect_timeout": silence,
        "read_timeout": silence,
        "timeout": timedelta(days=1),
        "pool_idle_timeout": timedelta(seconds=15),
        "default_headers": dict(target.headers),
        **config.pop("client_options", {}),
    }
    retries: Any = {"max_retries": 0}  # obstore's own could not be cancelled.
    if urls.is_http(target.url):
        return store.HTTPStore(target.url, client_options=client, retry_config=retries)
    if target.url.startswith("s3:") and _needs_profile(config):
        config = {**_profile(), **config}
    provider = config.pop("credential_provider", None)
    return store.from_url(
        target.url,
        config=config,  # type: ignore[call-overload]
        client_options=client,
        retry_config=retries,
        credential_provider=provider,
    )


def _needs_profile(config: Mapping[str, Any]) -> bool:
    """obstore reads the environment and the machine's role, but not the files in ~/.aws."""
    given = {key.lower().removeprefix("aws_") for key in config}
    given |= {key[4:].lower() for key in os.environ if key.startswith("AWS_")}
    if given & {"access_key_id", "skip_signature", "credential_provider"}:
        return False
    files = [os.path.expanduser(f"~/.aws/{name}") for name in ("credentials", "config")]
    named = given & {"profile", "shared_credentials_file", "config_file"}
    return bool(named) or any(map(os.path.exists, files))


def _profile() -> dict[str, Any]:
    try:
        from obstore.auth.boto3 import Boto3CredentialProvider
    except ImportError:
        return {}
    try:
        return {"credential_provider": Boto3CredentialProvider()}
    except Exception as error:  # botocore has many kinds.
        raise RequestError(REFUSED, f"the AWS profile gives no credentials: {error}") from None
