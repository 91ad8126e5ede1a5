"""The field for samples with several images."""

import copy
import fnmatch
import itertools
import re
from collections.abc import Collection, Hashable, Sequence
from typing import Any

import numpy as np
import torch

from pyshard import _core
from pyshard._base.released import public
from pyshard._base.types import Ints
from pyshard._fields.field import NO_DEFAULT, Field, MemberField, NativeWork, Rows, Setting, Several
from pyshard._fields.image import Image


@public
class Images(MemberField):
    """Every member that matches `source`, as a list of images for each sample.

    A batch holds a list of those lists. The images of one sample take the same random draws.

    Args:
        source: A pattern for what follows the key's dot, or several as "*.jpg;*.png". "*.jpg" takes
            "jpg", "2.jpg" and "left.jpg". Members come in natural order, so 2 is before 10.
        default: Stands in for the list, where no member matches.

    The other options are those of `Image`, except for `follow`.
    """

    _batches_as_list = True
    _takes_patterns = True

    def __init__(
        self, source: str | Sequence[str] = "*.jpg", *, default: Any = NO_DEFAULT, **options: Any
    ) -> None:
        if "follow" in options:
            raise TypeError("Images cannot follow; give each member a pyshard.Image(follow=...)")
        super().__init__(source, default)
        self._image = Image(default=None, **options)
        self._sources, self._channels_last = (), self._image._channels_last

    def __repr__(self) -> str:
        rest = repr(self._image).removeprefix("Image(")
        return f"Images({';'.join(self._named)!r}{'' if rest == ')' else ', '}{rest}"

    def _among(self, members: Collection[str]) -> Field:
        def matches(member: str) -> bool:
            names = member, f".{member}"
            return any(fnmatch.fnmatchcase(n, pattern) for n in names for pattern in self._named)

        bound = copy.copy(self)
        bound._sources = tuple(sorted(filter(matches, members), key=_natural))
        return bound

    def _python_step(self) -> object:
        return self._image._python_step()

    def _begin_pass(self) -> None:
        self._image._begin_pass()

    def _version(self) -> object:
        return self._image._version()

    def _native_work(self, setting: Setting) -> NativeWork:
        return self._image._native_work(setting)._replace(slots=None, takes_all=True)

    def _finish(self, rows: Rows, name: Any) -> list[Any]:
        counts = rows.member_counts(name)
        members: Any = _Members(rows, np.repeat(np.arange(len(counts)), counts))
        images = iter(self._image._finish(members, name) if self._sources else ())
        found = [Several(itertools.islice(images, count)) for count in counts]
        return [each if each and each[0] is not None else self._instead() for each in found]

    def _instead(self) -> Any:
        default = copy.deepcopy(self._default)
        return Several(default) if type(default) is list else default


class _Members:
    """Rows, with one for each member rather than for each sample."""

    def __init__(self, rows: Rows, owners: Ints) -> None:
        self._rows, self._owners = rows, owners.tolist()
        self.seeds = rows.seeds[owners]

    def __getattr__(self, name: str) -> Any:
        return getattr(self._rows, name)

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
