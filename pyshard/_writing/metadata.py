"""Turns the rows of a Hugging Face image folder's metadata table into captions and JSON."""

import json
import math
import posixpath
import re
from pathlib import Path
from typing import Any, NamedTuple

from pyshard._base.errors import warn
from pyshard._storage.tables import require_pyarrow

NAMES = "metadata.jsonl", "metadata.csv", "metadata.parquet"
_CAPTIONS = "text", "caption", "prompt"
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
    """The rows, by image path relative to the table. None if there is no column `file_name`."""
    require_pyarrow(f"{path} cannot be read", ValueError)
    from pyshard._storage.tables.formats import TableFile, read_rows

    file = TableFile(str(path), str(path), path.suffix[1:].lower())
    records, delimiter = read_rows(file, "file_name", _CAPTIONS)
    if not any("file_name" in record for record in records):
        return None
    if delimiter:
        for name in sorted(set().union(*records) - {"file_name", *_CAPTIONS}):
            having = [record for record in records if name in record]
            cells = [record[name] for record in having]
            values = _parse_cells(cells, delimiter, f"{path}: column {name!r}")
            for record, value in zip(having, values, strict=True):
                record[name] = value
    rows = {}
    for number, record in enumerate(records, 1):
        if not isinstance(image := record.pop("file_name", None), str) or not image.strip():
            raise ValueError(f"{path}: row {number} has no file_name; give it one, or delete it")
        if (name := posixpath.normpath(image.strip().replace("\\", "/"))) in rows:
            raise ValueError(f"{path}: {name!r} has two rows; keep one, or join them")
        column = next((c for c in _CAPTIONS if isinstance(record.get(c), str)), None)
        caption = column and record.pop(column)
        rows[name] = Row(caption, json.dumps(record, default=str) if record else None)
    return rows


def _parse_cells(cells: list[str], delimiter: str, column: str) -> list[Any]:
    """Convert CSV cells to JSON numbers or booleans, if every cell that has a value is one."""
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
