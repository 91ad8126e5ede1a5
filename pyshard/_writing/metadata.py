"""The table that a Hugging Face image folder keeps beside its images."""

import csv
import io
import json
import posixpath
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from pyshard._storage.tables.source import require_pyarrow

NAMES = "metadata.jsonl", "metadata.csv", "metadata.parquet"
_CAPTIONS = "text", "caption", "prompt"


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
    if path.suffix == ".parquet":
        require_pyarrow()
        import pyarrow.parquet

        yield from pyarrow.parquet.read_table(path).to_pylist()
        return
    content = path.read_bytes()
    text = content.decode(json.detect_encoding(content))
    if path.suffix == ".csv":
        header = text.lstrip().partition("\n")[0]
        lines = csv.reader(
            io.StringIO(text, newline=""), delimiter=max(",;\t", key=header.count), strict=True
        )
        names, *others = [cells for cells in lines if any(map(str.strip, cells))] or [[]]
        names = [
            name.strip().lower()
            if name.strip().lower() in ("file_name", *_CAPTIONS)
            else name.strip()
            for name in names
        ]
        for number, cells in enumerate(others, 1):
            if any(cells[len(names) :]):
                raise ValueError(f"row {number} has more cells than the header; quote its text")
            yield {name: cell for name, cell in zip(names, cells, strict=False) if name}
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
