"""What `storage_options` can say."""

import difflib
import math
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields
from typing import Any

from pyshard._base import checks
from pyshard._base.errors import warn
from pyshard._storage.remote import urls


@dataclass(frozen=True)
class Options:
    timeout_seconds: float = 120.0
    connections: int = 32
    read_ahead_mb: float = 512.0
    disk_cache_gb: float | None = None
    disk_cache_dir: str | None = None
    headers: Mapping[str, str] = field(default_factory=dict, repr=False)
    store: Mapping[str, Any] = field(default_factory=dict, repr=False)  # All else, for obstore.

    @classmethod
    def names(cls) -> list[str]:
        return [option.name for option in fields(cls) if option.name != "store"]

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
        headers = own.get("headers", {})
        if not isinstance(headers, Mapping) or not all(
            isinstance(v, str) for v in headers.values()
        ):
            raise TypeError("headers must be a dict of strings")
        return cls(**own, store=store)

    def warn_of_unused(self, shards: Iterable[str]) -> None:
        """A bucket's client refuses the options that it doesn't know. Nothing else would."""
        if not self.store:
            return
        remote = {name.partition(":")[0].lower() for name in shards if urls.is_url(name)}
        if remote - {"http", "https", "hf", "pipe"}:
            return
        known = [*self.names(), "client_options", *["token"] * ("hf" in remote)]
        for name in self.store:
            if name not in known:
                nearest = difflib.get_close_matches(str(name), known, 1)
                hint = f"did you mean {nearest[0]!r}?" if nearest else f"they take {known}"
                warn(f"storage_options has {name!r}, which these shards do not use; {hint}")


def _positive(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, (int, float)):
        raise TypeError(f"{name} must be a number, not {value!r}")
    if not (value > 0 and math.isfinite(value)):
        raise ValueError(f"{name} must be above 0, not {value!r}")
    return float(value)
