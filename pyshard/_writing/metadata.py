"""The table that a Hugging Face image folder keeps beside its images."""

import csv
import io
import json
import posixpath
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from pyshard._base.errors import warn
from pyshard._storage.tables.source import require_pyarrow

NAMES = "metadata.jsonl", "metadata.csv", "metadata.parquet"
_CAPTIONS = "text", "caption", "prompt"
_OWN_NAMES = {name.replace("_", ""): name for name in ("file_name", *_CAPTIONS)}
_HEADER = re.compile(r"[^\r\n]*\bfile[ _]?name\b[^\r\n]*", re.IGNORECASE)


class Row(NamedTuple):
    caption: str | None
    rest: str | None  # The other columns, as JSON.


def rows_of(path: Path) -> dict[str, Row] | None:
    """By the image's path from the table's folder. None if it has no column `file_name`."""
    try:
        records = list(_records(path))
    except (ValueError, csv.Error) as error:
        raise ValueError(f"{path} cannot be read ({error}); mend it, or move it away") from error
    if not any("file_name" in record for record in records):
        warn(f"{path} is not used, because it has no rows with a file_name")
        return None
    rows = {}
    for number, record in enumerate(records, 1):
        if not isinstance(name := record.pop("file_name", None), str) or not name.strip():
            raise ValueError(f"{path}: row {number} has no file_name; give it one, or delete it")
        if (name := posixpath.normpath(name.strip().replace("\\", "/"))) in rows:
            raise ValueError(f"{path}: {name!r} has two rows; keep one, or join them")
        column = next((c for c in _CAPTIONS if isinstance(record.get(c), str)), None)
        caption = column and record.pop(column)
        rows[name] = Row(caption, json.dumps(record, default=str) if record else None)
    return rows


def _records(path: Path) -> Iterable[dict[str, Any]]:
    if path.suffix.lower() == ".parquet":
        require_pyarrow()
        import pyarrow.parquet

        yield from pyarrow.parquet.read_table(path).to_pylist()
        return
    content = path.read_bytes()
    text = content.decode(json.detect_encoding(content))
    if path.suffix.lower() == ".csv":
        yield from _records_of_csv(text)
        return
    for number, line in enumerate(io.StringIO(text, newline=None), 1):
        try:
            record = json.loads(line) if line.strip() else None
        except ValueError as error:
            raise ValueError(f"line {number}: {error}") from None
        if isinstance(record, dict):
            yield record
        elif line.strip():
            raise ValueError(f"line {number} is not a JSON object")


def _records_of_csv(text: str) -> Iterable[dict[str, Any]]:
    """A spreadsheet may have put a title above the header."""
    if not (header := _HEADER.search(text)):
        return
    delimiter = max(",;\t", key=header[0].count)
    table = io.StringIO(text[header.start() :], newline="")
    lines = csv.reader(table, delimiter=delimiter, skipinitialspace=True, strict=True)
    names, *rows = (cells for cells in lines if any(map(str.strip, cells)))
    names = [_OWN_NAMES.get(re.sub(r"[\s_]", "", name.lower()), name.strip()) for name in names]
    for number, cells in enumerate(rows, 1):
        if any(cells[len(names) :]):
            raise ValueError(f"row {number} has more cells than the header; quote its text")
        yield {name: cell for name, cell in zip(names, cells, strict=False) if name}
