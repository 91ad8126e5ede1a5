"""The classes of an image folder, numbered in the same way for every split of a dataset."""

import contextlib
import json
import os
import shlex
import unicodedata
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pyshard._base.member_names import as_utf8, has_image_format
from pyshard._base.strings import text_encoding
from pyshard._writing.pack_record import is_pack
from pyshard._writing.splits import is_training_split, split_groups

CLASSES_NAME = "classes.json"


def holds_images(folder: Path) -> bool:
    return any(has_image_format(file) for *_, files in os.walk(folder) for file in files)


def classes_in(folder: Path) -> list[str]:
    """Every subfolder, as for ImageFolder, except hidden ones without images, which it refuses."""
    return sorted(
        as_utf8(name)
        for name in os.listdir(folder)
        if os.path.isdir(folder / name) and (name[0] != "." or holds_images(folder / name))
    )


def comparable(name: str) -> str:
    """macOS stores the accents in folder names in another form than editors do."""
    return unicodedata.normalize("NFC", name)


def read_classes(path: Path) -> list[str]:
    """The names that `--classes` gives, in the order of their labels."""
    if path.is_dir():
        return read_classes(path / CLASSES_NAME) if is_pack(path) else classes_in(path)
    try:
        content = path.read_bytes()
        text = content.decode(text_encoding(content))
        if path.suffix.lower() == ".json":
            names = _names_in_json(json.loads(text))
        else:
            names = [line.strip().removesuffix("/") for line in text.splitlines() if line.strip()]
    except ValueError as error:
        raise ValueError(
            f"{path} cannot be read ({error}). Give --classes a UTF-8 text file with one class on "
            "each line, or a .json file with a list of names or an object of names and labels"
        ) from error
    for name, count in Counter(map(comparable, names)).items():
        if count > 1:
            raise ValueError(f"{path} lists the class {name!r} {count} times; keep one of them")
    return names


def _names_in_json(content: Any) -> list[str]:
    """Accepts a list, torchvision's class_to_idx, and Hugging Face's id2label."""
    if isinstance(content, dict):
        are_names_first = all(isinstance(label, int) for label in content.values())
        names = {str(v): k for k, v in content.items()} if are_names_first else content
        labels = [str(label) for label in range(len(content))]
        if names.keys() != set(labels):
            raise ValueError(f"its labels are not the numbers from 0 to {len(content) - 1}")
        content = [names[label] for label in labels]
    if not isinstance(content, list) or not all(isinstance(name, str) for name in content):
        raise ValueError("the names are not all strings")
    return content


def check_same_labels(classes: list[str], folder: Path, out: Path) -> None:
    """Refuse to number `classes` differently from another split of the same dataset."""
    own = list(map(comparable, classes))
    for source, names in list(_packs_beside(out, own)) or _splits_beside(folder, own):
        other = list(map(comparable, names))
        if all(a == b for a, b in zip(own, other, strict=False)):
            continue
        if set(own) <= set(other):
            fix = f"pass --classes {shlex.quote(str(source))}"
        else:
            fix = "list the classes of both in a file, and pack both with --classes FILE"
        differences = sorted(set(own) ^ set(other))
        reason = f"only one of them has {differences[0]!r}" if differences else "the order differs"
        raise ValueError(
            f"the classes of {folder} would get other labels than in {source}, because {reason}. "
            f"To use the same labels, {fix}. To number this folder on its own, pass --classes "
            f"{shlex.quote(str(folder))}"
        )


def _packs_beside(out: Path, own: list[str]) -> Iterator[tuple[Path, list[str]]]:
    """Earlier packs in the output's parent folder that have mostly the same classes."""
    for path in sorted(out.parent.glob(f"*/{CLASSES_NAME}")):
        with contextlib.suppress(OSError, ValueError):
            if path.parent != out and is_pack(path.parent):
                names = read_classes(path)
                shared = set(own).intersection(map(comparable, names))
                if 2 * len(shared) >= min(len(own), len(names)):
                    yield path, names


def _splits_beside(folder: Path, own: list[str]) -> Iterator[tuple[Path, list[str]]]:
    """The folders that this split must agree with. A training split decides the labels itself."""
    if is_training_split(folder.name):
        return
    with contextlib.suppress(OSError):
        beside = (path.name for path in folder.parent.iterdir() if path.is_dir())
        group = next((names for names in split_groups(beside) if folder.name in names), [])
        for name in list(filter(is_training_split, group)) or group:
            names = classes_in(folder.parent / name)
            if not set(own).isdisjoint(map(comparable, names)):
                yield folder.parent / name, names
