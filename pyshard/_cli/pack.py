"""Pack a folder of images, with classes, captions or masks, into shuffled shards."""

import argparse
import functools
import json
import os
from pathlib import Path

from pyshard._base.errors import printable
from pyshard._cli.common import (
    add_plugin,
    add_seed,
    format_count,
    format_size,
    integer_between,
    local_path,
    positive_number,
)
from pyshard._storage.cache import write_atomically
from pyshard._writing.classes import CLASSES_NAME, check_same_labels
from pyshard._writing.image_folder import LAYOUTS, ImageFolder, PackOptions
from pyshard._writing.output_folder import (
    check_replaceable,
    staged_folder,
    write_indexed,
    write_pack_record,
)
from pyshard._writing.shards import ShardSeries

EXAMPLES = """examples:
  pyshard pack imagenet/train --out shards       a folder for each class, as for ImageFolder
  pyshard pack imagenet/val --out val --classes shards/classes.json
  pyshard pack scenes/images --masks scenes/masks --out shards
  pyshard pack photos --out shards               cat.jpg with its caption in cat.txt
  pyshard pack pokemon --out shards              images with a metadata.jsonl, as on the Hub
  pyshard pack photos --out shards --shard-samples 10000 --force

Files are copied unchanged, and the same files and seed always give the same tars.
No image is left out unless an option allows it.
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=local_path, metavar="FOLDER", help="the folder of images")
    parser.add_argument(
        "--out",
        type=local_path,
        required=True,
        metavar="DIR",
        help="the output folder, new or empty",
    )
    parser.add_argument(
        "--force", action="store_true", help="replace the output of an earlier run in --out"
    )
    parser.add_argument(
        "--layout",
        choices=LAYOUTS,
        help="store a label, a caption or neither with each image (default: inferred)",
    )
    parser.add_argument(
        "--classes",
        type=local_path,
        metavar="FILE",
        help="the classes in the order of their labels: a text file with one on each line, a .json "
        "file such as another pack's classes.json, or a folder with a subfolder for each",
    )
    masks = parser.add_mutually_exclusive_group()
    masks.add_argument(
        "--masks", type=local_path, metavar="DIR", help="the folder with the masks of these images"
    )
    masks.add_argument(
        "--no-masks", action="store_true", help="pack every image file as a sample of its own"
    )
    parser.add_argument(
        "--ignore-splits",
        action="store_true",
        help="treat subfolders such as train and val as ordinary folders",
    )
    parser.add_argument(
        "--skip-missing",
        action="store_true",
        help="continue if images are empty or unreadable, or if rows or masks have no image",
    )
    size = parser.add_mutually_exclusive_group()
    size.add_argument(
        "--shard-mb",
        type=positive_number,
        default=500.0,
        metavar="MB",
        help="the maximum size of a shard in megabytes (default: 500)",
    )
    size.add_argument(
        "--shard-samples",
        type=integer_between(1, 1_000_000),
        metavar="N",
        help="the number of samples in each shard",
    )
    add_seed(parser, "the shuffle")
    add_plugin(parser)


def run(options: argparse.Namespace) -> int:
    folder, out = (Path(os.path.realpath(path)) for path in (options.folder, options.out))
    if not folder.is_dir():
        raise ValueError(
            f"{options.folder} is not a folder; pass the folder that contains the images"
        )
    if out.is_relative_to(folder):
        raise ValueError(
            f"--out is inside the input folder {options.folder}; choose a folder outside it"
        )
    if options.classes and options.layout not in (None, "classes"):
        raise ValueError(
            f"--layout {options.layout} writes no labels, so --classes has no effect; remove one "
            "of the two options"
        )
    if options.masks and not options.masks.is_dir():
        raise ValueError(f"{options.masks} is not a folder; give --masks the folder of masks")
    pack_options = PackOptions(
        layout=options.layout,
        classes=options.classes,
        masks=options.masks and options.masks.resolve(),
        no_masks=options.no_masks,
        ignore_splits=options.ignore_splits,
        skip_missing=options.skip_missing,
    )

    check = functools.partial(check_replaceable, force=options.force)
    with (
        staged_folder(out, "--out", check) as (new, scratch),
        open(scratch / "list", "w+b") as spool,
    ):
        sources = ImageFolder(folder, pack_options, spool, options.show)
        if sources.classes and not options.classes:
            # Do not resolve a symlink here, because the other splits are next to the link.
            check_same_labels(sources.classes, Path(os.path.abspath(options.folder)), out)
        max_bytes = None if options.shard_samples else options.shard_mb * 1e6
        shards = ShardSeries(new, "", options.shard_samples, max_bytes)
        samples = sources.shuffled(options.seed)
        index, manifest = write_indexed(samples, sources.size, shards, scratch, options.show)
        if sources.classes:
            names = json.dumps(sources.classes, indent=1) + "\n"
            write_atomically(new / CLASSES_NAME, names.encode())
        write_pack_record(new)

    size = int(index.native.sizes().sum())
    manifest = out / manifest.relative_to(new)
    if options.json:
        report = {
            "layout": sources.layout,
            "shards": len(shards.paths),
            "samples": sources.size,
            "bytes": size,
            "classes": len(sources.classes),
            "masks": sources.mask_members,
            "skipped": {reason: vars(skipped) for reason, skipped in sources.skipped.items()},
            "manifest": str(manifest),
        }
        print(json.dumps(report, indent=1))
        return 0

    kinds = {
        "classes": f"of {format_count(len(sources.classes), 'class')}",
        "captions": "with captions",
    }
    images = f"{format_count(sources.size, 'image')} {kinds.get(sources.layout, 'without labels')}"
    print(f"{images} in {format_count(len(shards.paths), 'shard')}, {format_size(size)}")
    for member, count in sources.mask_members.items():
        print(f"{format_count(count, 'image')} with a mask in {member}")
    for reason, skipped in sources.skipped.items():
        examples = printable(", ".join(skipped.examples))
        more = ", ..." if skipped.count > len(skipped.examples) else ""
        print(f"skipped {skipped.count:,} ({reason.replace('_', ' ')}): {examples}{more}")
    print(f"manifest: {printable(str(manifest))}")
    return 0
