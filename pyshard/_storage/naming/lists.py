"""Parses the text, JSON, JSONL, CSV and TSV files in which datasets list their shards."""

import csv
import io
import itertools
import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeAlias

from pyshard._base.errors import ShardError
from pyshard._base.strings import text_encoding
from pyshard._storage import urls
from pyshard._storage.naming.patterns import MAX_SHARDS, TAR_NAME, check_expansion, too_many_shards
from pyshard._storage.storage import Storage

ALL_SPLITS = "*"
_SPLIT_COLUMNS = "split", "subset", "partition"
LIST_NAME = re.compile(r"\.(jsonl?|ndjson|csv|tsv|txt|list|lst)(?:\.gz)?$", re.IGNORECASE)
TABLE_FORMATS = "jsonl", "ndjson", "csv", "tsv"

_MAX_LINE_CHARACTERS = 1 << 20
_MAX_VALUES = 20_000_000
# The usual names of a table's columns, in order of preference. open_lm writes "shard", with
# "num_sequences" or "num_chunks".
_SHARD_COLUMNS = "url", "path", "shard", "file", "filename", "file_name", "name"
_COUNT_COLUMNS = "nsamples", "num_samples", "samples", "num_sequences", "num_chunks", "count"
_PATTERN = re.compile(r"[{*]")
_LINE_WITH_COUNT = re.compile(r"""(["']?)(.*\.t(?:ar|gz)(?:\.\w+)?)\1[\s,;]+(\d{1,18})""")
_NOT_A_SHARD_LIST = (
    'this JSON file does not list shards; expected shard paths in a list, like ["0.tar"], or with '
    'their sample counts, like {"0.tar": 1000}'
)

Entry: TypeAlias = tuple[str, int | None]  # A name in a shard list, and its listed sample count.


def list_format(path: str) -> str:
    """Return the extension that gives a list's format, in lower case, or "" if it has none."""
    found = LIST_NAME.search(re.sub(r"#\w+$", "", path))  # The hash of a URL's query may follow.
    return found[1].lower() if found else ""


def read_json(path: str, storage: Storage) -> Any:
    """Parse a local or remote JSON file. A duplicate key is an error."""
    content = storage.read_small_file(path)
    _check_values(content, b",[{", path)
    try:
        return json.loads(content, object_pairs_hook=_reject_duplicates)
    except (ValueError, RecursionError) as error:
        raise ShardError(f"this file cannot be read as JSON: {error}", path) from error


def read_line_list(path: str, storage: Storage, split: str | None) -> list[Entry]:
    """Read a list that has one shard on each line, which is any list but a .json file."""
    content, format_ = storage.read_small_file(path), list_format(path)
    lines = _lines(content, path)
    if format_ in ("csv", "tsv"):
        _check_values(content, b",;\t|", path)
        entries = _parse_records(_csv_records(list(lines), path), "line", path, split)
    elif format_ in TABLE_FORMATS:
        entries = _parse_records(_jsonl_records(lines, path), "line", path, split)
    elif split in (None, ALL_SPLITS):
        entries = _parse_text(lines)
    else:
        raise _no_splits_error(split, path)
    if not entries:
        raise ShardError("this file lists no shards; put one path on each line", path)
    return entries


def _reject_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(mapping := dict(pairs)) < len(pairs):
        raise ValueError("a JSON object in it has the same key twice; remove one of the two")
    return mapping


def _check_values(content: bytes, separators: bytes, path: str) -> None:
    """Raise if parsing a file could create so many objects that they would fill the memory."""
    if sum(map(content.count, separators)) > _MAX_VALUES:
        raise ShardError(
            f"this file has over the limit of {_MAX_VALUES:,} values for a list of shards or a "
            "pyshard-index.json; check that it is the right file, or divide it into several",
            path,
        )


def _lines(content: bytes, path: str) -> Iterator[str]:
    if max(map(content.count, b"\r\n")) > MAX_SHARDS:
        raise too_many_shards(path)
    text = io.TextIOWrapper(io.BytesIO(content), text_encoding(content))
    try:
        while line := text.readline(_MAX_LINE_CHARACTERS + 1):
            if len(line) > _MAX_LINE_CHARACTERS:
                raise ShardError(
                    f"a line is longer than the limit of {_MAX_LINE_CHARACTERS:,} characters; put "
                    "one shard on each line",
                    path,
                )
            yield line.replace("\x1a", "").removeprefix("\ufeff")
    except UnicodeError as error:
        cause = f"this list of shards cannot be decoded ({error}); save it as UTF-8"
        raise ShardError(cause, path) from None


def _parse_text(lines: Iterable[str]) -> list[Entry]:
    """Parse lines that each hold a shard, optionally followed by its number of samples."""
    entries: list[Entry] = []
    for line in map(str.strip, lines):
        if not line or line.startswith("#"):
            continue
        if found := _LINE_WITH_COUNT.fullmatch(line):
            entries.append((found[2], None if _PATTERN.search(found[2]) else int(found[3])))
        else:
            entries.append((re.sub(r"""^(["'])(.*)\1,?$""", r"\2", line), None))
    return entries


def _jsonl_records(lines: Iterable[str], path: str) -> Iterator[tuple[int, Mapping[str, Any]]]:
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        try:
            record = json.loads(line, object_pairs_hook=_reject_duplicates)
        except (ValueError, RecursionError) as error:
            raise ShardError(f"line {number} cannot be read as JSON: {error}", path) from None
        yield number, record if isinstance(record, dict) else {"path": record}


def _csv_records(lines: list[str], path: str) -> Iterator[tuple[int, Mapping[str, Any]]]:
    """Yield each row's line number and its cells by column. Titles above the header are skipped."""
    delimiter = max(",;\t|", key="".join(lines[:20]).count)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        stripped = ((reader.line_num, [cell.strip() for cell in row]) for row in reader)
        rows = (item for item in stripped if any(item[1]) and not item[1][0].startswith("# "))
        top = list(itertools.islice(rows, 20))
        above = list(itertools.takewhile(lambda item: not any(map(_is_tar, item[1])), top))
        named = (
            n for n, (_, row) in enumerate(above) if {*map(str.lower, row)} & {*_SHARD_COLUMNS}
        )
        start = next(named, 0) + bool(above)
        header = above[start - 1][1] if above else []
        for number, row in itertools.chain(top[start:], rows):
            record: dict[str, str] = {}
            for n, cell in enumerate(row):
                is_named = n < len(header) and header[n] and header[n] not in record
                record[header[n] if is_named else f"column {n + 1}"] = cell
            yield number, record
    except csv.Error as error:
        raise ShardError(f"line {reader.line_num} cannot be read as CSV: {error}", path) from None


def _parse_records(
    records: Iterable[tuple[int, Mapping[str, Any]]], noun: str, path: str, split: str | None
) -> list[Entry]:
    """Parse the rows of a table, each of which names a shard, and perhaps its count and split."""
    rows: list[tuple[str, Entry]] = []
    first_rows: dict[tuple[str, str], int] = {}
    column = ""
    for number, given in records:
        record = {name.lower(): value for name, value in given.items()}
        column = column or _shard_column(record, path)
        if not isinstance(name := record.get(column), str) or not name:
            cause = f"{noun} {number} has no shard's name under {column!r}; add it, or remove it"
            raise ShardError(cause, path)
        if column == "shard" and not _is_tar(name):
            name += ".tar"
        own_split = str(next((record[c] for c in _SPLIT_COLUMNS if record.get(c)), ""))
        if (first := first_rows.setdefault((own_split, name), number)) != number and noun == "line":
            raise ShardError(
                f"lines {first} and {number} name the same shard. List each shard once. If this is "
                "a table of samples, pass the tars as the shards, and read it with pyshard.Column",
                path,
            )
        count = next((record[key] for key in _COUNT_COLUMNS if key in record), None)
        count = None if count == "" or _PATTERN.search(name) else _count(name, count, path)
        rows.append((own_split, (name, count)))
    splits = list(dict.fromkeys(own_split for own_split, _ in rows))
    if not any(splits) and split not in (None, ALL_SPLITS):
        raise _no_splits_error(split, path)
    chosen = set(_choose_splits(splits, split, path) if rows else ())
    return [entry for own_split, entry in rows if own_split in chosen]


def _shard_column(record: Mapping[str, Any], path: str) -> str:
    """Return the column that names the shards, given a table's first row."""
    tars = [column for column, value in record.items() if _is_tar(value)]
    if len({record[column].partition("?")[0].rpartition("/")[2] for column in tars}) > 1:
        cause = f"the columns {tars} name different tars; keep only the one with the shards"
        raise ShardError(cause, path)
    usual = (column for column in _SHARD_COLUMNS if column in tars)
    if column := next(itertools.chain(usual, tars, {"shard"} & record.keys()), None):
        return column
    raise ShardError(
        f"this file does not list shards, because none of its columns {list(record)[:20]} holds "
        'the path of a tar. Put the paths under "shard". To read a table of metadata, pass the '
        "tars as the shards, and use pyshard.Column",
        path,
    )


def _is_tar(value: Any) -> bool:
    return isinstance(value, str) and bool(TAR_NAME.search(value.partition("?")[0]))


def _count(name: str, count: Any, path: str) -> int | None:
    if count is not None and not re.fullmatch(r"\d{1,18}(\.0*)?", str(count).strip()):
        cause = f"the sample count of {name!r} is {count!r:.60}, which is not a whole number"
        raise ShardError(cause, path)
    return None if count is None else int(float(count))


def _no_splits_error(split: str | None, path: str) -> ShardError:
    return ShardError(
        f"this list of shards has no splits such as train and val, so remove #{split} from the "
        "path that you pass",
        path,
    )


def parse_json_list(content: Any, path: str, split: str | None) -> list[Entry]:
    """Parse a list of paths, an object of paths and counts, or a timm, wids or Energon file."""
    is_table = isinstance(content, list) and all(isinstance(item, dict) for item in content)
    if is_table and content and any(map(_is_tar, content[0].values())):
        return _parse_records(enumerate(content, 1), "item", path, split)
    try:
        if isinstance(content, dict) and isinstance(content.get("splits"), dict):
            pairs: list[tuple[Any, Any]] = []
            for name in _choose_splits(list(content["splits"]), split, path):
                chosen = content["splits"][name]
                counts = chosen.get("shard_lengths") or [None] * len(chosen["filenames"])
                pairs += zip(chosen["filenames"], counts, strict=True)
        elif split not in (None, ALL_SPLITS):
            raise _no_splits_error(split, path)
        elif not isinstance(content, dict):
            pairs = _wids_pairs(content)
        elif content.keys() & {"shardlist", "datasets"}:
            pairs = _parse_wids(content, path)
        else:
            pairs = list(content.get("shard_counts", content).items())
    except (AttributeError, KeyError, TypeError, ValueError):
        raise ShardError(_NOT_A_SHARD_LIST, path) from None
    if not pairs or isinstance(content, str) or not all(isinstance(n, str) for n, _ in pairs):
        raise ShardError(_NOT_A_SHARD_LIST, path)
    return [(name, _count(name, count, path)) for name, count in pairs]


def _wids_pairs(items: Any) -> list[tuple[Any, Any]]:
    return [(i, None) if isinstance(i, str) else (i["url"], i.get("nsamples")) for i in items]


def _parse_wids(content: dict[str, Any], path: str) -> list[tuple[Any, Any]]:
    """Return the shards of a wids file, followed by those of its "datasets"."""
    pairs = _wids_pairs(content.get("shardlist", ()))
    beside = (os.path.join(os.path.dirname(path), name) for name, _ in pairs)
    # A downloaded copy keeps the original's "base", and wids reads the shards next to the copy.
    if content.get("base") and not any(map(os.path.lexists, beside)):
        pairs = _with_base(pairs, content["base"], path)
    for part in content.get("datasets", ()):
        if "source_url" in part or "datasets" in part:
            raise ShardError(
                'an entry of "datasets" has a "source_url" or its own "datasets", which pyshard '
                'does not follow. Replace the entry with the "shardlist" that it stands for, or '
                "remove it and pass its file along with this one, in a list",
                path,
            )
        pairs += _with_base(_wids_pairs(part["shardlist"]), part.get("base"), path)
    return pairs


def _with_base(pairs: list[tuple[Any, Any]], base: str | None, path: str) -> list[tuple[Any, Any]]:
    if not base:
        return pairs
    check_expansion([base] * len(pairs), path)
    return [(name if urls.is_url(name) else os.path.join(base, name), n) for name, n in pairs]


def _choose_splits(splits: list[str], wanted: str | None, path: str) -> list[str]:
    if wanted == ALL_SPLITS or (wanted is None and len(splits) == 1):
        return splits
    if wanted is None or wanted not in splits:
        file = path.rpartition("/")[2].partition("#")[0]
        cause = f"this file has the splits {splits}; name one after a #, as in {file}#NAME"
        raise ShardError(cause, path)
    return [wanted]
