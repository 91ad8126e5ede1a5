"""The field for samples with several images."""

import copy
import fnmatch
import itertools
import re
from collections.abc import Collection, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from pyshard import _core
from pyshard._base.errors import DataError
from pyshard._base.member_names import IMAGE_EXTENSIONS
from pyshard._base.released import public
from pyshard._fields import pillow
from pyshard._fields.field import (
    NO_DEFAULT,
    Field,
    MemberField,
    NativeWork,
    Rows,
    Setting,
    Several,
    on_threads,
)
from pyshard._fields.image import Image

_ANY_IMAGE = tuple(f"*.{extension}" for extension in IMAGE_EXTENSIONS)


@public
class Images(MemberField):
    """Every member that matches `source`, as a list of images for each sample.

    A batch holds a list of those lists. The images of one sample take the same random draws. A
    TIFF gives each of its pages, and an animation each of its frames.

    Args:
        source: A pattern for what follows the key's dot, or several as "*.jpg;*.png". "*.jpg" takes
            "jpg", "2.jpg" and "left.jpg". Members come in natural order, so 2 is before 10. By
            default, every member with an image extension that no `Mask` or follower names.
        default: Stands in for the list, where no member matches.

    The other options are those of `Image`, except for `follow`. `max_pixels` limits the sum over a
    member's pages or frames.
    """

    _batches_as_list = True
    _takes_patterns = True

    def __init__(
        self, source: str | Sequence[str] = _ANY_IMAGE, *, default: Any = NO_DEFAULT, **options: Any
    ) -> None:
        if "follow" in options:
            raise TypeError("Images cannot follow; give each member a pyshard.Image(follow=...)")
        super().__init__(source, default)
        self._image = Image(default=None, **options)
        self._sources, self._channels_last = (), self._image._channels_last

    def __repr__(self) -> str:
        parts = [] if self._named == _ANY_IMAGE else [repr(";".join(self._named))]
        parts += [f"except {';'.join(self._avoided)!r}"] if self._avoided else []
        parts += filter(None, [repr(self._image).removeprefix("Image(").removesuffix(")")])
        return f"Images({', '.join(parts)})"

    def _avoiding(self, reserved: Collection[str]) -> Field:
        if self._named != _ANY_IMAGE:
            return self
        field = copy.copy(self)
        names = {member.removesuffix(".gz") for member in reserved}
        field._avoided = tuple(sorted(names.union(self._avoided)))
        return field

    def _among(self, members: Collection[str]) -> Field:
        def matches(member: str) -> bool:
            if (plain := member.removesuffix(".gz")) in self._avoided:
                return False
            names = member, f".{member}", plain, f".{plain}"
            return any(fnmatch.fnmatchcase(n, pattern) for n in names for pattern in self._named)

        bound = copy.copy(self)
        bound._sources = tuple(sorted(filter(matches, members), key=_natural))
        return bound

    def _python_step(self) -> object:
        return self._image._python_step()

    def _version(self) -> object:
        return self._image._version()

    def _editable_steps(self) -> object:
        return self._image._editable_steps()

    def _native_work(self, setting: Setting) -> NativeWork:
        work = self._image._native_work(setting, all_frames=True)
        return work._replace(slots=None, takes_all=True)

    def _finish(self, rows: Rows, name: Any) -> list[Any]:
        found = [Several() for _ in rows.seeds]
        if self._sources:
            items = self._decode_frames(rows, name)
            item_rows: Any = _ItemRows(rows, items)
            for item, image in zip(items, self._image._finish(item_rows, name), strict=True):
                found[item.owner].append(image)
        return [each if each and each[0] is not None else self._instead() for each in found]

    def _decode_frames(self, rows: Rows, name: Any) -> "list[_Item]":
        """An item for each member, or for each of its frames if it was left to Pillow."""
        counts, sources = rows.member_counts(name), rows.sources(name)
        owners = np.repeat(np.arange(len(counts)), counts).tolist()
        members = list(map(_Item, owners, sources, rows.outcomes(name), rows.encoded(name)))
        work, limit = rows.native[name], self._image._max_pixels
        frames = [[member] for member in members]

        def decode(i: int) -> None:
            assert work.pipeline is not None
            frames[i], pixels = [], 0
            data = self._unpacked(sources[i], members[i].outcome)
            for frame in pillow.frames(data, work.pipeline):
                if (pixels := pixels + frame.image.height * frame.image.width) > limit:
                    raise DataError(f"its frames have more than max_pixels={limit} pixels in all")
                decoded = self._image._decoded(frame, work.compiled.rotates)
                frames[i].append(members[i]._replace(outcome=decoded))

        left = [i for i, member in enumerate(members) if isinstance(member.outcome, bytes)]
        member_rows: Any = _ItemRows(rows, members)
        on_threads(member_rows, decode, left, sources, rows.threads)
        return list(itertools.chain(*frames))

    def _instead(self) -> Any:
        default = copy.deepcopy(self._default)
        return Several(default) if type(default) is list else default


class _Item(NamedTuple):
    """A member of a sample, or one frame of a member."""

    owner: int  # The sample's row.
    source: str
    outcome: Any
    encoded: bytes


class _ItemRows:
    """Rows, with one for each item rather than for each sample."""

    def __init__(self, rows: Rows, items: list[_Item]) -> None:
        self._rows, self._items = rows, items
        self._owners = [item.owner for item in items]
        self.seeds = rows.seeds[self._owners]

    def __getattr__(self, name: str) -> Any:
        return getattr(self._rows, name)

    def outcomes(self, name: Any) -> list[Any]:
        return [item.outcome for item in self._items]

    def sources(self, name: Any) -> list[str]:
        return [item.source for item in self._items]

    def encoded(self, name: Any) -> list[bytes]:
        return [item.encoded for item in self._items]

    def geometry(self, name: Any) -> list[list[_core.Geometry]]:
        return [[] for _ in self._items]

    def slots(self, name: Any, i: int) -> tuple[()]:
        return ()

    def room(
        self, name: Any, i: int, key: Hashable | None, shape: Sequence[int], dtype: torch.dtype
    ) -> Any:
        return self._rows.room(name, self._owners[i], None, shape, dtype)

    def start(self, i: int, where: str, job: _core.Job) -> None:
        self._rows.start(self._owners[i], where, job)

    def fail(self, i: int, where: str, error: Exception) -> None:
        self._rows.fail(self._owners[i], where, error)


def _natural(member: str) -> tuple[list[Any], str]:
    parts = re.split(r"([0-9]+)", member)
    return [int(part) if n % 2 else part for n, part in enumerate(parts)], member
