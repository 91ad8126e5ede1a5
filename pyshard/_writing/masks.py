"""Finds the mask of each image in a folder, and detects masks that would be packed as images."""

import itertools
import os
import re
import shlex
from collections import Counter, defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import PIL.Image

from pyshard._base.formats import member_extension
from pyshard._base.image_formats import has_image_format

_MASK = (
    r"mask(?:s|label)?|seg(?:s|mask|mentations?)?|label(?:s|ids)?|gt(?:fine|coarse)?"
    r"|ground[ _-]?truth|ann(?:o|otations?)?|trimaps?|matte|alpha|depth"
)
_IMAGE = r"image|img|rgb|sat|leftimg8bit"
_SUFFIXED = re.compile(rf"(?P<base>.+?)[._-](?P<word>(?:{_MASK})(?:\d+|[._-]\w+)?)", re.I | re.A)
_PREFIXED = re.compile(rf"(?P<word>{_MASK})[._-](?P<base>.+)", re.I | re.A)
# In WebDataset's convention, any word between two dots names a member.
_DOTTED = re.compile(rf"(?P<base>.+)\.(?!(?:{_IMAGE})$)(?P<word>[a-z][a-z_]*)", re.I | re.A)
_IMAGE_WORD = re.compile(rf"^(?:{_IMAGE})[._-]|[._-](?:{_IMAGE})$", re.I)
_MASK_WORD = re.compile(rf"(?<![a-z])(?i:{_MASK})(?![a-z])")
# The singular "mask" is left out, because it is also a class of ImageNet.
_MASK_FOLDER = re.compile(
    r"(?:^|/)(masks|labels|annotations|ann_dir|trimaps|gt(?:fine|coarse)?|ground[ _-]?truth"
    r"|segmentation(?:s|class|object)?|semantic|(?:train|val|test)annot)(?=/)",
    re.I,
)
_MASK_FORMATS = ("png", "gif", "bmp", "tif", "tiff")  # The most likely format comes first.
_SAME_NAME = "same name"
_ANY_SUFFIX = re.compile(r"(?P<base>.+)[._-](?P<word>[^._-]+)")
_MAX_MASK_COLOURS = 32
_MIN_PHOTO_COLOURS = 65
# These limit the time and the memory spent on checking the contents of files.
_FILES_PER_GROUP = 6
_FOLDERS_PER_STEM = 6
_MAX_STEMS = 64
_MAX_SUFFIXES = 1000


class Pairing(NamedTuple):
    """The result of matching the images in one folder with their masks."""

    masks: dict[str, dict[str, str]]  # Maps each image's name to its masks' paths, by member name.
    lone_masks: set[str]  # The images that are named like a mask, but have no matching image.
    unused: list[str]  # The files in the --masks folder that match no image.


class _Content(NamedTuple):
    size: tuple[int, int]
    is_lossless: bool
    is_single_channel: bool
    colours: int  # The number of distinct colours, up to _MIN_PHOTO_COLOURS.


class _ContentCheck:
    """Detects masks from their pixels, by comparing a few files that have matching names."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._by_stem: defaultdict[str, list[str]] = defaultdict(list)
        self._suffixes = Counter[str]()
        self._by_suffix: defaultdict[str, list[tuple[str, str]]] = defaultdict(list)
        self._contents: dict[str, _Content | None] = {}

    def add(self, prefix: str, names: list[str]) -> None:
        paths = {_stem(name): prefix + name for name in names}
        for stem in sorted(paths)[:_FILES_PER_GROUP]:
            has_room = stem in self._by_stem or len(self._by_stem) < _MAX_STEMS
            if has_room and len(self._by_stem[stem]) < _FOLDERS_PER_STEM:
                self._by_stem[stem].append(paths[stem])
        for stem, path in paths.items():
            if (found := _ANY_SUFFIX.fullmatch(stem)) and found["base"] in paths:
                word = found["word"]
                if word in self._suffixes or len(self._suffixes) < _MAX_SUFFIXES:
                    self._suffixes[word] += 1
                    if self._suffixes[word] <= _FILES_PER_GROUP:
                        self._by_suffix[word].append((path, paths[found["base"]]))

    def likely_mask(self, images: int) -> str | None:
        """Return the path of a file whose pixels look like a segmentation mask, or None.

        The other files that were checked in its folder, or with its name suffix, must look like
        masks too. A suffix only counts if at least a fifth of the `images` have it.
        """
        by_folders = defaultdict(list)
        for paths in self._by_stem.values():
            for mask, image in itertools.permutations(paths, 2):
                by_folders[os.path.dirname(mask), os.path.dirname(image)].append((mask, image))
        common = [self._by_suffix[word] for word, n in self._suffixes.items() if 5 * n >= images]
        for pairs in (*by_folders.values(), *common):
            if len(pairs) > 1 and all(itertools.starmap(self._is_mask_of, pairs)):
                return pairs[0][0]
        return None

    def _is_mask_of(self, mask_path: str, image_path: str) -> bool:
        """Return True if the first file looks like a mask and the second like its photo.

        It is not enough that the first is greyscale, because all images of a dataset may be.
        """
        if member_extension(mask_path) not in _MASK_FORMATS:
            return False
        for path in {mask_path, image_path}.difference(self._contents):
            self._contents[path] = _content_of(self._root / path)
        mask, image = self._contents[mask_path], self._contents[image_path]
        if not (mask and image and mask.is_lossless and mask.size == image.size):
            return False
        if mask.is_single_channel and not image.is_single_channel:
            return True
        return mask.colours <= _MAX_MASK_COLOURS and image.colours >= _MIN_PHOTO_COLOURS


def _content_of(path: Path) -> _Content | None:
    try:
        with PIL.Image.open(path) as image:
            is_lossless = str(image.format).lower() in _MASK_FORMATS
            colours = _MIN_PHOTO_COLOURS
            if is_lossless:
                countable = image.convert("I") if image.mode.startswith("I;") else image
                colours = len(countable.getcolors(colours) or range(colours))
            return _Content(image.size, is_lossless, len(image.getbands()) == 1, colours)
    except Exception:  # Pillow raises many types, and `pack` accepts files that do not decode.
        return None


class MaskFinder:
    """Matches masks to images. Call `pair` for each folder, then `check` for the whole tree."""

    def __init__(self, root: Path, masks_root: Path | None) -> None:
        self._root, self._masks_root = root, masks_root
        self._masks_option = f"--masks {shlex.quote(str(root))}"  # For advice in errors.
        self.members = Counter[str]()  # How many samples have each mask member.
        self._images = self._paired = 0
        # A file that was paired as a mask, although a photo could have the same name.
        self._ambiguous_mask: str | None = None
        # A greyscale or palette PNG beside an image of the same name. One is enough to raise.
        self._unpaired_mask: str | None = None
        # Counts the images by the words in their paths that suggest a mask, and keeps examples.
        self._hints = Counter[frozenset[str]]()
        self._examples: dict[frozenset[str], str] = {}
        self._content = _ContentCheck(root)

    def pair(self, prefix: str, names: list[str], has_caption: Callable[[str], bool]) -> Pairing:
        """Divide the files `names`, in the subfolder `prefix`, into images and their masks."""
        here = self._root / prefix
        pairing = Pairing({}, set(), [])
        # Maps each name by which a mask may refer to an image to the images with that name.
        bases: defaultdict[str, list[str]] = defaultdict(list)
        same_stem = _same_stem_masks(names)
        are_masks_here = self._masks_root == self._root
        matches = {name: _parse_mask_name(name) for name in names}

        # This order visits an image before the files that are named after it.
        for name in sorted(names, key=lambda n: (bool(matches[n]), len(n), n in same_stem)):
            stem = _stem(name)
            dotted = None if has_image_format(stem) else _DOTTED.fullmatch(stem)
            candidates = filter(None, (matches[name], dotted))
            found = next((each for each in candidates if each["base"] in bases), None)
            parsed = found or matches[name]
            is_mask = parsed and (
                are_masks_here or (_is_unambiguous(parsed) and not has_caption(name))
            )
            if found and not is_mask and not self._masks_root:
                raise ValueError(
                    f"{prefix + name} is named after the image {bases[found['base']][0]}, so it "
                    "could be its mask or a separate image. If such files are masks, or otherwise "
                    f"belong in that image's sample, pass {self._masks_option}. If they are "
                    "separate samples, pass --no-masks"
                )
            if found and is_mask:
                _attach(pairing, bases[found["base"]], found["word"], here / name)
                if not stem.lower().endswith(".mask"):
                    self._ambiguous_mask = self._ambiguous_mask or prefix + name
            elif not (are_masks_here and name in same_stem):
                pairing.masks[name] = {}
                if is_mask:
                    pairing.lone_masks.add(name)
                for base in {name, stem, _IMAGE_WORD.sub("", stem)}:
                    bases[base].append(name)

        if self._masks_root:
            mask_folder = self._masks_root / prefix
            is_separate = mask_folder.is_dir() and not are_masks_here
            listed = os.listdir(mask_folder) if is_separate else []
            for name in sorted(same_stem if are_masks_here else filter(has_image_format, listed)):
                if _stem(name) in bases:
                    _attach(pairing, bases[_stem(name)], "mask", mask_folder / name)
                elif (found := _parse_mask_name(name)) and found["base"] in bases:
                    _attach(pairing, bases[found["base"]], found["word"], mask_folder / name)
                elif not name.startswith("."):
                    pairing.unused.append(str(mask_folder / name))
        self._count(prefix, pairing, same_stem)
        return pairing._replace(masks=dict(sorted(pairing.masks.items(), key=_by_name)))

    def _count(self, prefix: str, pairing: Pairing, same_stem: set[str]) -> None:
        folders = {f"{name.lower()}/" for name in _MASK_FOLDER.findall(prefix)}
        self._content.add(prefix, [name for name, masks in pairing.masks.items() if not masks])
        for name, masks in pairing.masks.items():
            self.members.update(masks.keys())
            self._images += 1
            self._paired += bool(masks)
            words = {word.lower() for word in _MASK_WORD.findall(prefix + _stem(name))}
            hints = frozenset(words | folders | ({_SAME_NAME} if name in same_stem else set()))
            self._hints[hints] += 1
            self._examples.setdefault(hints, prefix + name)
            if (
                name in same_stem
                and not self._unpaired_mask
                and _is_single_channel(self._root / prefix / name)
            ):
                self._unpaired_mask = prefix + name

    def check(self) -> None:
        """Raise if masks would be packed as images, or images as masks."""
        if self._masks_root:
            if not self._paired:
                raise ValueError(
                    f"no image in {self._root} has a mask in {self._masks_root}. A mask must have "
                    "its image's name and subfolder, as in: pack data/images --masks data/masks"
                )
        elif self._ambiguous_mask and 2 * self._paired < self._images:
            raise ValueError(
                f"{self._ambiguous_mask} is named like the mask of another image, but only "
                f"{self._paired:,} of {self._images:,} images have such a file. If these are "
                f"masks, pass {self._masks_option}. If they are images of their own, pass "
                "--no-masks"
            )
        elif (
            suspect := self._unpaired_mask
            or self._likely_mask()
            or self._content.likely_mask(self._images)
        ):
            raise ValueError(
                f"{suspect} looks like a mask, but would be packed as an image. If the masks have "
                "their own folder, pack the images' folder with --masks and that folder. If 0.png "
                f"is the mask of 0.jpg in the same folder, pass {self._masks_option}. Otherwise "
                "name each mask after its image, as in 0.mask.png. If these files are not masks, "
                "pass --no-masks"
            )

    def _likely_mask(self) -> str | None:
        """Return an image whose path has a word such as "mask", and so may be a mask, or None.

        A word that is in the paths of all images, such as their top folder's name, is ignored.
        """
        common = frozenset.intersection(*self._hints) if self._hints else frozenset()
        suspects = [hints for hints, _ in self._hints.most_common() if hints != common]
        for hints in suspects:
            if any(hint.endswith("/") for hint in hints - common):
                return self._examples[hints]
        count = sum(self._hints[hints] for hints in suspects)
        # If some masks were paired, the others are reported later as masks without an image.
        if suspects and not self._paired and 5 * count >= self._images:
            return self._examples[suspects[0]]
        return None


def _attach(pairing: Pairing, images: list[str], word: str, path: Path) -> None:
    member = f"{word.lower()}.{member_extension(path.name)}"
    for image in images:
        if (other := pairing.masks[image].setdefault(member, str(path))) != str(path):
            raise ValueError(
                f"both {other} and {path} would be stored as {member} in the sample of the image "
                f"{image}; remove one of the two files"
            )


def _stem(name: str) -> str:
    return name.rpartition(".")[0]


def _by_name(item: tuple[str, object]) -> bytes:
    return os.fsencode(item[0])


def _parse_mask_name(name: str) -> re.Match[str] | None:
    return _SUFFIXED.fullmatch(_stem(name)) or _PREFIXED.fullmatch(_stem(name))


def _is_unambiguous(parsed: re.Match[str]) -> bool:
    """Return True if a file name's suffix always means a mask, unlike ".flipped" or "_alpha"."""
    return parsed.re is not _DOTTED and not parsed["word"].lower().startswith("alpha")


def _same_stem_masks(names: list[str]) -> set[str]:
    """Return the likely mask from each group of files that differ only in their extension."""
    by_stem: defaultdict[str, dict[str, str]] = defaultdict(dict)
    for name in names:
        by_stem[_stem(name)][member_extension(name)] = name
    same_stem = set()
    for files in by_stem.values():
        if len(files) > 1 and (kind := next(filter(files.__contains__, _MASK_FORMATS), None)):
            same_stem.add(files[kind])
    return same_stem


def _is_single_channel(path: Path) -> bool:
    """Return True if the file is a greyscale or palette PNG, according to its header."""
    with open(path, "rb") as file:
        head = file.read(26)
    return head.startswith(b"\x89PNG") and head[25:] in (b"\0", b"\3")
