"""The table that a Hugging Face image folder keeps beside its images."""

import csv
import io
import json
import math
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
# A leading zero or a plus sign marks an identifier, such as 007 or a telephone number.
_IDENTIFIER = re.compile(r"[0+]\d+")
_NUMBER = re.compile(r"-?(?:(?:0|[1-9]\d*)(?:\.\d+)?|\.\d+)(?:e[+-]?\d{1,3})?", re.ASCII)
_THOUSANDS = re.compile(r"-?[1-9]\d{0,2}[.,]\d{3}")
# Measurements often mix 1 with 1.0, or 0 with -0. No identifiers differ only in that way.
_REDUNDANT = re.compile(r"^-(?=0(?:[.,]0+)?$)|[.,]0+$")
_NO_VALUE = {"", "na", "n/a", "#n/a", "nan", "null", "none"}
_TRUTH = {"true": True, "false": False}


class Row(NamedTuple):
    caption: str | None
    rest: str | None  # The other columns, as JSON.


def rows_of(path: Path) -> dict[str, Row] | None:
    """By the image's path from the table's folder. None if it has no column `file_name`."""
    try:
        records = list(_records(path))
    except (ValueError, csv.Error) as error:
        raise ValueError(f"{path} cannot be read ({error}); fix it, or move it away") from error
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
    if path.suffix.lower() == ".parquet":
        require_pyarrow()
        import pyarrow.parquet

        yield from pyarrow.parquet.read_table(path).to_pylist()
        return
    content = path.read_bytes()
    text = content.decode(json.detect_encoding(content))
    if path.suffix.lower() == ".csv":
        yield from _records_of_csv(text, path)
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


def _records_of_csv(text: str, path: Path) -> Iterable[dict[str, Any]]:
    """A spreadsheet may have put a title above the header."""
    if not (header := _HEADER.search(text)):
        return
    delimiter = max(",;\t|", key=header[0].count)
    table = io.StringIO(text[header.start() :], newline="")
    lines = csv.reader(table, delimiter=delimiter, skipinitialspace=True, strict=True)
    names, *rows = (cells for cells in lines if any(map(str.strip, cells)))
    names = [_OWN_NAMES.get(re.sub(r"[\s_]", "", name.lower()), name.strip()) for name in names]
    records: list[dict[str, Any]] = []
    for number, cells in enumerate(rows, 1):
        if any(cells[len(names) :]):
            raise ValueError(f"row {number} has more cells than the header; quote its text")
        records.append({name: cell for name, cell in zip(names, cells, strict=False) if name})
    for name in sorted(set(names) - {"", *_OWN_NAMES.values()}):
        having = [record for record in records if name in record]
        values = _typed([record[name] for record in having], delimiter, f"{path}: column {name!r}")
        for record, value in zip(having, values, strict=True):
            record[name] = value
    yield from records


def _typed(cells: list[str], delimiter: str, column: str) -> list[Any]:
    """A column as numbers or booleans, if every cell that has a value is one. Otherwise as text."""
    trimmed = [cell.strip().lower() for cell in cells]
    present = [cell for cell in trimmed if cell not in _NO_VALUE]
    if not present or any(map(_IDENTIFIER.fullmatch, present)):
        return cells
    if _TRUTH.keys() >= set(present):
        return [_TRUTH.get(cell) for cell in trimmed]

    # Files that use semicolons as the delimiter may use a decimal comma.
    fractions = [cell for cell in present if "," in cell or "." in cell] if delimiter == ";" else []
    decimal_mark = "," if fractions and not any("." in cell for cell in fractions) else "."
    numbers = {cell: _number(cell.replace(decimal_mark, ".")) for cell in present}
    if fractions and all(map(_THOUSANDS.fullmatch, fractions)):
        problem = f"{fractions[0]!r} could be a fraction or a number over a thousand"
    elif not (others := [cell for cell in present if numbers[cell] is None]):
        values = [numbers.get(cell) for cell in trimmed]
        if not (pair := _indistinguishable(cells, values)):
            return values
        problem = f"{pair[0]!r:.60} and {pair[1]!r:.60} would become the same number"
    elif 2 * len(others) < len(present):
        problem = f"{others[0]!r:.60} is not a plain number"
    else:
        return cells
    warn(f"{column} is stored as text, because {problem}. To get numbers, correct such cells")
    return cells


def _indistinguishable(cells: list[str], values: list[Any]) -> tuple[str, str] | None:
    """Two cells that may be different identifiers but have one value, such as 1.1 and 1.10."""
    first_cells: dict[Any, str] = {}
    for cell, value in zip(map(str.strip, cells), values, strict=True):
        first = first_cells.setdefault(value, cell)
        if value is not None and _REDUNDANT.sub("", first) != _REDUNDANT.sub("", cell):
            return first, cell
    return None


def _number(text: str) -> int | float | None:
    if not _NUMBER.fullmatch(text) or not math.isfinite(float(text)):
        return None
    return int(text) if text.lstrip("-").isdigit() else float(text)
