"""What a URL names: a shard, or the shards of a folder or of a glob."""

import fnmatch
import re

from pyshard._base.errors import ShardNotFoundError
from pyshard._storage.remote import urls
from pyshard._storage.remote.storage import Storage

_WILDCARD = re.compile(r"[*?[]")


def is_glob(url: str) -> bool:
    path = urls.path_of(url)
    return "*" in path if urls.is_http(url) else bool(_WILDCARD.search(path))


def matches(pattern: str, storage: Storage) -> list[str]:
    """Sorted. As for local files, `*` stays within a folder and `**` does not."""
    steps = pattern.split("/")
    fixed = next(n for n, step in enumerate(steps) if n > 2 and _WILDCARD.search(step))
    folder, wanted = "/".join(steps[:fixed]), steps[fixed:]
    depth = folder.count("/") + 1
    files = storage.files_in(folder, recursive=len(wanted) > 1 or wanted == ["**"])
    if found := [url for url in files if _fits(url.split("/")[depth:], wanted)]:
        return found
    raise ShardNotFoundError("no file matches this pattern", pattern)


def _fits(steps: list[str], wanted: list[str]) -> bool:
    if not wanted or not steps:
        return not wanted and not steps
    hidden = steps[0].startswith(".") and not wanted[0].startswith(".")
    if wanted[0] != "**":
        own = not hidden and fnmatch.fnmatchcase(steps[0], wanted[0])
        return own and _fits(steps[1:], wanted[1:])
    rest = wanted[1:] or ["*"]
    return _fits(steps, rest) or (not hidden and _fits(steps[1:], wanted))
