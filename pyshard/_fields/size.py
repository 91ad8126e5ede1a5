"""The field that reads only an image's header."""

from collections.abc import Sequence
from typing import Any

import torch

from pyshard import _core
from pyshard._base import checks
from pyshard._base.member_names import IMAGE_EXTENSIONS
from pyshard._base.released import public
from pyshard._base.types import Transform
from pyshard._fields import decoding, pillow
from pyshard._fields.field import NO_DEFAULT, NativeWork, Setting, Stack
from pyshard._fields.value import ValueField, findings


@public
class Size(ValueField):
    """An image's height and width as two integers, from its header alone.

    With `exif_orientation`, they are those of the image once it is turned upright.
    """

    _takes_any = "image extension"

    def __init__(
        self,
        source: str | Sequence[str] = IMAGE_EXTENSIONS,
        *,
        exif_orientation: bool = False,
        transform: Transform | None = None,
        default: Any = NO_DEFAULT,
    ) -> None:
        super().__init__(source, transform, default)
        self._exif_orientation = checks.flag("exif_orientation", exif_orientation)

    def _arguments(self) -> list[str]:
        return [] if self._named == IMAGE_EXTENSIONS else super()._arguments()

    def _native_work(self, setting: Setting) -> NativeWork:
        return NativeWork(probe=_core.size_probe(self._exif_orientation))

    def _decode(self, data: bytes) -> torch.Tensor:
        return self._found(pillow.size_of(data, self._exif_orientation))

    def _found(self, value: Any) -> torch.Tensor:
        return torch.tensor(value, dtype=torch.int64)

    def _decode_all(self, outcomes: list[Any]) -> Stack | None:
        sizes = findings(outcomes)
        return None if sizes is None else Stack.of(self._found(sizes))

    def _default_value(self) -> Any:
        return decoding.typed(self._default, torch.int64).clone()
