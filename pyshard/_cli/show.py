"""Draw a grid of sample images, with their captions or labels, into a PNG file."""

import argparse
import contextlib
import io
import json
import math
import os
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import PIL.Image
import PIL.ImageDraw
import PIL.ImageFont
from numpy.typing import NDArray

import pyshard
from pyshard import _core
from pyshard._base.errors import ShardError, printable, warn
from pyshard._base.formats import as_utf8
from pyshard._base.progress import Progress
from pyshard._cli.common import (
    add_image,
    add_seed,
    caption_fields,
    find_field,
    format_count,
    image_fields,
    integer_between,
    local_path,
    open_dataset,
    open_index,
    random_samples,
)
from pyshard._engine.reading import Member, read_members
from pyshard._index.keys import index_chunks, key_set, keys_of
from pyshard._index.shard_index import ShardIndex
from pyshard._storage.cache import write_atomically
from pyshard._writing.classes import CLASSES_NAME, read_classes_file

EXAMPLES = """examples:
  pyshard show laion                             24 random samples, into samples.png
  pyshard show laion --crop --out crops.png      the same samples after the training crop
  pyshard show laion --key 000012345 --key 000067890 --out two.png
  pyshard show scenes --mask png --crop          each class of the mask in a different colour
  pyshard show laion --image depth.png --caption json --force

A bad sample shows its error in its tile, and makes the exit status 1.
"""

_MAX_TILES = 400

_GAP = 12
_PADDING = 8
_MIN_TILE_WIDTH = 160  # Small pictures still need room for their captions.
_CAPTION_LINES = 4
_BACKGROUND, _TILE_FILL, _ERROR_FILL = "#ffffff", "#eeeeee", "#fdecea"
_TEXT, _FAINT_TEXT, _ERROR_TEXT = "#1a1a1a", "#707070", "#b3261e"
_LINE_HEIGHT = 17
_FONT_SIZE = 13
_ELLIPSIS = "\N{HORIZONTAL ELLIPSIS}"
_NO_CHARACTER = "\U0010ffff"


@dataclass
class _Tile:
    shard: str
    key: str
    picture: PIL.Image.Image | None = None
    resolution: str = ""
    caption: str | None = None
    error: str | None = None


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--out", type=_png_path, default="samples.png", metavar="FILE", help="default: samples.png"
    )
    parser.add_argument("--force", action="store_true", help="overwrite the output file")
    choice = parser.add_mutually_exclusive_group()
    choice.add_argument(
        "--samples",
        type=integer_between(1, _MAX_TILES),
        default=24,
        metavar="N",
        help="the number of random samples to show (default: 24)",
    )
    choice.add_argument(
        "--key", action="append", help="show the sample with this key; may be repeated"
    )
    add_seed(parser, "choosing the samples and their crops")
    parser.add_argument("--crop", action="store_true", help="apply a random training crop and flip")
    parser.add_argument(
        "--size",
        type=integer_between(64, 512),
        default=224,
        metavar="PIXELS",
        help="the length of each picture's longer side (default: 224)",
    )
    add_image(parser)
    parser.add_argument("--mask", metavar="FIELD", help="draw this field's classes over the image")
    parser.add_argument(
        "--caption",
        metavar="FIELD",
        help="the field to print under each picture (default: cls and txt)",
    )
    parser.add_argument("--font", metavar="FILE", help="a TrueType font for the captions")


def run(options: argparse.Namespace) -> int:
    _check_out(options)
    index = open_index(options)
    options.mask = options.mask and find_field(index, "--mask", options.mask)
    images = image_fields(index, options.image, exclude=options.mask)
    if options.caption is None:
        captions = caption_fields(index)
    else:
        captions = [find_field(index, "--caption", options.caption)]
    if options.key:
        samples = _find_keys(index, options.key)
    else:
        samples = random_samples(index.size, options.samples, options.seed)

    tiles = list(_tiles(index, samples, images, captions, options))
    content = _draw_sheet(tiles, options.size, options.font)
    _check_out(options)
    write_atomically(options.out, content)

    bad = [tile for tile in tiles if tile.error]
    path = os.path.abspath(options.out)
    if options.json:
        listed = [
            {"shard": tile.shard, "key": tile.key, "caption": tile.caption, "cause": tile.error}
            for tile in tiles
        ]
        print(json.dumps({"out": path, "tiles": listed}, indent=1))
    else:
        for tile in bad:
            print(printable(f"bad sample: {ShardError(str(tile.error), tile.shard, tile.key)}"))
        print(f"{format_count(len(tiles), 'sample')}: {printable(path)}")
    return 1 if bad else 0


def _png_path(text: str) -> Path:
    if not text.lower().endswith(".png"):
        raise argparse.ArgumentTypeError(f"must end in .png, not {text!r}")
    return local_path(text)


def _check_out(options: argparse.Namespace) -> None:
    if options.out.is_dir():
        raise ValueError(f"{options.out} is a folder. Set --out to the name of a file")
    if os.path.lexists(options.out) and not options.force:
        raise ValueError(f"{options.out} already exists. Pass --force, or set --out to a new file")


def _find_keys(index: ShardIndex, keys: list[str]) -> NDArray[np.int64]:
    """Return the indices of all samples that have one of `keys`, in the order of `keys`."""
    found: dict[str, list[int]] = {as_utf8(key): [] for key in keys}
    wanted, _ = key_set(found)
    for chunk in index_chunks(index.size):
        numbers = wanted.find(*keys_of(index.native, chunk))
        for sample, number in zip(chunk[numbers >= 0], numbers[numbers >= 0], strict=True):
            found[wanted.key(number)].append(sample)
    if missing := [key for key, samples in found.items() if not samples]:
        examples = index.native.keys(np.arange(min(3, index.size)))
        raise ShardError(
            f"no sample has the key {missing[0]!r}. Pass --key a key like these: {examples}"
        )
    chosen = [sample for samples in found.values() for sample in samples]
    if len(chosen) > _MAX_TILES:
        warn(f"{len(chosen):,} samples have the given keys. Only {_MAX_TILES} are shown")
    return np.array(chosen[:_MAX_TILES])


def _tiles(
    index: ShardIndex,
    samples: NDArray[np.int64],
    images: list[str],
    captions: list[str],
    options: argparse.Namespace,
) -> Iterator[_Tile]:
    """Yield the picture, caption and any error of each sample, for one tile of the grid.

    The images are loaded through a dataset, so that they look and fail as they would in training.
    """
    import torch

    from pyshard.transforms._images import from_pixels

    T = pyshard.transforms
    steps = [T.RandomResizedCrop(options.size), T.RandomHorizontalFlip()] if options.crop else None
    image = pyshard.Image(images, transform=steps, default=None)
    mask = options.mask and pyshard.Mask([options.mask], follow=0, dtype=torch.double, default=None)
    dataset = open_dataset(options, (image, pyshard.Geometry(0), *filter(None, [mask])))
    texts = list(read_members(index, samples, captions, options.threads)) if captions else []

    with (
        Progress("Decoding", len(samples), " samples", options.show) as progress,
        torch.random.fork_rng(devices=[]),
    ):
        torch.default_generator.manual_seed(options.seed)
        for number, sample in enumerate(samples.tolist()):
            location = index.error(sample, "")
            tile = _Tile(str(location.shard), str(location.key))
            try:
                if texts:
                    tile.caption = _caption(captions, texts[number], tile.shard)
            except ShardError as error:
                tile.error = error.cause
            try:
                pixels, geometry, *classes = dataset[sample]
                if pixels is None:
                    raise ShardError(
                        "the sample has no file with the extension "
                        f"{' or '.join(map(repr, images))}"
                    )
                picture = from_pixels(pixels.permute(1, 2, 0).numpy())
                if classes and classes[0] is not None:
                    picture = _overlay_mask(picture, classes[0].numpy())
                tile.picture = _resize_to_fit(picture, options.size)
                tile.resolution = f"{int(geometry[1])}x{int(geometry[0])}"
            except ShardError as error:
                tile.error = error.cause
            progress.set(number + 1)
            yield tile


def _caption(fields: list[str], members: tuple[Member, ...], shard: str) -> str | None:
    from pyshard._fields import decoding

    lines = []
    for field, member in zip(fields, members, strict=True):
        try:
            if isinstance(member, _core.Failure):
                raise ShardError(member.cause)
            if member is None:
                continue
            data = decoding.gunzip(member) if field.endswith(".gz") else member
            is_label = field.removesuffix(".gz") == "cls"
            lines.append(
                _format_label(decoding.label(data), shard) if is_label else decoding.text(data)
            )
        except ShardError as error:
            raise ShardError(f"member {field!r}: {error.cause}") from None
    return "\n".join(lines) if lines else None


def _format_label(label: int, shard: str) -> str:
    """Format an integer label, with its class name if a classes.json is next to the shard."""
    with contextlib.suppress(OSError, ValueError, RecursionError):
        names = json.loads(read_classes_file(Path(shard).with_name(CLASSES_NAME)))
        if isinstance(names, list) and 0 <= label < len(names):
            return f"{label}: {names[label]}"
    return str(label)


def _resize_to_fit(picture: PIL.Image.Image, side: int) -> PIL.Image.Image:
    """Resize a picture so that its longer side is `side`. A tiny picture keeps sharp pixels."""
    scale = side / max(picture.size)
    size = max(round(picture.width * scale), 1), max(round(picture.height * scale), 1)
    resampling = PIL.Image.Resampling
    return picture.resize(size, resampling.NEAREST if scale >= 4 else resampling.LANCZOS)


def _overlay_mask(picture: PIL.Image.Image, values: NDArray[np.float64]) -> PIL.Image.Image:
    """Overlay a mask on a picture, with a hue for each non-zero value of the mask.

    A value has the same hue in every picture, and consecutive values have very different hues.
    """
    values = np.nan_to_num(values, posinf=0, neginf=0)
    full = np.full(values.shape, 255, np.uint8)
    hues = (values * 0.618034 % 1 * 255).astype(np.uint8)
    colours = PIL.Image.merge("HSV", [PIL.Image.fromarray(band) for band in (hues, full, full)])
    cover = PIL.Image.fromarray((values != 0) * np.uint8(128))
    return PIL.Image.composite(colours.convert("RGB"), picture, cover)


class _TextRenderer:
    """Wraps and draws text in one font, and records the characters that the font lacks."""

    def __init__(self, font: str | None) -> None:
        self.missing_characters: set[str] = set()
        try:
            self._font: Any = PIL.ImageFont.truetype(font or "DejaVuSans.ttf", _FONT_SIZE)
        except OSError as error:
            if font:
                raise ValueError(
                    f"{font} is not a font. Set --font to a .ttf or .otf file"
                ) from error
            self._font = PIL.ImageFont.load_default(_FONT_SIZE)

    def width(self, text: str) -> float:
        return float(self._font.getlength(text))

    def wrap(self, text: str, width: float, max_lines: int) -> list[str]:
        """Wrap text to `width` pixels, at spaces if possible. An ellipsis marks truncated text."""
        max_characters = int(width)  # This limit avoids measuring all of a huge caption.
        lines: list[str] = []
        for paragraph in text.splitlines():
            rest = _replace_unprintable(
                " ".join(paragraph.split())[: max_characters * (max_lines + 1)]
            )
            while rest:
                if len(lines) == max_lines:
                    last = lines.pop()
                    end = self._count_fitting(last, width - self.width(_ELLIPSIS))
                    return [*lines, last[:end].rstrip() + _ELLIPSIS]
                end = self._count_fitting(rest[:max_characters], width)
                if end < len(rest) and (space := rest.rfind(" ", 0, end + 1)) > end // 3:
                    end = space
                lines.append(rest[:end])
                rest = rest[end:].lstrip()
        return lines

    def shorten(self, text: str, width: float) -> str:
        """Shorten text to fit one line. The end is kept, because keys differ at their ends."""
        text = _replace_unprintable(text[-int(width) :])
        if self.width(text) <= width:
            return text
        return _ELLIPSIS + text[-self._count_fitting(text[::-1], width - self.width(_ELLIPSIS)) :]

    def draw(
        self, draw: PIL.ImageDraw.ImageDraw, left: float, top: int, lines: list[str], colour: str
    ) -> None:
        for number, line in enumerate(lines):
            draw.text(
                (left, top + number * _LINE_HEIGHT + _FONT_SIZE),
                line,
                colour,
                self._font,
                anchor="ls",
            )
            self.missing_characters.update(c for c in line if not _has_glyph(self._font, c))

    def _count_fitting(self, text: str, width: float) -> int:
        """Return how many leading characters of `text` fit in `width` pixels, but at least 1."""
        low, high = 1, len(text)
        while low < high:
            middle = (low + high + 1) // 2
            low, high = (middle, high) if self.width(text[:middle]) <= width else (low, middle - 1)
        return low


def _replace_unprintable(text: str) -> str:
    text = unicodedata.normalize("NFC", text)
    return "".join("\ufffd" if unicodedata.category(c) in ("Cc", "Cs") else c for c in text)


def _has_glyph(font: PIL.ImageFont.FreeTypeFont, character: str) -> bool:
    if character.isascii():
        return True
    glyph, box = font.getmask(character), font.getmask(_NO_CHARACTER)
    return glyph.size != box.size or bytes(glyph) != bytes(box)


def _draw_sheet(tiles: list[_Tile], side: int, font: str | None) -> bytes:
    """Return the grid of tiles as a PNG file. Each row is as tall as its longest caption needs."""
    renderer = _TextRenderer(font)
    width = max(side, _MIN_TILE_WIDTH)
    columns = min(len(tiles), math.ceil(math.sqrt(len(tiles) * 1.5)))
    drawn = [_draw_tile(tile, width, side, renderer) for tile in tiles]
    rows = [drawn[first : first + columns] for first in range(0, len(drawn), columns)]
    heights = [max(tile.height for tile in row) + _GAP for row in rows]
    sheet = PIL.Image.new(
        "RGB", (columns * (width + _GAP) + _GAP, sum(heights) + _GAP), _BACKGROUND
    )
    for number, row in enumerate(rows):
        for column, tile in enumerate(row):
            sheet.paste(tile, (_GAP + column * (width + _GAP), _GAP + sum(heights[:number])))
    if renderer.missing_characters:
        warn(
            f"some characters, such as {''.join(sorted(renderer.missing_characters)[:5])!r}, are "
            "missing from the font and were drawn as boxes. Pass --font with a font that has them, "
            "or read the captions with --json"
        )
    content = io.BytesIO()
    sheet.save(content, "PNG", compress_level=3)
    return content.getvalue()


def _draw_tile(tile: _Tile, width: int, side: int, renderer: _TextRenderer) -> PIL.Image.Image:
    # If the picture was decoded, the error concerns the caption and is shown instead of it.
    text, colour = tile.caption, _TEXT
    if tile.error and tile.picture:
        text, colour = tile.error, _ERROR_TEXT
    lines = renderer.wrap(text or "", width, _CAPTION_LINES)
    image = PIL.Image.new("RGB", (width, side + 4 + (1 + len(lines)) * _LINE_HEIGHT), _BACKGROUND)
    draw = PIL.ImageDraw.Draw(image)
    draw.rectangle((0, 0, width, side - 1), _TILE_FILL if tile.picture else _ERROR_FILL)
    if picture := tile.picture:
        image.paste(picture, ((width - picture.width) // 2, (side - picture.height) // 2))
    else:
        max_lines = (side - 2 * _PADDING) // _LINE_HEIGHT
        error = renderer.wrap(tile.error or "", width - 2 * _PADDING, max_lines)
        renderer.draw(draw, _PADDING, _PADDING, error, _ERROR_TEXT)

    resolution_width = renderer.width(tile.resolution)
    key = renderer.shorten(tile.key, width - resolution_width - _PADDING)
    renderer.draw(draw, 0, side + 3, [key], _FAINT_TEXT)
    renderer.draw(draw, width - resolution_width, side + 3, [tile.resolution], _FAINT_TEXT)
    renderer.draw(draw, 0, side + 3 + _LINE_HEIGHT, lines, colour)
    return image
