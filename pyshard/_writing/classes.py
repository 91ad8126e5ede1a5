"""Gives each class of an image folder a label, which is the same in train, val and test."""

import contextlib
import json
import os
import re
import shlex
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from pyshard._base.formats import as_utf8
from pyshard._base.image_formats import has_image_format
from pyshard._base.strings import text_encoding
from pyshard._writing.output_folder import is_pack

CLASSES_NAME = "classes.json"
_MAX_FILE_BYTES = 64 << 20
_SPLIT_NAME = re.compile(
    r"(.*[ ._-]|)(train(?:ing)?|val(?:id|idation)?|test(?:ing)?|dev|eval)"
    r"((?:set)?(?:[\d ._-].*)?|(?-i:(?<=[a-z])[A-Z]))",  # The capital is for trainA and testA.
    re.IGNORECASE,
)


def contains_images(folder: Path) -> bool:
    return any(has_image_format(file) for *_, files in os.walk(folder) for file in files)


def classes_in(folder: Path) -> list[str]:
    """Return a folder's classes: its sorted subfolders, as in torchvision's ImageFolder.

    Hidden subfolders without images are left out. ImageFolder would raise an error for them.
    """
    return sorted(
        as_utf8(name)
        for name in os.listdir(folder)
        if os.path.isdir(folder / name) and (name[0] != "." or contains_images(folder / name))
    )


def normalize_name(name: str) -> str:
    """Normalise a class name for comparison, since macOS and editors encode accents differently."""
    return unicodedata.normalize("NFC", name)


def read_classes_file(path: Path) -> bytes:
    """Return the bytes of a file of class names. Raise ValueError if it is too large."""
    with path.open("rb") as file:
        content = file.read(_MAX_FILE_BYTES + 1)
    if len(content) > _MAX_FILE_BYTES:
        raise ValueError(f"it is over the limit of {_MAX_FILE_BYTES >> 20} MiB for class names")
    return content


def read_classes(path: Path) -> list[str]:
    """Return the class names from the file or folder given to `--classes`, in label order."""
    if path.is_dir():
        return read_classes(path / CLASSES_NAME) if is_pack(path) else classes_in(path)
    try:
        content = read_classes_file(path)
        text = content.decode(text_encoding(content))
        if path.suffix.lower() == ".json":
            names = _names_in_json(json.loads(text))
        else:
            names = [line.strip().removesuffix("/") for line in text.splitlines() if line.strip()]
    except (ValueError, RecursionError) as error:
        raise ValueError(
            f"{path} cannot be read ({error}). Give --classes a UTF-8 text file with one class on "
            "each line, or a .json file with a list of names or an object of names and labels"
        ) from error
    for name, count in Counter(map(normalize_name, names)).items():
        if count > 1:
            raise ValueError(f"{path} lists the class {name!r} {count} times; keep one of them")
    return names


def _names_in_json(content: Any) -> list[str]:
    """Return class names from a list, torchvision's class_to_idx or Hugging Face's id2label."""
    if isinstance(content, dict):
        are_names_first = all(isinstance(label, int) for label in content.values())
        names = {str(v): k for k, v in content.items()} if are_names_first else content
        labels = [str(label) for label in range(len(content))]
        if names.keys() != set(labels):
            raise ValueError(
                f"its labels are not the numbers from 0 to {len(content) - 1}, each used once"
            )
        content = [names[label] for label in labels]
    if not isinstance(content, list) or not all(isinstance(name, str) for name in content):
        raise ValueError("the class names are not all strings")
    return content


def check_same_labels(classes: list[str], folder: Path, out: Path) -> None:
    """Raise if `classes` would get other integer labels than in a sibling split, such as train."""
    own = list(map(normalize_name, classes))
    for source, names in list(_packs_beside(out, own)) or _splits_beside(folder, own):
        other = list(map(normalize_name, names))
        if all(a == b for a, b in zip(own, other, strict=False)):
            continue
        if set(own) <= set(other):
            fix = f"pass --classes {shlex.quote(str(source))}"
        else:
            fix = "list the classes of both in a file, and pack both with --classes FILE"
        differences = sorted(set(own) ^ set(other))
        reason = f"only one of them has {differences[0]!r}" if differences else "the order differs"
        raise ValueError(
            f"the classes of {folder} would get different labels than in {source}, because "
            f"{reason}. To use the same labels, {fix}. To number this folder's classes "
            f"independently, pass --classes {shlex.quote(str(folder))}"
        )


def _packs_beside(out: Path, own: list[str]) -> Iterator[tuple[Path, list[str]]]:
    """Find earlier `pyshard pack` outputs next to `out` that have many of the classes in `own`.

    Yields the path of each one's classes.json, and the class names in it.
    """
    for path in sorted(out.parent.glob(f"*/{CLASSES_NAME}")):
        with contextlib.suppress(OSError, ValueError):
            if path.parent != out and is_pack(path.parent):
                names = read_classes(path)
                shared = set(own).intersection(map(normalize_name, names))
                if 2 * len(shared) >= min(len(own), len(names)):
                    yield path, names


def _splits_beside(folder: Path, own: list[str]) -> Iterator[tuple[Path, list[str]]]:
    """Yield the sibling folders whose class labels `folder` must match, each with its class names.

    For example, val must match train. Nothing is yielded for a training folder, because that
    defines the labels.
    """
    if _is_training_split(folder.name):
        return
    with contextlib.suppress(OSError):
        beside = (path.name for path in folder.parent.iterdir() if path.is_dir())
        group = next((names for names in split_groups(beside) if folder.name in names), [])
        for name in list(filter(_is_training_split, group)) or group:
            names = classes_in(folder.parent / name)
            if not set(own).isdisjoint(map(normalize_name, names)):
                yield folder.parent / name, names


def split_groups(names: Iterable[str]) -> list[list[str]]:
    """Group the names of folders that are splits of one dataset, such as train2017 and val2017.

    Names must be equal apart from a word such as train or test. So class folders such as
    train_station and test_tube form no group.
    """
    groups = defaultdict(list)
    for name in sorted(names):
        if found := _SPLIT_NAME.fullmatch(name):
            groups[found[1].lower(), found[3].lower()].append(name)
    return [group for group in groups.values() if len(group) > 1]


def _is_training_split(name: str) -> bool:
    found = _SPLIT_NAME.fullmatch(name)
    return found is not None and found[2].lower().startswith("train")
