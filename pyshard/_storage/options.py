"""Parses and validates the `storage_options` argument."""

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
from pyshard._storage import urls

_HTTP_CLIENT_OPTIONS = {
    *("allow_http", "allow_invalid_certificates", "default_headers", "root_certificate"),
    *("proxy_ca_certificate", "proxy_excludes", "proxy_url", "user_agent"),
}
# A key that is this similar to an option's name counts as a misspelling of it. Azure's valid
# client_id has a similarity of 0.7 to client_options.
_MISSPELLING_SIMILARITY = 0.75


@dataclass(frozen=True)
class Options:
    """The validated `storage_options`. docs/reference/storage.md describes each one."""

    timeout_seconds: float = 120.0
    connections: int = 32
    read_ahead_mb: float = 512.0
    disk_cache_gb: float | None = None
    disk_cache_dir: str | None = None
    headers: Mapping[str, str] = field(default_factory=dict, repr=False)
    query: str = field(default="", repr=False)
    ca_file: str | None = None
    client: Mapping[str, Any] = field(default_factory=dict, repr=False)  # obstore's client_options.
    extra: Mapping[str, Any] = field(default_factory=dict, repr=False)  # For obstore or the Hub.

    @classmethod
    def names(cls) -> list[str]:
        return [option.name for option in fields(cls) if option.name not in ("client", "extra")]

    @property
    def stall_seconds(self) -> float:
        return stall_timeout(self.timeout_seconds)

    @classmethod
    def parse(cls, given: Mapping[str, Any] | None) -> "Options":
        if given is None:
            return cls()
        if not isinstance(given, Mapping):
            raise TypeError(f"storage_options must be a dict, not a {type(given).__name__}")
        extra = dict(given)
        own = {name: value for name in cls.names() if (value := extra.pop(name, None)) is not None}
        for name in own.keys() & {"timeout_seconds", "read_ahead_mb", "disk_cache_gb"}:
            own[name] = _positive(name, own[name])
        if "connections" in own:
            own["connections"] = checks.integer("connections", own["connections"], 1, 1024)
        if "disk_cache_dir" in own:
            own["disk_cache_dir"] = os.path.abspath(os.path.expanduser(own["disk_cache_dir"]))
        client = extra.pop("client_options", None) or {}
        if not isinstance(client, Mapping):
            raise TypeError(f"client_options must be a dict, not a {type(client).__name__}")
        _check_headers(own.get("headers", {}))
        default_headers = client.get("default_headers") or {}
        _check_headers({name: os.fsdecode(value) for name, value in default_headers.items()})
        if not isinstance(query := own.get("query", ""), str):
            raise TypeError('query in storage_options must be a string, such as "sv=1&sig=abc"')
        own["query"] = query.strip().removeprefix("?")
        if "ca_file" in own:
            client = {**client, "root_certificate": read_certificates(own["ca_file"])}
        return cls(**own, client=client, extra=extra)

    def check_used(self, shards: Iterable[str]) -> None:
        """Warn about the keys of `storage_options` that have no effect on these shards.

        If a shard is remote, a key that looks misspelt is an error. Other keys only get a warning,
        because a `Column` or `Joined` field that is added later may need them. If a shard is in a
        cloud bucket, the obstore library checks the keys instead.
        """
        if not (self.extra or self.client):
            return
        remote = [name for name in shards if urls.is_url(name)]
        if {name.partition(":")[0].lower() for name in remote} - {"http", "https", "hf", "pipe"}:
            return
        advice = (
            "ignore this if you will add a Column or Joined field whose files are in a cloud bucket"
        )
        if unused := sorted(self.client.keys() - _HTTP_CLIENT_OPTIONS):
            warn(f"client_options has {unused}, which only cloud buckets use; {advice}")
        is_hub = any(name.startswith("hf:") or "/resolve/" in name for name in remote)
        known = [*self.names(), "client_options", *["token"] * is_hub]
        for name in self.extra:
            if name in known:
                continue
            problem = f"storage_options has {name!r}, which these shards do not use"
            if nearest := difflib.get_close_matches(str(name), known, 1, _MISSPELLING_SIMILARITY):
                problem += f"; did you mean {nearest[0]!r}?"
                if remote:
                    raise ValueError(problem)
            warn(problem if nearest else f"{problem}; {advice}. These shards accept {known}")


def stall_timeout(timeout_seconds: float) -> float:
    """Return how long one attempt at a request may receive nothing before it is abandoned."""
    return timeout_seconds / 4


def _positive(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, (int, float)):
        raise TypeError(f"{name} in storage_options must be a number, not {value!r}")
    if not (value > 0 and math.isfinite(value)):
        raise ValueError(f"{name} in storage_options must be finite and above 0, not {value!r}")
    return float(value)


def _check_headers(headers: Any) -> None:
    if not isinstance(headers, Mapping) or not all(isinstance(v, str) for v in headers.values()):
        raise TypeError('headers in storage_options must be a dict of strings, like {"X-Key": "a"}')
    for name, value in headers.items():  # The HTTP client's own error would reveal the value.
        if not (re.fullmatch(r"[!-9;-~]+", name) and re.fullmatch(r"[\t -~\xa0-\xff]*", value)):
            raise ValueError(
                f"the header {name!r} in storage_options contains a line break or another "
                "character that HTTP does not allow; remove that character"
            )


def read_certificates(path: Any) -> str:
    """Return the certificates in a PEM file, without its comments, which may not be ASCII."""
    try:
        content = Path(path).expanduser().read_bytes()
    except (OSError, TypeError) as error:
        raise ValueError(f"ca_file, or AWS's ca_bundle, must name a PEM file: {error}") from None
    if not (found := re.findall(rb"(?s)-----BEGIN CERT.*?-----END CERTIFICATE-----", content)):
        raise ValueError(
            f"the ca_file {path} contains no PEM certificate; if it is in DER format, convert it "
            "with `openssl x509 -inform der`"
        )
    return b"\n".join(found).decode("ascii", "replace")
