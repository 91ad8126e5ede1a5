"""Finds the images in a folder, with their keys, labels and captions."""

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
from pyshard._base.member_names import FORMAT_EXTENSIONS, JPEG_EXTENSIONS, as_utf8
from pyshard._base.progress import Progress, Show
from pyshard._writing import metadata
from pyshard._writing.tars import Members

LAYOUTS = ("classes", "captions", "images")
_CAPTION_EXTENSIONS = ("txt", "caption")
_SPLITS = ("train", "training", "val", "valid", "validation", "test", "testing")
_EXAMPLES_KEPT = 3
_GROUPS_KEPT = 100
# A dot would end the key, and a leading __ would make the member metadata.
_ESCAPED = re.compile(r"[.%~\x00-\x1f\x7f\udc80-\udcff]|^_(?=_)")


class _Image(NamedTuple):
    """Paths are relative to the folder."""

    path: str
    key: str
    caption: str | None
    text: str | None  # These two are from a table of metadata.
    rest: str | None

    @property
    def has_caption(self) -> bool:
        return self.caption is not None or self.text is not None


@dataclass
class Skipped:
    count: int = 0
    examples: list[str] = field(default_factory=list)


class ImageFolder:
    """The samples of a folder. Their list lies in `spool`, and memory holds only offsets."""

    def __init__(self, folder: Path, layout: str | None, spool: BinaryIO, show: Show) -> None:
        self.skipped: defaultdict[str, Skipped] = defaultdict(Skipped)
        self._folder, self._spool = folder, spool
        self._rows: dict[str, metadata.Row] = {}  # Whose images are still to come, by path.
        total = captioned = nested = described = 0
        groups: set[tuple[str, ...]] = set()  # The first two folders of the images.
        with Progress("Listing", 0, " images", show) as progress:
            for total, image in enumerate(self._walk("", ()), 1):
                spool.write(json.dumps(image).encode() + b"\n")
                captioned += image.has_caption
                nested += "/" in image.path
                described += image.rest is not None
                if len(groups) < _GROUPS_KEPT:
                    groups.add(tuple(image.path.split("/")[:-1][:2]))
                progress.set(total)
        for path in self._rows:
            self._skip("row_without_image", path)
        # With a table, one folder is merely where the images lie.
        is_plain = described and len({group[:1] for group in groups}) == 1
        by_content = "classes" if 2 * nested > total and not is_plain else "images"
        self.layout = layout or ("captions" if 2 * captioned >= max(total, 1) else by_content)
        self.classes = _classes_in(folder) if self.layout == "classes" else []
        if not layout and len(self.classes) == 1 and sum(len(group) == 2 for group in groups) > 1:
            raise ValueError(
                f"all images would get one label, since {folder} holds only one folder. Pack "
                f"{folder / self.classes[0]} for the classes in that, or pass --layout"
            )
        if len(splits := [name for name in self.classes if name.lower() in _SPLITS]) > 1:
            warn(f"the folders {splits} became classes; if they are splits, pack each on its own")
        elif len(splits := sorted({g[0] for g in groups if g and g[0].lower() in _SPLITS})) > 1:
            warn(f"the folders {splits} are shuffled together; to keep them apart, pack each alone")
        self._labels = {name: label for label, name in enumerate(self.classes)}
        self._offsets = self._select()
        self.size = len(self._offsets)
        if not self.size:
            raise ValueError(f"{folder} holds {self._lack(total)}")

    def shuffled(self, seed: int) -> Iterator[tuple[str, Members]]:
        for first in range(0, self.size, 4096):
            positions = np.arange(first, min(first + 4096, self.size))
            for number in _core.permute(self.size, seed, positions).tolist():
                self._spool.seek(self._offsets[number])
                yield self._sample(_Image(*json.loads(self._spool.readline())))

    def _sample(self, image: _Image) -> tuple[str, Members]:
        extension = _split(image.path)[1]
        extension = "jpg" if extension in JPEG_EXTENSIONS else extension
        members: dict[str, Path | bytes] = {extension: self._folder / image.path}
        if self.layout == "classes":
            members["cls"] = b"%d" % self._labels[image.path.partition("/")[0]]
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

    def _select(self) -> "array[int]":
        """The offsets of the images that suit the layout."""
        offsets, offset, empty = array("q"), 0, set(self.classes)
        self._spool.seek(0)
        for line in self._spool:
            image = _Image(*json.loads(line))
            top, slash, _ = image.path.partition("/")
            if self.layout != "captions" and image.caption:
                self._skip("unused_caption", image.caption)
            if self.layout == "captions" and not image.has_caption:
                self._skip("no_caption", image.path)
            elif self.layout == "classes" and not slash:
                self._skip("no_class", image.path)
            else:
                offsets.append(offset)
                empty.discard(top)
            offset += len(line)
        if empty and offsets:
            warn(f"some classes have a label but no samples, as {sorted(empty)[:5]}")
        return offsets

    def _lack(self, images: int) -> str:
        if not images:
            return f"no images; their names must end in one of {', '.join(FORMAT_EXTENSIONS)}"
        if self.layout == "classes":
            return "no folder of images; give each class one, or pass --layout images"
        return "no captions; put that of cat.jpg in cat.txt, or pass --layout images"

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
            else:
                self._skip("unreadable", prefix + name)
        for name in sorted(
            (n for n in files if n.lower() in metadata.NAMES),
            key=lambda n: metadata.NAMES.index(n.lower()),
        ):
            if (rows := metadata.rows_of(self._folder / prefix / name)) is not None:
                self._rows |= {as_utf8(prefix) + path: row for path, row in rows.items()}
                files.remove(name)
                break
        yield from self._images(prefix, here, files)
        for name in folders:
            yield from self._walk(f"{prefix}{name}/", (*above, here))

    def _images(self, prefix: str, here: str, files: list[str]) -> Iterator[_Image]:
        images = dict.fromkeys(name for name in files if _is_image(name))
        stems = Counter(_split(name)[0] for name in images)
        texts = {_split(name): name for name in files if _split(name)[1] in _CAPTION_EXTENSIONS}
        used = set()
        for name in images:
            stem = _split(name)[0]
            choices = ((base, end) for base in (name, stem) for end in _CAPTION_EXTENSIONS)
            caption = next((texts[choice] for choice in choices if choice in texts), None)
            if not os.path.getsize(os.path.join(here, name)):
                self._skip("empty", prefix + name)
                continue
            used.add(caption)
            key = _ESCAPED.sub(lambda found: f"%{ord(found[0]) & 0xFF:02X}", as_utf8(prefix + stem))
            if stems[stem] > 1:
                key += "~" + name[len(stem) + 1 :]
            row = self._rows.pop(as_utf8(prefix + name), metadata.Row(None, None))
            yield _Image(prefix + name, key, caption and prefix + caption, *row)
        for name in files:
            if name not in images and name not in used:
                is_caption = _split(name)[1] in _CAPTION_EXTENSIONS
                self._skip("unused_caption" if is_caption else "not_an_image", prefix + name)


def _split(name: str) -> tuple[str, str]:
    stem, extension = os.path.splitext(name)
    return stem, extension[1:].lower()


def _is_image(name: str) -> bool:
    return _split(name)[1] in FORMAT_EXTENSIONS


def _classes_in(folder: Path) -> list[str]:
    """Every subfolder, as for ImageFolder, but for hidden ones without images, which it refuses."""

    def counts(name: str) -> bool:
        files = (file for _, _, files in os.walk(folder / name) for file in files)
        return not name.startswith(".") or any(map(_is_image, files))

    return sorted(n for n in os.listdir(folder) if os.path.isdir(folder / n) and counts(n))
