"""Pack a folder of images, with classes, captions or masks, into shuffled shards."""

import argparse
import functools
import json
import os
from pathlib import Path

from pyshard._base.errors import printable
from pyshard._cli.arguments import add_seed, local, positive, whole
from pyshard._cli.wording import counted, size_of
from pyshard._storage.cache import write_atomically
from pyshard._writing.classes import CLASSES_NAME, check_same_labels
from pyshard._writing.image_folder import LAYOUTS, ImageFolder, PackOptions
from pyshard._writing.indexed import write_indexed
from pyshard._writing.pack_record import check_replaceable, write_record
from pyshard._writing.shards import Shards
from pyshard._writing.staging import staged

EXAMPLES = """examples:
  pyshard pack imagenet/train --out shards       a folder for each class, as for ImageFolder
  pyshard pack imagenet/val --out val --classes shards/classes.json
  pyshard pack scenes/images --masks scenes/masks --out shards
  pyshard pack photos --out shards               cat.jpg with its caption in cat.txt
  pyshard pack pokemon --out shards              images with a metadata.jsonl, as on the Hub
  pyshard pack photos --out shards --shard-samples 10000 --force

The files' bytes are not changed, and the same files and seed give the same tars.
No image is left out unless an option allows it.
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=local, metavar="FOLDER", help="where the images are")
    parser.add_argument(
        "--out", type=local, required=True, metavar="DIR", help="a new or empty folder"
    )
    parser.add_argument("--force", action="store_true", help="replace an earlier pack in it")
    parser.add_argument(
        "--layout", choices=LAYOUTS, help="what goes with each image (default: by what is there)"
    )
    parser.add_argument(
        "--classes",
        type=local,
        metavar="FILE",
        help="the classes in the order of their labels: a text file with one on each line, a .json "
        "file such as another pack's classes.json, or a folder with a subfolder for each",
    )
    masks = parser.add_mutually_exclusive_group()
    masks.add_argument(
        "--masks", type=local, metavar="DIR", help="the folder with the masks of these images"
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
        help="go on if images are empty or unreadable, or if rows or masks have no image",
    )
    size = parser.add_mutually_exclusive_group()
    size.add_argument(
        "--shard-mb",
        type=positive,
        default=500.0,
        metavar="MB",
        help="the most megabytes in a shard (default: 500)",
    )
    size.add_argument(
        "--shard-samples", type=whole(1, 1_000_000), metavar="N", help="the samples in a shard"
    )
    add_seed(parser, "the shuffle")


def run(options: argparse.Namespace) -> int:
    folder, out = (Path(os.path.realpath(path)) for path in (options.folder, options.out))
    if not folder.is_dir():
        raise ValueError(f"{options.folder} is not a folder; name the one that holds the images")
    if out.is_relative_to(folder):
        raise ValueError(f"--out lies within {options.folder}; choose a folder outside it")
    if options.classes and options.layout not in (None, "classes"):
        raise ValueError(f"--layout {options.layout} writes no labels; leave it or --classes out")
    if options.masks and not options.masks.is_dir():
        raise ValueError(f"{options.masks} is not a folder; give --masks the one with the masks")
    choices = PackOptions(
        layout=options.layout,
        classes=options.classes,
        masks=options.masks and options.masks.resolve(),
        no_masks=options.no_masks,
        ignore_splits=options.ignore_splits,
        skip_missing=options.skip_missing,
    )

    check = functools.partial(check_replaceable, force=options.force)
    with staged(out, "--out", check) as (new, scratch), open(scratch / "list", "w+b") as spool:
        sources = ImageFolder(folder, choices, spool, options.show)
        if sources.classes and not options.classes:
            # Links are not followed here, because the other splits lie beside the link.
            check_same_labels(sources.classes, Path(os.path.abspath(options.folder)), out)
        most_bytes = None if options.shard_samples else options.shard_mb * 1e6
        shards = Shards(new, "", options.shard_samples, most_bytes)
        samples = sources.shuffled(options.seed)
        index, manifest = write_indexed(samples, sources.size, shards, scratch, options.show)
        if sources.classes:
            names = json.dumps(sources.classes, indent=1) + "\n"
            write_atomically(new / CLASSES_NAME, names.encode())
        write_record(new)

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

    kinds = {"classes": f"of {counted(len(sources.classes), 'class')}", "captions": "with captions"}
    images = f"{counted(sources.size, 'image')} {kinds.get(sources.layout, 'without labels')}"
    print(f"{images} in {counted(len(shards.paths), 'shard')}, {size_of(size)}")
    for member, count in sources.mask_members.items():
        print(f"{counted(count, 'image')} with a mask in {member}")
    for reason, skipped in sources.skipped.items():
        examples = printable(", ".join(skipped.examples))
        more = ", ..." if skipped.count > len(skipped.examples) else ""
        print(f"skipped {skipped.count:,} ({reason.replace('_', ' ')}): {examples}{more}")
    print(f"manifest: {printable(str(manifest))}")
    return 0
