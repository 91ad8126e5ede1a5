"""What the text in the cells of a CSV or TSV stands for."""

from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

_NO_NUMBER = ["", "NA", "N/A", "n/a", "#N/A", "null", "NULL", "None"]
_WHOLE = r"^[+-]?\d+$"
_NUMBER = r"(?i)^[+-]?((\d+\.?\d*|\.\d+)(e[+-]?\d+)?|nan|inf)$"
_NUMBER_IN_ANY_FORM = r"^\PL*\pN\PL*$"
_DATE_OR_TIME = r"\d[-/:]\d"


def typed(cells: Any, delimiter: str) -> Any:
    """As numbers or truth values, if all are. Digits like 007 are a name, and stay text."""
    trimmed = _trimmed(cells)
    if trimmed.null_count == len(cells):
        return trimmed
    if _any(trimmed, r"^0\d+$"):
        return cells
    if delimiter == ";" and not _any(
        trimmed, r"\."
    ):  # Where that parts cells, decimals have commas.
        trimmed = pc.replace_substring(trimmed, ",", ".")
    if _any(trimmed, r"^[+-]?\d{16,}$"):  # A float might round it.
        trimmed = pc.if_else(pc.equal(pc.utf8_lower(trimmed), "nan"), None, trimmed)
        if not pc.all(pc.match_substring_regex(trimmed, _WHOLE)).as_py():
            return cells
    is_whole = pc.all(pc.match_substring_regex(trimmed, _WHOLE)).as_py()
    for kind in (pa.int64(), pa.uint64()) if is_whole else (pa.float64(), pa.bool_()):
        try:
            return (pc.utf8_ltrim(trimmed, "+") if is_whole else trimmed).cast(kind)
        except pa.ArrowInvalid:
            continue
    return cells


def odd_one(cells: Any) -> str:
    """A cell that is no number, where most look like numbers. Otherwise it is empty."""
    cells = _trimmed(cells).drop_null()
    are_numbers = pc.match_substring_regex(cells, _NUMBER)
    look_so = pc.or_(are_numbers, pc.match_substring_regex(cells, _NUMBER_IN_ANY_FORM))
    look_so = pc.and_not(look_so, pc.match_substring_regex(cells, _DATE_OR_TIME))
    odd = cells.filter(pc.invert(are_numbers))
    return str(odd[0].as_py()) if len(odd) and 2 * pc.sum(look_so).as_py() > len(cells) else ""


def _trimmed(cells: Any) -> Any:
    trimmed = pc.utf8_trim_whitespace(cells)
    return pc.if_else(pc.is_in(trimmed, pa.array(_NO_NUMBER, cells.type)), None, trimmed)


def _any(cells: Any, pattern: str) -> bool:
    return bool(pc.any(pc.match_substring_regex(cells, pattern)).as_py())
