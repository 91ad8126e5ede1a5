"""Wraps and draws text in any script, with the fonts that the system has."""

import contextlib
import itertools
import os
import subprocess
import unicodedata
from collections.abc import Iterator

import PIL.ImageDraw
import PIL.ImageFont
from PIL.ImageFont import FreeTypeFont

LINE_HEIGHT = 17
_SIZE = 13
_ELLIPSIS = "\N{HORIZONTAL ELLIPSIS}"
_NO_CHARACTER = "\U0010ffff"
_FONTS = ("DejaVuSans.ttf", "NotoSans-Regular.ttf", "Arial Unicode.ttf", "Arial.ttf")


class Lettering:
    """Each character is drawn in the first font that has it. `lacking` lists those in none."""

    def __init__(self) -> None:
        self.lacking: list[str] = []
        self._fonts = [font for font in map(_load, _FONTS) if font] or [_built_in()]
        self._chosen: dict[str, FreeTypeFont] = {}
        self._searched: set[int] = set()

    def width(self, text: str) -> float:
        return sum(font.getlength(run) for font, run in self._runs(text))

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
            x, baseline = left, top + number * LINE_HEIGHT + _SIZE
            for font, run in self._runs(line):
                draw.text((x, baseline), run, ink, font, anchor="ls")
                x += font.getlength(run)

    def _fitting(self, text: str, width: float) -> int:
        """How many characters fit; at least one."""
        low, high = 1, len(text)
        while low < high:
            middle = (low + high + 1) // 2
            low, high = (middle, high) if self.width(text[:middle]) <= width else (low, middle - 1)
        return low

    def _runs(self, text: str) -> Iterator[tuple[FreeTypeFont, str]]:
        # A space stays in its run, which keeps right-to-left words in order.
        fonts: list[FreeTypeFont] = []
        for character in text:
            fonts.append(fonts[-1] if character == " " and fonts else self._font_for(character))
        for font, run in itertools.groupby(zip(fonts, text, strict=True), lambda pair: pair[0]):
            yield font, "".join(character for _, character in run)

    def _font_for(self, character: str) -> FreeTypeFont:
        if character not in self._chosen:
            font = next((font for font in self._fonts if _has(font, character)), None)
            if not (font := font or self._search(character)):
                self.lacking.append(character)
            self._chosen[character] = font or self._fonts[0]
        return self._chosen[character]

    def _search(self, character: str) -> FreeTypeFont | None:
        """Ask fontconfig, but not again about a block of characters for which it had nothing."""
        if (block := ord(character) >> 7) in self._searched:
            return None
        with contextlib.suppress(OSError, subprocess.SubprocessError):
            command = ["fc-list", "--format=%{file}\n", f":charset={ord(character):x}"]
            listed = subprocess.run(command, capture_output=True, timeout=10).stdout
            paths = sorted(os.fsdecode(listed).splitlines(), key=lambda p: ("Regular" not in p, p))
            for font in map(_load, paths):
                if font and _has(font, character):
                    self._fonts.append(font)
                    return font
        self._searched.add(block)
        return None


def _clean(text: str) -> str:
    text = unicodedata.normalize("NFC", text)
    return "".join("\ufffd" if unicodedata.category(c) in ("Cc", "Cs") else c for c in text)


def _has(font: FreeTypeFont, character: str) -> bool:
    if character.isascii():
        return True
    glyph, box = font.getmask(character), font.getmask(_NO_CHARACTER)
    return glyph.size != box.size or bytes(glyph) != bytes(box)


def _load(name: str) -> FreeTypeFont | None:
    try:
        return PIL.ImageFont.truetype(name, _SIZE)
    except (OSError, ImportError):
        return None


def _built_in() -> FreeTypeFont:
    with contextlib.suppress(TypeError, ImportError):  # It takes a size from Pillow 10.1 on.
        if isinstance(font := PIL.ImageFont.load_default(_SIZE), FreeTypeFont):
            return font
    raise OSError("there is no font for captions; install the DejaVu fonts, or upgrade Pillow")
