"""Finds the images in a folder, with their keys, labels, captions and masks."""

import json
import os
import re
from array import array
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from pyshard import _core
from pyshard._base.errors import warn
from pyshard._base.member_names import (
    FORMAT_EXTENSIONS,
    as_utf8,
    has_image_format,
    member_extension,
)
from pyshard._base.progress import Progress, Show
from pyshard._writing import metadata
from pyshard._writing.classes import classes_in, comparable, holds_images, read_classes
from pyshard._writing.masks import MaskFinder, Pairing
from pyshard._writing.splits import split_groups
from pyshard._writing.tars import Members

LAYOUTS = ("classes", "captions", "images")
_CAPTION_EXTENSIONS = ("txt", "caption")
# The reasons to skip something that mean a lost image, and how an error describes each.
_MISSING = {
    "unreadable": "images or folders cannot be read",
    "empty": "image files are empty",
    "row_without_image": "rows of the table name an image that does not exist",
    "mask_without_image": "masks have no image",
}
_EXAMPLES_KEPT = 3
# A dot would end the key, and a leading __ would make the member metadata.
_ESCAPED = re.compile(r"[.%~\x00-\x1f\x7f\udc80-\udcff]|^_(?=_)")


@dataclass(frozen=True, kw_only=True)
class PackOptions:
    """The user's answers, from the command line, to what a folder can leave ambiguous."""

    layout: str | None
    classes: Path | None
    masks: Path | None
    no_masks: bool
    ignore_splits: bool
    skip_missing: bool


class _Image(NamedTuple):
    """Paths are relative to the folder."""

    path: str
    key: str
    masks: dict[str, str]  # Absolute paths, by member.
    is_lone_mask: bool  # It is named like a mask, but no image has the matching name.
    caption: str | None
    text: str | None  # `text` and `rest` come from the metadata table.
    rest: str | None

    @property
    def has_caption(self) -> bool:
        return self.caption is not None or self.text is not None


@dataclass
class Skipped:
    count: int = 0
    examples: list[str] = field(default_factory=list)


class ImageFolder:
    """The samples of a folder. They are listed in `spool`; only offsets are kept in memory."""

    def __init__(self, folder: Path, options: PackOptions, spool: BinaryIO, show: Show) -> None:
        self.skipped: defaultdict[str, Skipped] = defaultdict(Skipped)
        self._folder, self._options, self._spool = folder, options, spool
        self._rows: dict[str, metadata.Row] = {}  # Rows whose images are not yet found, by path.
        self._mask_finder = MaskFinder(folder, options.masks)
        self.mask_members = self._mask_finder.members
        given_classes = read_classes(options.classes) if options.classes else None

        with Progress("Listing", 0, " images", show) as progress:
            for count, image in enumerate(self._walk("", ()), 1):
                spool.write(json.dumps(image).encode() + b"\n")
                progress.set(count)
        for path in self._rows:
            self._skip("row_without_image", path)
        self._mask_finder.check()

        self.layout = options.layout or self._infer_layout()
        self.classes: list[str] = []
        if self.layout == "classes":
            self.classes = classes_in(folder) if given_classes is None else given_classes
        self._labels = {comparable(name): label for label, name in enumerate(self.classes)}
        self._offsets = self._select()
        self.size = len(self._offsets)
        self._check_nothing_is_missing()
        if not self.size:
            raise ValueError(f"{folder} holds {self._describe_empty()}")

    def _listed(self) -> Iterator[tuple[int, _Image]]:
        """Each image in the spool, with its offset."""
        self._spool.seek(offset := 0)
        for line in self._spool:
            yield offset, _Image(*json.loads(line))
            offset += len(line)

    def _is_stray_mask(self, image: _Image) -> bool:
        return image.is_lone_mask and not image.masks and bool(self.mask_members)

    def _infer_layout(self) -> str:
        """The layout that keeps every image and caption. Raises if there is none."""
        total = captioned = nested = described = 0
        uncaptioned = unnested = ""  # An example of each.
        # The first and second folders in the images' paths.
        tops, subfolders = set[str](), set[str]()
        for _, image in self._listed():
            if self._is_stray_mask(image):
                continue
            total += 1
            captioned += image.has_caption
            nested += "/" in image.path
            described += image.rest is not None
            uncaptioned = uncaptioned or ("" if image.has_caption else image.path)
            unnested = unnested or ("" if "/" in image.path else image.path)
            folders = image.path.split("/")[:-1]
            tops.update(folders[:1])
            if len(subfolders) < 2:
                subfolders.update(folders[1:2])
        # With a metadata table, a single subfolder only holds the images and is not a class.
        has_classes = 2 * nested > total and not (described and len(tops) == 1)

        if not self._options.classes:
            if captioned == total > 0:
                return "captions"
            if captioned:
                raise ValueError(
                    f"{captioned:,} of the {total:,} images have a caption, but {uncaptioned} has "
                    "none. Pass --layout captions to leave out the images without one, or --layout "
                    f"{'classes' if has_classes else 'images'} to leave out the caption files. To "
                    "keep everything, give the other images a caption, which may be empty"
                )
            if not has_classes:
                return "images"
            if len(tops) == 1 and (len(subfolders) > 1 or len(classes_in(self._folder)) > 1):
                raise ValueError(
                    f"all images would get one label, since only one folder in {self._folder} "
                    f"holds images. Pack {self._folder / max(tops)} for the classes in "
                    "that, or pass --layout"
                )
        if unnested and nested:
            raise ValueError(
                f"{total - nested:,} of the {total:,} images, such as {unnested}, are in no "
                "class's folder. Pass --layout classes to leave them out, or --layout images to "
                "pack all images without labels"
            )
        return "classes"

    def _check_nothing_is_missing(self) -> None:
        for reason, problem in _MISSING.items():
            if reason in self.skipped and not self._options.skip_missing:
                skipped = self.skipped[reason]
                raise ValueError(
                    f"in {self._folder}, some {problem} ({skipped.count:,}, such as "
                    f"{skipped.examples[0]}). Fix that, or pass --skip-missing to pack the rest"
                )

    def shuffled(self, seed: int) -> Iterator[tuple[str, Members]]:
        for first in range(0, self.size, 4096):
            positions = np.arange(first, min(first + 4096, self.size))
            for number in _core.permute(self.size, seed, positions).tolist():
                self._spool.seek(self._offsets[number])
                yield self._sample(_Image(*json.loads(self._spool.readline())))

    def _sample(self, image: _Image) -> tuple[str, Members]:
        members: dict[str, Path | bytes] = {member_extension(image.path): self._folder / image.path}
        members |= {member: Path(path) for member, path in image.masks.items()}
        if self.layout == "classes":
            members["cls"] = b"%d" % self._label_of(image)
        elif self.layout == "captions" and image.caption:
            members["txt"] = self._folder / image.caption
        rest = image.rest
        if image.text is not None and "txt" in members:
            rest = json.dumps({"text": image.text, **json.loads(rest or "{}")})
        elif image.text is not None:
            members["txt"] = image.text.encode(errors="backslashreplace")
        if rest is not None:
            members["json"] = rest.encode()
        return image.key, members.items()

    def _label_of(self, image: _Image) -> int:
        name = comparable(as_utf8(image.path.partition("/")[0]))
        if name not in self._labels:
            raise ValueError(
                f"{self._folder} has the class {name!r}, which is not among those in "
                f"{self._options.classes}, such as {self.classes[:3]}. Add it there, or give "
                "--classes a text file with the name of one folder on each line"
            )
        return self._labels[name]

    def _select(self) -> "array[int]":
        """The offsets of the images that suit the layout."""
        offsets, labels = array("q"), set()
        for offset, image in self._listed():
            if self.layout != "captions" and image.caption:
                self._skip("unused_caption", image.caption)
            if self._is_stray_mask(image):
                self._skip("mask_without_image", image.path)
            elif self.layout == "captions" and not image.has_caption:
                self._skip("no_caption", image.path)
            elif self.layout == "classes" and "/" not in image.path:
                self._skip("no_class", image.path)
            else:
                offsets.append(offset)
                if self.layout == "classes":
                    labels.add(self._label_of(image))
        empty = [name for label, name in enumerate(self.classes) if label not in labels]
        if empty and offsets:
            warn(f"some classes have a label but no samples, such as {empty[:5]}")
        return offsets

    def _describe_empty(self) -> str:
        if next(self._listed(), None) is None:
            return f"no images; their names must end in one of {', '.join(FORMAT_EXTENSIONS)}"
        if self.layout == "classes":
            return "no folder of images; give each class one, or pass --layout images"
        return "no captions; put the caption of cat.jpg in cat.txt, or pass --layout images"

    def _skip(self, reason: str, path: str) -> None:
        skipped = self.skipped[reason]
        skipped.count += 1
        if len(skipped.examples) < _EXAMPLES_KEPT:
            skipped.examples.append(path)

    def _walk(self, prefix: str, above: tuple[str, ...]) -> Iterator[_Image]:
        """In sorted order, following links as ImageFolder does."""
        here = os.path.realpath(self._folder / prefix)
        if here in above:
            self._skip("link_loop", prefix)
            return
        folders, files = [], []
        for name in sorted(os.listdir(here), key=os.fsencode):
            path = os.path.join(here, name)
            if name.startswith("."):
                self._skip("hidden", prefix + name)
            elif os.path.isfile(path) and os.access(path, os.R_OK):
                files.append(name)
            elif os.path.isdir(path) and os.access(path, os.R_OK | os.X_OK):
                folders.append(name)
            elif has_image_format(name) or _may_hold_images(path):
                self._skip("unreadable", prefix + name)
            else:
                self._skip("not_an_image", prefix + name)
        folders = [n for n in folders if Path(here, n).resolve() != self._options.masks]
        self._check_no_splits(prefix, folders)
        self._read_table(prefix, files)
        yield from self._images(prefix, here, files)
        for name in folders:
            yield from self._walk(f"{prefix}{name}/", (*above, here))

    def _check_no_splits(self, prefix: str, folders: list[str]) -> None:
        here = self._folder / prefix
        for group in [] if self._options.ignore_splits else split_groups(folders):
            if len(splits := [name for name in group if holds_images(here / name)]) > 1:
                raise ValueError(
                    f"{here} holds the splits {splits}. Pack each one on its own, such as "
                    f"{here / splits[0]}; or pass --ignore-splits to treat them as ordinary "
                    "folders, which become classes or are shuffled together"
                )

    def _read_table(self, prefix: str, files: list[str]) -> None:
        """Take the rows of this folder's table, and remove the table from `files`."""
        tables = [name for kind in metadata.NAMES for name in files if name.lower() == kind]
        for name in tables:
            if (rows := metadata.rows_of(self._folder / prefix / name)) is not None:
                self._rows |= {as_utf8(prefix) + path: row for path, row in rows.items()}
                files.remove(name)
                return
        if tables and not self._options.layout:
            raise ValueError(
                f"{self._folder / prefix / tables[0]} has no rows with a file_name, so it cannot "
                "be matched to images. Give the column of the images' paths that name, or pass "
                "--layout to pack without this table"
            )

    def _images(self, prefix: str, here: str, files: list[str]) -> Iterator[_Image]:
        names = []
        for name in filter(has_image_format, files):
            if os.path.getsize(os.path.join(here, name)):
                names.append(name)
            else:
                self._skip("empty", prefix + name)
        texts = {_split(name): name for name in files if _split(name)[1] in _CAPTION_EXTENSIONS}

        def caption_of(name: str) -> str | None:
            bases = name, _split(name)[0]
            choices = ((base, end) for base in bases for end in _CAPTION_EXTENSIONS)
            return next((texts[choice] for choice in choices if choice in texts), None)

        def has_caption(name: str) -> bool:
            return bool(caption_of(name)) or as_utf8(prefix + name) in self._rows

        if self._options.no_masks:
            pairing = Pairing({name: {} for name in names}, set(), [])
        else:
            pairing = self._mask_finder.pair(prefix, names, has_caption)
        for path in pairing.unused:
            self._skip("mask_without_image", path)

        stems = Counter(_split(name)[0] for name in pairing.masks)
        used = set()
        for name, masks in pairing.masks.items():
            stem = _split(name)[0]
            used.add(caption := caption_of(name))
            key = _ESCAPED.sub(lambda found: f"%{ord(found[0]) & 0xFF:02X}", as_utf8(prefix + stem))
            if stems[stem] > 1:
                key += "~" + name[len(stem) + 1 :]
            row = self._rows.pop(as_utf8(prefix + name), metadata.Row(None, None))
            is_lone_mask = name in pairing.lone_masks
            yield _Image(
                prefix + name, key, masks, is_lone_mask, caption and prefix + caption, *row
            )
        for name in files:
            if has_image_format(name):
                self._rows.pop(as_utf8(prefix + name), None)  # A mask's or empty file's row.
            elif name not in used:
                is_caption = _split(name)[1] in _CAPTION_EXTENSIONS
                self._skip("unused_caption" if is_caption else "not_an_image", prefix + name)


def _split(name: str) -> tuple[str, str]:
    stem, extension = os.path.splitext(name)
    return stem, extension[1:].lower()


def _may_hold_images(path: str) -> bool:
    """For an entry that cannot be read. A broken link without an extension may be a folder."""
    is_folder = os.path.isdir(path) or (os.path.islink(path) and not _split(path)[1])
    return is_folder and os.path.basename(path) != "lost+found"
