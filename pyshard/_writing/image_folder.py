"""Finds the images in a folder, with their keys, labels, captions, masks and metadata."""

import json
import os
import posixpath
import re
from array import array
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from pyshard import _core
from pyshard._base.errors import ShardError, warn
from pyshard._base.formats import as_utf8, member_extension
from pyshard._base.image_formats import has_image_format, image_extensions, is_format_extension
from pyshard._base.progress import Progress, Show
from pyshard._tabular.cells import convert_cells, infer_type
from pyshard._tabular.files import Chunk, TableFile, pa
from pyshard._tabular.formats import read_rows
from pyshard._writing.classes import (
    classes_in,
    contains_images,
    normalize_name,
    read_classes,
    split_groups,
)
from pyshard._writing.masks import MaskFinder, Pairing
from pyshard._writing.shards import Members

LAYOUTS = ("classes", "captions", "images")
_CAPTION_EXTENSIONS = ("txt", "caption")
# The reasons for skipping a file that would lose an image, with their wording in errors.
_MISSING = {
    "unreadable": "images or folders cannot be read",
    "empty": "image files are empty",
    "row_without_image": "rows of the metadata table name an image that does not exist",
    "mask_without_image": "masks have no image",
}
_EXAMPLES_KEPT = 3
# Characters to escape in keys. A dot would end the key, and readers skip names like __meta__.
_ESCAPED = re.compile(r"[.%~\x00-\x1f\x7f\udc80-\udcff]|^_(?=_)")

_TABLE_NAMES = "metadata.jsonl", "metadata.csv", "metadata.parquet"
_MISNAMED_TABLE = re.compile(r".*metadata.*(\.(?:jsonl|csv|parquet))", re.IGNORECASE)
_TABLE_LEVELS_ABOVE = 2  # As for data/train in a dataset on the Hub.
_CAPTION_COLUMNS = "text", "caption", "prompt"


@dataclass(frozen=True, kw_only=True)
class PackOptions:
    """The options of `pyshard pack` that say which files are samples, classes and masks."""

    layout: str | None
    classes: Path | None
    masks: Path | None
    no_masks: bool
    ignore_splits: bool
    skip_missing: bool


class _MetadataRow(NamedTuple):
    caption: str | None
    json: str | None  # The other columns.


class _Image(NamedTuple):
    """An image with its masks, caption and metadata. `path` is relative to the input folder."""

    path: str
    key: str
    masks: dict[str, str]  # Absolute paths, by member name.
    is_lone_mask: bool  # It is named like a mask, but no image has the matching name.
    caption_file: str | None
    table_caption: str | None
    table_json: str | None

    @property
    def has_caption(self) -> bool:
        return self.caption_file is not None or self.table_caption is not None


@dataclass
class Skipped:
    count: int = 0
    examples: list[str] = field(default_factory=list)


class ImageFolder:
    """Lists the samples in a folder of images.

    To save memory, the list is stored in the temporary file `spool`, with one line for each image.
    """

    def __init__(self, folder: Path, options: PackOptions, spool: BinaryIO, show: Show) -> None:
        self.skipped: defaultdict[str, Skipped] = defaultdict(Skipped)
        self._folder, self._options, self._spool = folder, options, spool
        self._rows: dict[str, _MetadataRow] = {}  # Rows whose images are not found yet, by path.
        self._mask_finder = MaskFinder(folder, options.masks)
        self.mask_members = self._mask_finder.members
        given_classes = read_classes(options.classes) if options.classes else None
        self._read_table_above()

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
        self._labels = {normalize_name(name): label for label, name in enumerate(self.classes)}
        self._offsets = self._select()
        self.size = len(self._offsets)
        self._check_nothing_is_missing()
        if not self.size:
            raise ValueError(f"{folder} contains {self._describe_empty()}")

    def _read_spool(self) -> Iterator[tuple[int, _Image]]:
        """Yield each image in the temporary file that lists them, with the offset of its line."""
        self._spool.seek(offset := 0)
        for line in self._spool:
            yield offset, _Image(*json.loads(line))
            offset += len(line)

    def _is_stray_mask(self, image: _Image) -> bool:
        return image.is_lone_mask and not image.masks and bool(self.mask_members)

    def _infer_layout(self) -> str:
        """Decide whether the images have class folders, captions or neither (the `--layout`).

        This raises if the choice would leave out some of the images or captions.
        """
        total = captioned = nested = with_metadata = 0
        uncaptioned = unnested = ""  # An example of each, for error messages.
        # The names of the folders at the first and second level of the images' paths.
        tops, subfolders = set[str](), set[str]()
        for _, image in self._read_spool():
            if self._is_stray_mask(image):
                continue
            total += 1
            captioned += image.has_caption
            nested += "/" in image.path
            with_metadata += image.table_json is not None
            uncaptioned = uncaptioned or ("" if image.has_caption else image.path)
            unnested = unnested or ("" if "/" in image.path else image.path)
            folders = image.path.split("/")[:-1]
            tops.update(folders[:1])
            if len(subfolders) < 2:
                subfolders.update(folders[1:2])
        # With a metadata table, a single subfolder only holds the images and is not a class.
        has_classes = 2 * nested > total and not (with_metadata and len(tops) == 1)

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
                    f"contains images. If the classes are inside {self._folder / max(tops)}, pack "
                    "that folder. Otherwise pass --layout images for no labels, or --layout "
                    "classes to keep the one label"
                )
        if unnested and nested:
            raise ValueError(
                f"{total - nested:,} of the {total:,} images, such as {unnested}, are not in a "
                "class folder. Pass --layout classes to leave them out, or --layout images to "
                "pack all images without labels"
            )
        return "classes"

    def _check_nothing_is_missing(self) -> None:
        for reason, problem in _MISSING.items():
            if reason in self.skipped and not self._options.skip_missing:
                skipped = self.skipped[reason]
                raise ValueError(
                    f"in {self._folder}, some {problem} ({skipped.count:,} in all, such as "
                    f"{skipped.examples[0]}). Fix them, or pass --skip-missing to pack the rest"
                )

    def shuffled(self, seed: int) -> Iterator[tuple[str, Members]]:
        """Yield the key and the members of every sample, in an order that depends on `seed`."""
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
        elif self.layout == "captions" and image.caption_file:
            members["txt"] = self._folder / image.caption_file
        metadata = image.table_json
        if image.table_caption is not None and "txt" in members:
            metadata = json.dumps({"text": image.table_caption, **json.loads(metadata or "{}")})
        elif image.table_caption is not None:
            members["txt"] = image.table_caption.encode(errors="backslashreplace")
        if metadata is not None:
            members["json"] = metadata.encode()
        return image.key, members.items()

    def _label_of(self, image: _Image) -> int:
        name = normalize_name(as_utf8(image.path.partition("/")[0]))
        if name not in self._labels:
            raise ValueError(
                f"{self._folder} has the class {name!r}, which is not among those in "
                f"{self._options.classes}, such as {self.classes[:3]}. Add it there, or give "
                "--classes a text file with the name of one folder on each line"
            )
        return self._labels[name]

    def _select(self) -> "array[int]":
        """Choose the images to pack, and return their offsets in the file that lists them all."""
        offsets, labels = array("q"), set()
        for offset, image in self._read_spool():
            if self.layout != "captions" and image.caption_file:
                self._skip("unused_caption", image.caption_file)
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
            warn(
                f"some classes have a label but no images, such as {empty[:5]}. If that is not "
                "intended, add their images, or remove their folders or their lines in --classes"
            )
        return offsets

    def _describe_empty(self) -> str:
        if next(self._read_spool(), None) is None:
            extensions = ", ".join(filter(is_format_extension, image_extensions()))
            return (
                f"no images; their names must end in one of {extensions}. For another format, "
                "load its Pillow plugin with --plugin"
            )
        if self.layout == "classes":
            return "no subfolders with images; create one for each class, or pass --layout images"
        return "no captions; put the caption of cat.jpg in cat.txt, or pass --layout images"

    def _skip(self, reason: str, path: str) -> None:
        skipped = self.skipped[reason]
        skipped.count += 1
        if len(skipped.examples) < _EXAMPLES_KEPT:
            skipped.examples.append(path)

    def _walk(self, prefix: str, ancestors: tuple[str, ...]) -> Iterator[_Image]:
        """Yield the images under the subfolder `prefix` in sorted order, following symlinks."""
        here = os.path.realpath(self._folder / prefix)
        if here in ancestors:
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
            yield from self._walk(f"{prefix}{name}/", (*ancestors, here))

    def _check_no_splits(self, prefix: str, folders: list[str]) -> None:
        here = self._folder / prefix
        for group in [] if self._options.ignore_splits else split_groups(folders):
            if len(splits := [name for name in group if contains_images(here / name)]) > 1:
                raise ValueError(
                    f"{here} contains the splits {splits}. Pack each one separately, such as "
                    f"{here / splits[0]}; or pass --ignore-splits to treat them as ordinary "
                    "folders, which become classes or are shuffled together"
                )

    def _read_table_above(self) -> None:
        """Load this folder's rows from a table that describes it along with the other splits."""
        if any(name.lower() in _TABLE_NAMES for name in os.listdir(self._folder)):
            return
        for parent in self._folder.parents[:_TABLE_LEVELS_ABOVE]:
            prefix = as_utf8(f"{self._folder.relative_to(parent)}/")
            for table in filter(os.path.isfile, (parent / name for name in _TABLE_NAMES)):
                try:
                    rows = _read_metadata(table) or {}
                except (OSError, ValueError, ShardError) as error:
                    if self._options.layout:
                        continue
                    raise ValueError(
                        f"a table above {self._folder} may describe its images, but cannot be "
                        f"used: {error}. To pack without this table, pass --layout"
                    ) from error
                self._rows = {p.removeprefix(prefix): rows[p] for p in rows if p.startswith(prefix)}
                if self._rows:
                    return

    def _read_table(self, prefix: str, files: list[str]) -> None:
        """Load a subfolder's metadata.jsonl, .csv or .parquet, and remove its name from `files`."""
        tables = [name for kind in _TABLE_NAMES for name in files if name.lower() == kind]
        for name in tables:
            if (rows := _read_metadata(self._folder / prefix / name)) is not None:
                self._rows |= {as_utf8(prefix) + path: row for path, row in rows.items()}
                files.remove(name)
                return
        if tables and not self._options.layout:
            raise ValueError(
                f"{self._folder / prefix / tables[0]} has no rows with a file_name, so it cannot "
                "be matched to images. Rename the column of image paths to file_name, or pass "
                "--layout to pack without this table"
            )
        misnamed = next(filter(None, map(_MISNAMED_TABLE.fullmatch, files)), None)
        if misnamed and not self._rows and not self._options.layout:
            raise ValueError(
                f"{self._folder / prefix / misnamed[0]} looks like a metadata table, but only one "
                f"named metadata{misnamed[1].lower()} is read. Rename it, or join the parts of a "
                "table under that name, or pass --layout to pack without it"
            )

    def _images(self, prefix: str, here: str, files: list[str]) -> Iterator[_Image]:
        names = []
        for name in filter(has_image_format, files):
            if os.path.getsize(os.path.join(here, name)):
                names.append(name)
            else:
                self._skip("empty", prefix + name)
        caption_files = {
            parts: name
            for name in files
            if (parts := _split_extension(name))[1] in _CAPTION_EXTENSIONS
        }

        def caption_of(name: str) -> str | None:
            bases = name, _split_extension(name)[0]
            choices = ((base, end) for base in bases for end in _CAPTION_EXTENSIONS)
            return next(
                (caption_files[choice] for choice in choices if choice in caption_files), None
            )

        def has_caption(name: str) -> bool:
            return bool(caption_of(name)) or as_utf8(prefix + name) in self._rows

        if self._options.no_masks:
            pairing = Pairing({name: {} for name in names}, set(), [])
        else:
            pairing = self._mask_finder.pair(prefix, names, has_caption)
        for path in pairing.unused:
            self._skip("mask_without_image", path)

        stems = Counter(_split_extension(name)[0] for name in pairing.masks)
        used = set()
        for name, masks in pairing.masks.items():
            stem = _split_extension(name)[0]
            used.add(caption := caption_of(name))
            key = _ESCAPED.sub(lambda found: f"%{ord(found[0]) & 0xFF:02X}", as_utf8(prefix + stem))
            if stems[stem] > 1:
                key += "~" + name[len(stem) + 1 :]
            row = self._rows.pop(as_utf8(prefix + name), _MetadataRow(None, None))
            is_lone_mask = name in pairing.lone_masks
            yield _Image(
                prefix + name, key, masks, is_lone_mask, caption and prefix + caption, *row
            )
        for name in files:
            if has_image_format(name):
                # Masks and empty files are not samples, but their rows do have a file.
                self._rows.pop(as_utf8(prefix + name), None)
            elif name not in used:
                is_caption = _split_extension(name)[1] in _CAPTION_EXTENSIONS
                self._skip("unused_caption" if is_caption else "not_an_image", prefix + name)


def _split_extension(name: str) -> tuple[str, str]:
    stem, extension = os.path.splitext(name)
    return stem, extension[1:].lower()


def _may_hold_images(path: str) -> bool:
    """Return True if an unreadable path is a folder, or a broken link that may have led to one."""
    is_folder = os.path.isdir(path) or (os.path.islink(path) and not _split_extension(path)[1])
    return is_folder and os.path.basename(path) != "lost+found"


def _read_metadata(path: Path) -> dict[str, _MetadataRow] | None:
    """Read the metadata table of a Hugging Face image folder.

    Returns the rows by image path, relative to the table, or None if no row has a `file_name`.
    """
    file = TableFile(str(path), str(path), path.stat().st_size, path.suffix[1:].lower())
    records, delimiter = read_rows(file, "file_name", _CAPTION_COLUMNS)
    if not any("file_name" in record for record in records):
        return None
    if delimiter:
        for name in sorted(set().union(*records) - {"file_name", *_CAPTION_COLUMNS}):
            with_cell = [record for record in records if name in record]
            cells = pa.array([record[name] for record in with_cell], pa.large_string())
            kind, doubt = infer_type([Chunk(file.name, cells, delimiter)])
            if doubt:
                warn(
                    f"{path}: column {name!r} is stored as text, because {doubt.problem}. If the "
                    "column is meant to be text, ignore this warning"
                )
            values = convert_cells(cells, kind).to_pylist()
            for record, value in zip(with_cell, values, strict=True):
                record[name] = value
    rows: dict[str, _MetadataRow] = {}
    for number, record in enumerate(records, 1):
        if not isinstance(image := record.pop("file_name", None), str) or not image.strip():
            raise ValueError(f"{path}: row {number} has no file_name; add one, or delete the row")
        name = posixpath.normpath(image.strip().replace("\\", "/"))
        column = next((c for c in _CAPTION_COLUMNS if isinstance(record.get(c), str)), None)
        caption = column and record.pop(column)
        row = _MetadataRow(caption, json.dumps(record, default=str) if record else None)
        if rows.setdefault(name, row) != row:
            raise ValueError(
                f"{path}: the image {name!r} has two rows that differ; delete one, or merge them"
            )
    return rows
