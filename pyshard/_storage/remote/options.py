"""What `storage_options` can say."""

import difflib
import math
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from pyshard._base import checks
from pyshard._base.errors import warn
from pyshard._storage.remote import urls
from pyshard._storage.remote.retry import silence_of

_WEB_CLIENT_OPTIONS = {
    *("allow_http", "allow_invalid_certificates", "default_headers", "root_certificate"),
    *("proxy_ca_certificate", "proxy_excludes", "proxy_url", "user_agent"),
}
# How similar a key must be to an option's name. Azure's client_id and client_options have 0.7.
_NEAR_MISS = 0.75


@dataclass(frozen=True)
class Options:
    timeout_seconds: float = 120.0
    connections: int = 32
    read_ahead_mb: float = 512.0
    disk_cache_gb: float | None = None
    disk_cache_dir: str | None = None
    headers: Mapping[str, str] = field(default_factory=dict, repr=False)
    query: str = field(default="", repr=False)
    ca_file: str | None = None
    client: Mapping[str, Any] = field(default_factory=dict, repr=False)  # obstore's client_options.
    store: Mapping[str, Any] = field(default_factory=dict, repr=False)  # All else, for obstore.

    @classmethod
    def names(cls) -> list[str]:
        return [option.name for option in fields(cls) if option.name not in ("client", "store")]

    @property
    def silence_seconds(self) -> float:
        return silence_of(self.timeout_seconds)

    @classmethod
    def parse(cls, given: Mapping[str, Any] | None) -> "Options":
        if given is None:
            return cls()
        if not isinstance(given, Mapping):
            raise TypeError(f"storage_options must be a dict, not a {type(given).__name__}")
        store = dict(given)
        own = {name: value for name in cls.names() if (value := store.pop(name, None)) is not None}
        for name in own.keys() & {"timeout_seconds", "read_ahead_mb", "disk_cache_gb"}:
            own[name] = _positive(name, own[name])
        if "connections" in own:
            own["connections"] = checks.integer("connections", own["connections"], 1, 1024)
        if "disk_cache_dir" in own:
            own["disk_cache_dir"] = os.path.abspath(os.path.expanduser(own["disk_cache_dir"]))
        client = store.pop("client_options", None) or {}
        if not isinstance(client, Mapping):
            raise TypeError(f"client_options must be a dict, not a {type(client).__name__}")
        _check_headers(own.get("headers", {}))
        more = client.get("default_headers") or {}
        _check_headers({name: os.fsdecode(value) for name, value in more.items()})
        if not isinstance(query := own.get("query", ""), str):
            raise TypeError("query must be a string, as it would follow a URL's question mark")
        own["query"] = query.strip().removeprefix("?")
        if "ca_file" in own:
            client = {**client, "root_certificate": certificates_in(own["ca_file"])}
        return cls(**own, client=client, store=store)

    def check_used(self, shards: Iterable[str]) -> None:
        """Report the options that these shards ignore. A bucket's client does that itself.

        A misspelt option of remote shards is an error. Any other key only gets a warning, because
        a Column or Joined that is added later may need it.
        """
        if not (self.store or self.client):
            return
        remote = [name for name in shards if urls.is_url(name)]
        if {name.partition(":")[0].lower() for name in remote} - {"http", "https", "hf", "pipe"}:
            return
        advice = "ignore this if a Column or Joined in a bucket will need it"
        if unused := sorted(self.client.keys() - _WEB_CLIENT_OPTIONS):
            warn(f"client_options has {unused}, which only buckets use; {advice}")
        is_hub = any(name.startswith("hf:") or "/resolve/" in name for name in remote)
        known = [*self.names(), "client_options", *["token"] * is_hub]
        for name in self.store:
            if name not in known:
                problem = f"storage_options has {name!r}, which these shards do not use"
                if nearest := difflib.get_close_matches(str(name), known, 1, _NEAR_MISS):
                    problem += f"; did you mean {nearest[0]!r}?"
                    if remote:
                        raise ValueError(problem)
                warn(problem if nearest else f"{problem}; {advice}. The shards take {known}")


def _positive(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, (int, float)):
        raise TypeError(f"{name} must be a number, not {value!r}")
    if not (value > 0 and math.isfinite(value)):
        raise ValueError(f"{name} must be above 0, not {value!r}")
    return float(value)


def _check_headers(headers: Any) -> None:
    if not isinstance(headers, Mapping) or not all(isinstance(v, str) for v in headers.values()):
        raise TypeError('headers must be a dict of strings, as {"X-Key": "value"}')
    for name, value in headers.items():  # A client's own error would show the value.
        if not (re.fullmatch(r"[!-9;-~]+", name) and re.fullmatch(r"[\t -~\xa0-\xff]*", value)):
            raise ValueError(f"in headers, {name!r} holds a line break or an odd character")


def certificates_in(path: Any) -> str:
    """A bundle's comments need not be ASCII, and the certificates must."""
    try:
        found = re.findall(
            rb"(?s)-----BEGIN CERT.*?-----END CERTIFICATE-----",
            Path(path).expanduser().read_bytes(),
        )
    except (OSError, TypeError) as error:
        raise ValueError(f"ca_file, or AWS's ca_bundle, must name a PEM file: {error}") from None
    if not found:
        raise ValueError(
            f"ca_file, {path}, holds no PEM certificate; `openssl x509 -inform der` converts one"
        )
    return b"\n".join(found).decode("ascii", "replace")
