"""The field for class maps, depth and other values that must not be blended."""

import copy
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from pyshard import _core
from pyshard._base import checks
from pyshard._base.errors import DataError, warn
from pyshard._base.modes import plain_modes
from pyshard._base.released import public
from pyshard._base.types import Transform
from pyshard._fields import decoding, leading, pillow
from pyshard._fields.field import (
    IN_SLOT,
    NO_DEFAULT,
    Field,
    MemberField,
    NativeWork,
    Rows,
    Setting,
    SlotShape,
    on_threads,
)
from pyshard._fields.image import (
    DEFAULT_MAX_PIXELS,
    Image,
    check_leader,
    leader_geometry,
    leader_size,
)
from pyshard.transforms._program import step_name


@public
class Mask(MemberField):
    """The values that an image or an .npy member stores, as a height x width tensor.

    They may be palette indices, integers of 8, 16 or 32 bits, or floats.

    Args:
        source: The member's extension, or several as "png;npy".
        follow: The name of an image field. The mask takes its crops, resizes, pads, flips, warps
            and EXIF turn, by nearest neighbour.
        fill: For what a pad or a warp brings in, such as 255 for "ignore".
        dtype: The tensor's type. A stored value that it cannot hold is an error.
        transform: Takes the tensor, after it has followed.
        default: Stands in for a missing member. With `follow`, a number fills a whole mask.

    Example:
        image = pyshard.Image("jpg", transform=T.RandomCrop(64))
        fields = {"image": image, "mask": pyshard.Mask("mask.png", follow="image")}
        assert pyshard.ShardDataset("demo/mixed", fields)[0]["mask"].shape == (64, 64)
    """

    @plain_modes()
    def __init__(
        self,
        source: str | Sequence[str] = "png",
        *,
        follow: str | int | None = None,
        fill: float = 0,
        dtype: torch.dtype = torch.int64,
        transform: Transform | None = None,
        default: Any = NO_DEFAULT,
    ) -> None:
        super().__init__(source, default)
        if decoding.check_dtype(dtype) is None or dtype.is_complex:
            raise TypeError(f"dtype must be a real torch dtype, as torch.float32, not {dtype!r}")
        self._follow, self._dtype, self._fill = follow, dtype, fill
        self._transform = checks.optional_callable("transform", transform)
        if not isinstance(fill, Real):
            raise TypeError(f"fill must be a number, not {fill!r}")
        for name, value in (("fill", fill), ("default", default)):
            if isinstance(value, Real) and decoding.all_typed([value], dtype) is None:
                raise ValueError(f"{name}={value!r} does not fit dtype={dtype}")

    def __repr__(self) -> str:
        parts = [repr(";".join(self._named))]
        parts += [] if self._follow is None else [f"follow={self._follow!r}"]
        parts += [] if self._transform is None else [f"python=[{step_name(self._transform)}]"]
        return f"Mask({', '.join(parts)})"

    def _follows(self) -> Sequence[Any]:
        return [] if self._follow is None else [self._follow]

    def _check(self, name: Any, fields: Mapping[Any, Field]) -> None:
        check_leader(name, self._follow, fields)
        images = {n: field for n, field in fields.items() if isinstance(field, Image)}
        moved = [n for n, image in images.items() if leading.drawn_moves(image._program)]
        if self._follow is None and moved:
            warn(
                f"field {name!r} does not take the random crops and flips of field {moved[0]!r}; "
                f"to keep them aligned, pass follow={moved[0]!r}"
            )
        if moves := leading.steps_like([self._transform], "Crop|Flip|Resize|Rotat|Affine"):
            warn(
                f"field {name!r}: {moves[0]} in a Mask's own transform moves it apart from its "
                "image, and may blend its values; put that step in the image's, and use follow="
            )

    def _python_step(self) -> object:
        return self._transform

    @plain_modes()
    def _native_work(self, setting: Setting) -> NativeWork:
        size = leader_size(self._follow, setting)
        levels = torch.arange(256).to(self._dtype)
        fitting = int((levels.double() == torch.arange(256)).cumprod(0).sum())
        fill = torch.tensor([self._fill], dtype=self._dtype)
        mask = _core.MaskPipeline(_bytes(fill), _bytes(levels[:fitting]), size, DEFAULT_MAX_PIXELS)
        slots = None
        if size is not None and self._transform is None:
            slots = SlotShape((((size.height, size.width), self._dtype),), False, False)
        return NativeWork(mask=mask, slots=slots, leader=self._follow, compiled=size)

    def _finish(self, rows: Rows, name: Any) -> list[Any]:
        values = rows.outcomes(name)
        if all(value is True for value in values):
            return [IN_SLOT] * len(values)
        sources, mask = rows.sources(name), rows.native[name].mask
        leader_of = leader_geometry(rows, self._follow)
        assert mask is not None

        def decode(i: int) -> None:
            data = self._unpacked(sources[i], values[i])
            stored = _held_by(self._dtype, _stored_values(data, mask))
            content = stored.contiguous().view(torch.uint8).numpy().reshape(*stored.shape, -1)
            values[i] = mask.run_on_values(content, leader_of(i), rows.slots(name, i))

        def finish(i: int) -> None:
            if (value := values[i]) is None:
                value = self._default_value(i, leader_of, rows.native[name].compiled)
            elif isinstance(value, list):
                ((flat, *size),) = value
                value = torch.from_numpy(flat).view(self._dtype).view(size)
            else:  # It is in its slot, or has failed.
                values[i] = IN_SLOT if value is True else None
                return
            values[i] = (
                value if value is None or self._transform is None else self._transform(value)
            )

        left = [i for i, value in enumerate(values) if isinstance(value, (bytes, str))]
        on_threads(rows, decode, left, sources, rows.threads)
        on_threads(rows, finish, range(len(values)), sources, 1)
        return values

    def _default_value(self, i: int, leader_of: Any, size: _core.Size | None) -> Any:
        """`size` is that of all its leader's images, if they have one."""
        if not isinstance(self._default, Real) or self._follow is None:
            return copy.deepcopy(self._default)
        size = size or leader_of(i).size
        whole = torch.tensor(self._default, dtype=self._dtype).expand(size.height, size.width)
        return whole.clone()


def _bytes(values: torch.Tensor) -> bytes:
    return values.view(torch.uint8).numpy().tobytes()


def _stored_values(data: bytes, mask: _core.MaskPipeline) -> NDArray[Any]:
    is_array = data.startswith(b"\x93NUMPY")
    values = decoding.numpy_array(data) if is_array else pillow.stored_values(data, mask)
    if values.ndim == 3 and is_array and len(values) == 1:
        values = values[0]
    if values.ndim == 3 and values.size and values.shape[2] <= 4:  # Grey, saved as colour.
        colours = 3 if values.shape[2] > 2 else 1
        levels, alpha = values[..., :colours], values[..., colours:]
        if not (levels == levels[..., :1]).all() or not (alpha == alpha[:1, :1]).all():
            raise DataError(
                "it has colours or transparency, and a mask has one value a pixel; store indices, "
                'or read it with pyshard.Image(follow=...) after steps with interpolation="nearest"'
            )
        values = values[..., 0]
    if values.ndim != 2 or values.dtype.kind not in "biuf":
        raise DataError(f"a mask is height x width numbers, not {values.shape} of {values.dtype}")
    return values


def _held_by(dtype: torch.dtype, values: NDArray[Any]) -> torch.Tensor:
    """Floats may be rounded to other floats. Nothing else may change."""
    if (
        values.dtype.kind == "u"
        and values.dtype.itemsize == 8
        and (most := values.max(initial=0)) >= 2**63
    ):
        raise DataError(f"it holds {most}, which does not fit torch.int64")
    if values.dtype.kind == "u" and values.dtype.itemsize > 1:  # torch can do little with those.
        values = values.astype(np.int32 if values.dtype.itemsize == 2 else np.int64)
    stored = torch.from_numpy(np.array(values, values.dtype.newbyteorder("=")))
    result = stored.to(dtype)
    if stored.is_floating_point() and dtype.is_floating_point:
        changed = result.isinf() != stored.isinf()
    elif not stored.is_floating_point() and dtype in (stored.dtype, torch.int64):
        return result
    else:
        changed = (result.double() != stored.double()) | (result.to(stored.dtype) != stored)
    if changed.any():
        raise DataError(
            f"it holds {stored[changed][0].item()!r}, which does not fit {dtype}; give Mask a "
            f"dtype= that does, as torch.{'float32' if stored.is_floating_point() else 'int64'}"
        )
    return result
