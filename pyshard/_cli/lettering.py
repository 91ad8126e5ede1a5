"""Wraps and draws text."""

import unicodedata
from typing import Any

import PIL.ImageDraw
import PIL.ImageFont
from PIL.ImageFont import FreeTypeFont

LINE_HEIGHT = 17
_SIZE = 13
_ELLIPSIS = "\N{HORIZONTAL ELLIPSIS}"
_NO_CHARACTER = "\U0010ffff"


class Lettering:
    """`lacking` has the characters that were drawn as boxes."""

    def __init__(self, font: str | None) -> None:
        self.lacking: set[str] = set()
        try:
            self._font: Any = PIL.ImageFont.truetype(font or "DejaVuSans.ttf", _SIZE)
        except OSError as error:
            if font:
                raise ValueError(
                    f"{font} is not a font; give --font a .ttf or .otf file"
                ) from error
            self._font = PIL.ImageFont.load_default(_SIZE)

    def width(self, text: str) -> float:
        return float(self._font.getlength(text))

    def wrap(self, text: str, width: float, most: int) -> list[str]:
        """Lines that fit, broken at spaces where there are any. A cut is marked."""
        longest = int(width)  # In characters, so that a huge caption is never measured.
        lines: list[str] = []
        for paragraph in text.splitlines():
            rest = _clean(" ".join(paragraph.split())[: longest * (most + 1)])
            while rest:
                if len(lines) == most:
                    last = lines.pop()
                    end = self._fitting(last, width - self.width(_ELLIPSIS))
                    return [*lines, last[:end].rstrip() + _ELLIPSIS]
                end = self._fitting(rest[:longest], width)
                if end < len(rest) and (space := rest.rfind(" ", 0, end + 1)) > end // 3:
                    end = space
                lines.append(rest[:end])
                rest = rest[end:].lstrip()
        return lines

    def end_of(self, text: str, width: float) -> str:
        """As much as fits on one line, from the end, which is where keys differ."""
        text = _clean(text[-int(width) :])
        if self.width(text) <= width:
            return text
        return _ELLIPSIS + text[-self._fitting(text[::-1], width - self.width(_ELLIPSIS)) :]

    def draw(
        self, draw: PIL.ImageDraw.ImageDraw, left: float, top: int, lines: list[str], ink: str
    ) -> None:
        for number, line in enumerate(lines):
            draw.text(
                (left, top + number * LINE_HEIGHT + _SIZE), line, ink, self._font, anchor="ls"
            )
            self.lacking.update(c for c in line if not _has(self._font, c))

    def _fitting(self, text: str, width: float) -> int:
        """How many characters fit; at least one."""
        low, high = 1, len(text)
        while low < high:
            middle = (low + high + 1) // 2
            low, high = (middle, high) if self.width(text[:middle]) <= width else (low, middle - 1)
        return low


def _clean(text: str) -> str:
    text = unicodedata.normalize("NFC", text)
    return "".join("\ufffd" if unicodedata.category(c) in ("Cc", "Cs") else c for c in text)


def _has(font: FreeTypeFont, character: str) -> bool:
    if character.isascii():
        return True
    glyph, box = font.getmask(character), font.getmask(_NO_CHARACTER)
    return glyph.size != box.size or bytes(glyph) != bytes(box)
