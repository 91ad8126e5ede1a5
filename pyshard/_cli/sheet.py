"""Lays out and draws a contact sheet."""

import io
import math
from dataclasses import dataclass

import numpy as np
import PIL.Image
import PIL.ImageDraw
from numpy.typing import NDArray

from pyshard._base.errors import warn
from pyshard._cli.lettering import LINE_HEIGHT, Lettering

_GAP = 12
_INSET = 8
_NARROWEST = 160  # Small pictures still need room for their captions.
_CAPTION_LINES = 4
_PAPER, _MAT, _INK, _FAINT = "#ffffff", "#eeeeee", "#1a1a1a", "#707070"
_ERROR_MAT, _ERROR_INK = "#fdecea", "#b3261e"


@dataclass
class Tile:
    shard: str
    key: str
    picture: PIL.Image.Image | None = None
    resolution: str = ""
    caption: str | None = None
    error: str | None = None


def fitted(picture: PIL.Image.Image, side: int) -> PIL.Image.Image:
    """With its long side that long. The pixels of a tiny one stay visible."""
    scale = side / max(picture.size)
    size = max(round(picture.width * scale), 1), max(round(picture.height * scale), 1)
    resampling = PIL.Image.Resampling
    return picture.resize(size, resampling.NEAREST if scale >= 4 else resampling.LANCZOS)


def with_mask(picture: PIL.Image.Image, values: NDArray[np.float64]) -> PIL.Image.Image:
    """Each value but 0 gets a hue, which is the same in every picture. Neighbours are far apart."""
    values = np.nan_to_num(values, posinf=0, neginf=0)
    full = np.full(values.shape, 255, np.uint8)
    hues = (values * 0.618034 % 1 * 255).astype(np.uint8)
    colours = PIL.Image.merge("HSV", [PIL.Image.fromarray(band) for band in (hues, full, full)])
    cover = PIL.Image.fromarray((values != 0) * np.uint8(128))
    return PIL.Image.composite(colours.convert("RGB"), picture, cover)


def draw_sheet(tiles: list[Tile], side: int, font: str | None) -> bytes:
    """A PNG. Each row is as high as its longest caption needs."""
    lettering = Lettering(font)
    width = max(side, _NARROWEST)
    columns = min(len(tiles), math.ceil(math.sqrt(len(tiles) * 1.5)))
    drawn = [_draw_tile(tile, width, side, lettering) for tile in tiles]
    rows = [drawn[first : first + columns] for first in range(0, len(drawn), columns)]
    heights = [max(tile.height for tile in row) + _GAP for row in rows]
    sheet = PIL.Image.new("RGB", (columns * (width + _GAP) + _GAP, sum(heights) + _GAP), _PAPER)
    for number, row in enumerate(rows):
        for column, tile in enumerate(row):
            sheet.paste(tile, (_GAP + column * (width + _GAP), _GAP + sum(heights[:number])))
    if lettering.lacking:
        warn(
            f"the font lacks some characters, as {''.join(sorted(lettering.lacking)[:5])!r}, and "
            "draws boxes; give --font one that has them, or read the captions with --json"
        )
    content = io.BytesIO()
    sheet.save(content, "PNG", compress_level=3)
    return content.getvalue()


def _draw_tile(tile: Tile, width: int, side: int, lettering: Lettering) -> PIL.Image.Image:
    # Beside a good picture, an error is the caption's, and takes its place.
    text, ink = (tile.error, _ERROR_INK) if tile.error and tile.picture else (tile.caption, _INK)
    lines = lettering.wrap(text or "", width, _CAPTION_LINES)
    image = PIL.Image.new("RGB", (width, side + 4 + (1 + len(lines)) * LINE_HEIGHT), _PAPER)
    draw = PIL.ImageDraw.Draw(image)
    draw.rectangle((0, 0, width, side - 1), _MAT if tile.picture else _ERROR_MAT)
    if picture := tile.picture:
        image.paste(picture, ((width - picture.width) // 2, (side - picture.height) // 2))
    else:
        room = (side - 2 * _INSET) // LINE_HEIGHT
        error = lettering.wrap(tile.error or "", width - 2 * _INSET, room)
        lettering.draw(draw, _INSET, _INSET, error, _ERROR_INK)

    taken = lettering.width(tile.resolution)
    key = lettering.end_of(tile.key, width - taken - _INSET)
    lettering.draw(draw, 0, side + 3, [key], _FAINT)
    lettering.draw(draw, width - taken, side + 3, [tile.resolution], _FAINT)
    lettering.draw(draw, 0, side + 3 + LINE_HEIGHT, lines, ink)
    return image
