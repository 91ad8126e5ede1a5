"""Draw a contact sheet of samples, with their captions or labels."""

import argparse
import contextlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

import pyshard
from pyshard._base.errors import ShardError, printable, warn
from pyshard._base.member_names import as_utf8
from pyshard._base.progress import Progress
from pyshard._cli.arguments import add_image, add_seed, local, whole
from pyshard._cli.members import at_random, open_index
from pyshard._cli.opening import caption_fields, dataset_of, image_fields, named_field
from pyshard._cli.wording import counted
from pyshard._engine.members import Member, read_members
from pyshard._index.keys import key_set, keys_of, lots_of
from pyshard._index.shard_index import ShardIndex
from pyshard._storage.cache import write_atomically
from pyshard._writing.classes import CLASSES_NAME

if TYPE_CHECKING:
    from pyshard._cli.sheet import Tile

EXAMPLES = """examples:
  pyshard show laion                             24 random samples, into samples.png
  pyshard show laion --crop --out crops.png      the same ones after the train crop
  pyshard show laion --key 000012345 --key 000067890 --out two.png
  pyshard show scenes --mask png --crop          each class of a mask in a colour of its own
  pyshard show laion --image depth.png --caption json --force

A bad sample shows its error in its tile, and makes the exit status 1.
"""

_MOST_TILES = 400


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--out", type=_png, default="samples.png", metavar="FILE", help="default: samples.png"
    )
    parser.add_argument("--force", action="store_true", help="replace that file if it exists")
    choice = parser.add_mutually_exclusive_group()
    choice.add_argument(
        "--samples",
        type=whole(1, _MOST_TILES),
        default=24,
        metavar="N",
        help="how many to choose at random (default: 24)",
    )
    choice.add_argument("--key", action="append", help="show this sample; it may be repeated")
    add_seed(parser, "the samples and their crops")
    parser.add_argument("--crop", action="store_true", help="apply the random train crop and flip")
    parser.add_argument(
        "--size",
        type=whole(64, 512),
        default=224,
        metavar="PIXELS",
        help="the side of each picture (default: 224)",
    )
    add_image(parser)
    parser.add_argument("--mask", metavar="FIELD", help="draw this field's classes over the image")
    parser.add_argument(
        "--caption", metavar="FIELD", help="the field to print under it (default: cls and txt)"
    )
    parser.add_argument(
        "--font", metavar="FILE", help="a TrueType font that has the captions' script"
    )


def run(options: argparse.Namespace) -> int:
    _check_out(options)
    index = open_index(options)
    options.mask = options.mask and named_field(index, "--mask", options.mask)
    images = image_fields(index, options.image, besides=options.mask)
    if options.caption is None:
        captions = caption_fields(index)
    else:
        captions = [named_field(index, "--caption", options.caption)]
    if options.key:
        samples = _with_keys(index, options.key)
    else:
        samples = at_random(index.size, options.samples, options.seed)

    from pyshard._cli.sheet import draw_sheet

    tiles = list(_tiles(index, samples, images, captions, options))
    content = draw_sheet(tiles, options.size, options.font)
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
        print(f"{counted(len(tiles), 'sample')}: {printable(path)}")
    return 1 if bad else 0


def _png(text: str) -> Path:
    if not text.lower().endswith(".png"):
        raise argparse.ArgumentTypeError(f"must end in .png, not {text!r}")
    return local(text)


def _check_out(options: argparse.Namespace) -> None:
    if options.out.is_dir():
        raise ValueError(f"{options.out} is a folder; give --out the name of a file")
    if os.path.lexists(options.out) and not options.force:
        raise ValueError(f"{options.out} exists; choose another with --out, or pass --force")


def _with_keys(index: ShardIndex, keys: list[str]) -> NDArray[np.int64]:
    """In the order of the keys. A key that several shards have gives all its samples."""
    found: dict[str, list[int]] = {as_utf8(key): [] for key in keys}
    wanted, _ = key_set(found)
    for lot in lots_of(index.size):
        numbers = wanted.find(*keys_of(index.native, lot))
        for sample, number in zip(lot[numbers >= 0], numbers[numbers >= 0], strict=True):
            found[wanted.key(number)].append(sample)
    if missing := [key for key, samples in found.items() if not samples]:
        examples = index.native.keys(np.arange(min(3, index.size)))
        raise ShardError(f"no sample has the key {missing[0]!r}; the first keys are {examples}")
    chosen = [sample for samples in found.values() for sample in samples]
    if len(chosen) > _MOST_TILES:
        warn(f"{len(chosen):,} samples have these keys; the first {_MOST_TILES} are shown")
    return np.array(chosen[:_MOST_TILES])


def _tiles(
    index: ShardIndex,
    samples: NDArray[np.int64],
    images: list[str],
    captions: list[str],
    options: argparse.Namespace,
) -> Iterator["Tile"]:
    """Images go through a dataset, so that they look, and fail, as they would in training."""
    import torch

    from pyshard._cli.sheet import Tile, fitted, with_mask
    from pyshard.transforms._pillow import from_pixels

    T = pyshard.transforms
    steps = [T.RandomResizedCrop(options.size), T.RandomHorizontalFlip()] if options.crop else None
    image = pyshard.Image(images, transform=steps, default=None)
    mask = options.mask and pyshard.Mask([options.mask], follow=0, dtype=torch.double, default=None)
    dataset = dataset_of(options, (image, pyshard.Geometry(0), *filter(None, [mask])))
    texts = list(read_members(index, samples, captions, options.threads)) if captions else []

    with (
        Progress("Decoding", len(samples), " samples", options.show) as progress,
        torch.random.fork_rng(devices=[]),
    ):
        torch.default_generator.manual_seed(options.seed)
        for number, sample in enumerate(samples.tolist()):
            place = index.error(sample, "")
            tile = Tile(str(place.shard), str(place.key))
            try:
                if texts:
                    tile.caption = _caption(captions, texts[number], tile.shard)
            except ShardError as error:
                tile.error = error.cause
            try:
                pixels, geometry, *classes = dataset[sample]
                if pixels is None:
                    raise ShardError(f"it has no member {' or '.join(map(repr, images))}")
                picture = from_pixels(pixels.permute(1, 2, 0).numpy())
                if classes and classes[0] is not None:
                    picture = with_mask(picture, classes[0].numpy())
                tile.picture = fitted(picture, options.size)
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
            if isinstance(member, str):
                raise ShardError(member)
            if member is None:
                continue
            data = decoding.gunzip(member) if field.endswith(".gz") else member
            is_label = field.removesuffix(".gz") == "cls"
            lines.append(_named(decoding.label(data), shard) if is_label else decoding.text(data))
        except ShardError as error:
            raise ShardError(f"member {field!r}: {error.cause}") from None
    return "\n".join(lines) if lines else None


def _named(label: int, shard: str) -> str:
    """With its class's name, if `pyshard pack` left the names beside the shard."""
    with contextlib.suppress(OSError, ValueError):
        names = json.loads(Path(shard).with_name(CLASSES_NAME).read_bytes())
        if isinstance(names, list) and 0 <= label < len(names):
            return f"{label}: {names[label]}"
    return str(label)
