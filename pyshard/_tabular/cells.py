"""Decides whether a CSV column holds numbers, booleans or text, and converts its cells.

`Column` and `pack` both use these rules, which docs/reference/tables.md describes.
"""

import contextlib
from collections.abc import Iterable
from typing import Any, NamedTuple

from pyshard._tabular.files import Chunk, pa, pc

_NULL_SPELLINGS = ["", "na", "n/a", "#n/a", "nan", "null", "none"]
_CELLS_TO_RECOGNISE_TEXT = 10_000

# These patterns are matched against cells in lower case.
_BOOLEAN = r"^(true|false)$"
_INTEGER = r"^[+-]?\d+$"
_EXPONENT = r"e(-\d+|\+?([0-2]?\d?\d|30[0-8]))"  # A larger one does not fit in a float.
_NUMBER = rf"^[+-]?(((0|[1-9]\d*)([.,]\d*)?|[.,]\d+)({_EXPONENT})?|inf)$"
_DIGITS_WITHOUT_LETTERS = r"^\PL*\pN\PL*$"
_DATE_TIME_OR_LIST = r"\d[-/:]\d|^\["
_IDENTIFIER = r"^(0\d+|\+\d{7,})$"  # Such as 007, or a telephone number.
_LONG_INTEGER = r"^[+-]?\d{16,}$"  # A float might round it.
_GROUPED_THOUSANDS = r"^[+-]?[1-9]\d{0,2}[.,]\d{3}$"
_VERSION = r"^\d{1,3}[.,][1-9]0?$"


class Doubt(NamedTuple):
    """The reason why a column that looks like numbers cannot safely be read as numbers."""

    file: str
    problem: str  # It quotes a cell, and says how to correct it.


class _Cell(NamedTuple):
    file: str
    text: str

    def __str__(self) -> str:
        return f"{self.text!r:.60}"


def infer_type(chunks: Iterable[Chunk]) -> tuple[Any, Doubt | None]:
    """Infer whether a CSV column holds booleans, integers, floats or text, as an Arrow type.

    Also returns a `Doubt` if the column looks like numbers but is ambiguous, as "1,234" is. The
    type is then text.
    """
    survey = _Survey()
    for chunk in chunks:
        survey.add(chunk)
        if survey.count >= _CELLS_TO_RECOGNISE_TEXT and survey.is_text():
            break
    if survey.is_text():
        return pa.large_string(), None
    if survey.booleans == survey.count:
        return pa.bool_(), None
    if doubt := survey.doubt():
        return pa.large_string(), doubt
    if "float" in survey.examples:
        return pa.float64(), None
    # Integers that need more than 64 bits are identifiers.
    return (*survey.integer_types, pa.large_string())[0], None


def convert_cells(cells: Any, kind: Any) -> Any:
    """Convert an Arrow array of CSV cells to the type that `infer_type` returned."""
    if kind == pa.large_string():
        return cells
    return pc.replace_substring(pc.utf8_ltrim(_normalize(cells), "+"), ",", ".").cast(kind)


class _Survey:
    """Records the kinds of value in a CSV column, such as floats, without keeping the column."""

    def __init__(self) -> None:
        self.count = self.booleans = self._like_numbers = 0  # Null cells are not counted.
        self.examples: dict[str, _Cell] = {}  # The first cell of each form.
        self.integer_types = [pa.int64(), pa.uint64()]  # Those that can hold every integer so far.
        self._versions: dict[str, str] = {}  # Maps each cell such as 1.1 or 1.10 to its file.

    def add(self, chunk: Chunk) -> None:
        cells = _normalize(chunk.array)
        written, cells = chunk.array.filter(cells.is_valid()), cells.drop_null()

        def matching(pattern: str) -> Any:
            return pc.match_substring_regex(cells, pattern)

        def record(form: str, mask: Any) -> None:
            if form not in self.examples and mask.true_count:
                self.examples[form] = _Cell(chunk.file, written.filter(mask)[0].as_py().strip())

        numbers, integers = matching(_NUMBER), matching(_INTEGER)
        commas = pc.match_substring(cells, ",")
        others = cells.filter(pc.invert(numbers))
        self.count += len(cells)
        self.booleans += pc.match_substring_regex(others, _BOOLEAN).true_count
        self._like_numbers += numbers.true_count
        self._like_numbers += pc.and_not(
            pc.match_substring_regex(others, _DIGITS_WITHOUT_LETTERS),
            pc.match_substring_regex(others, _DATE_TIME_OR_LIST),
        ).true_count
        record("identifier", matching(_IDENTIFIER))
        record("long integer", matching(_LONG_INTEGER))
        record("float", pc.invert(integers))
        record("not a number", pc.invert(numbers))
        if chunk.delimiter == ",":
            record("not a number", commas)
        else:
            dots, grouped = pc.match_substring(cells, "."), matching(_GROUPED_THOUSANDS)
            for mark, marked in (("comma", commas), ("dot", dots)):
                record(mark, marked)
                record(f"decimal {mark}", pc.and_not(marked, grouped))
                # Semicolons are the delimiter in the countries that write a thousand as 1.000.
                if mark == "comma" or chunk.delimiter == ";":
                    record(f"thousands {mark}", pc.and_(marked, grouped))
        for version in cells.filter(matching(_VERSION)).unique().to_pylist():
            self._versions.setdefault(version, chunk.file)
        if "float" not in self.examples:
            self.integer_types = [kind for kind in self.integer_types if _fits(cells, kind)]

    def is_text(self) -> bool:
        """Return True if the CSV cells seen so far are text, and not numbers or booleans."""
        if self.booleans == self.count > 0:
            return False
        return "identifier" in self.examples or 2 * self._like_numbers <= self.count

    def doubt(self) -> Doubt | None:
        example = self.examples.get
        if cell := example("not a number"):
            return Doubt(cell.file, f"{cell} is not a plain number. Correct or empty such cells")
        if (cell := example("comma")) and (other := example("dot")):
            return Doubt(
                cell.file,
                f"{cell} has a comma and {other} has a dot. Use one decimal mark in all cells, and "
                "no thousands separators",
            )
        for mark in ("comma", "dot"):
            if (cell := example(f"thousands {mark}")) and not example(f"decimal {mark}"):
                whole = cell.text.replace(",", "").replace(".", "")
                return Doubt(
                    cell.file,
                    f"the {mark} in {cell} could be a thousands separator or a decimal mark. Write "
                    f"such cells as {whole} or as {cell.text}0",
                )
        if (cell := example("long integer")) and (other := example("float")):
            return Doubt(
                cell.file,
                f"{other} makes it a column of floats, which could round {cell}. Write all cells "
                "as integers, or all as floats",
            )
        for version, file in self._versions.items():
            if f"{version}0" in self._versions:
                return Doubt(
                    file,
                    f"'{version}' and '{version}0' would become the same number, although they "
                    "could be different versions or codes. Write equal numbers in the same way",
                )
        return None


def _normalize(cells: Any) -> Any:
    """Strip CSV cells of whitespace, put them in lower case, and replace those like NA by null."""
    cells = pc.ascii_lower(pc.utf8_trim_whitespace(cells))
    return pc.if_else(pc.is_in(cells, pa.array(_NULL_SPELLINGS, cells.type)), None, cells)


def _fits(integers: Any, kind: Any) -> bool:
    with contextlib.suppress(pa.ArrowInvalid):
        pc.utf8_ltrim(integers, "+").cast(kind)
        return True
    return False
