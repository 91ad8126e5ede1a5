"""Parses the text and JSON files in which datasets list their shards."""

import re
from typing import Any

from pyshard._base.errors import ShardError
from pyshard._base.strings import text_encoding

Entry = tuple[str, int | None]  # A shard's name, and its number of samples if the file gives one.

ALL_SPLITS = "*"

_EXPECTED_JSON = 'expected shard paths, in a list or with their counts, as {"0.tar": 1000}'
_COUNTED = re.compile(r"""(["']?)(.*\.t(?:ar|gz)(?:\.\w+)?)\1[\s,;]+(\d{1,18})""")


def of_text(content: bytes, path: str) -> list[Entry]:
    """Parse a file with one shard on each line, optionally followed by its number of samples."""
    try:
        text = content.decode(text_encoding(content))
    except UnicodeError as error:
        raise ShardError(f"this list cannot be read ({error}); save it as UTF-8", path) from None
    entries: list[Entry] = []
    for line in map(str.strip, text.replace("\x1a", "").splitlines()):
        if found := _COUNTED.fullmatch(line):
            entries.append((found[2], None if re.search(r"[{*]", found[2]) else int(found[3])))
        elif line and not line.startswith("#"):
            entries.append((re.sub(r"""^(["'])(.*)\1,?$""", r"\2", line), None))
    if not entries:
        raise ShardError("this file lists no shard; put one path on each line", path)
    return entries


def of_json(content: Any, path: str, split: str | None) -> list[Entry]:
    """Parse a list of paths, an object of paths and counts, or a timm, wids or Energon file."""
    try:
        if isinstance(content, dict) and isinstance(content.get("splits"), dict):
            pairs: list[tuple[Any, Any]] = []
            for name in _chosen_splits(list(content["splits"]), split, path):
                chosen = content["splits"][name]
                counts = chosen.get("shard_lengths") or [None] * len(chosen["filenames"])
                pairs += zip(chosen["filenames"], counts, strict=True)
        elif split not in (None, ALL_SPLITS):
            raise ShardError(f"it has no splits, so remove #{split} from the name", path)
        elif isinstance(content, dict) and "shardlist" not in content:
            pairs = list(content.get("shard_counts", content).items())
        else:
            items = content["shardlist"] if isinstance(content, dict) else content
            pairs = [
                (i, None) if isinstance(i, str) else (i["url"], i.get("nsamples")) for i in items
            ]
    except (AttributeError, KeyError, TypeError, ValueError):
        raise ShardError(_EXPECTED_JSON, path) from None
    if not pairs or isinstance(content, str) or not all(isinstance(n, str) for n, _ in pairs):
        raise ShardError(_EXPECTED_JSON, path)
    return [(name, _count(name, count, path)) for name, count in pairs]


def _chosen_splits(splits: list[str], wanted: str | None, path: str) -> list[str]:
    if wanted == ALL_SPLITS or (wanted is None and len(splits) == 1):
        return splits
    if wanted is None or wanted not in splits:
        raise ShardError(f"it has the splits {splits}; name one, as in _info.json#NAME", path)
    return [wanted]


def _count(name: str, count: Any, path: str) -> int | None:
    if count is None:
        return None
    if not re.fullmatch(r"\d{1,18}(\.0*)?", str(count).strip()):
        raise ShardError(f"the count of {name!r} is {count!r:.60}, not a whole number", path)
    return int(float(count))
