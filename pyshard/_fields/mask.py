"""The field for class maps, depth and other values that must not be blended."""

import copy
from collections.abc import Collection, Mapping, Sequence
from numbers import Real
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray

from pyshard import _core
from pyshard._base import checks
from pyshard._base.errors import DataError
from pyshard._base.modes import plain_modes
from pyshard._base.released import public
from pyshard._base.types import Transform
from pyshard._core import Motion
from pyshard._fields import decoding, pillow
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
from pyshard._fields.geometry import Geometry
from pyshard._fields.image import (
    DEFAULT_MAX_PIXELS,
    Image,
    check_leader,
    check_own_moves,
    checked_follow,
    checked_upright,
    leader_geometry,
    leader_size,
    misalignment,
)
from pyshard._fields.images import Images
from pyshard._fields.move_check import MoveCheck
from pyshard.transforms._motion import Move, first_with, python_moves
from pyshard.transforms._program import step_name
from pyshard.transforms._watch import Watch


@public
class Mask(MemberField):
    """The values that an image or an .npy member stores, as a height x width tensor.

    They may be palette indices, integers of 8, 16 or 32 bits, or floats.

    Args:
        source: The member's extension, or several as "png;npy".
        follow: The name of an image field. The mask takes its crops, resizes, pads, flips, warps
            and EXIF rotation, by nearest neighbour. By default it follows the dataset's only
            image, if that is cropped, padded, flipped or rotated, or resized at random. With
            False it stays as it is stored.
        upright: Whether the mask was drawn after the image's EXIF rotation, as a viewer shows the
            image. Without it, a sample is bad if its sizes do not show the answer.
        fill: For what a pad or a warp brings in, such as 255 for "ignore".
        dtype: The tensor's type. A stored value that it cannot hold is an error.
        transform: Takes the tensor, after it has followed. It must not move pixels at random.
        default: Stands in for a missing member. If it follows, a number fills a whole mask.

    Example:
        image = pyshard.Image("jpg", transform=T.RandomCrop(64))
        fields = {"image": image, "mask": pyshard.Mask("mask.png", follow="image")}
        assert pyshard.ShardDataset("demo/mixed", fields)[0]["mask"].shape == (64, 64)
    """

    _finishes_last = True
    _upright: bool | None = None
    _watch: Watch | None = None

    @plain_modes()
    def __init__(
        self,
        source: str | Sequence[str] = "png",
        *,
        follow: str | int | Literal[False] | None = None,
        upright: bool | None = None,
        fill: float = 0,
        dtype: torch.dtype = torch.int64,
        transform: Transform | None = None,
        default: Any = NO_DEFAULT,
    ) -> None:
        super().__init__(source, default)
        if decoding.check_dtype(dtype) is None or dtype.is_complex:
            raise TypeError(f"dtype must be a real torch dtype, as torch.float32, not {dtype!r}")
        self._follow, self._dtype, self._fill = checked_follow(follow), dtype, fill
        self._upright = checked_upright(upright, may_follow=follow is not False)
        self._transform = checks.optional_callable("transform", transform)
        if not isinstance(fill, Real):
            raise TypeError(f"fill must be a number, not {fill!r}")
        for name, value in (("fill", fill), ("default", default)):
            if isinstance(value, Real) and decoding.all_typed([value], dtype) is None:
                raise ValueError(f"{name}={value!r} does not fit dtype={dtype}")

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_watch"}

    def __repr__(self) -> str:
        parts = [repr(";".join(self._named))]
        parts += [] if self._follow is None else [f"follow={self._follow!r}"]
        parts += [] if self._upright is None else [f"upright={self._upright}"]
        parts += [] if self._transform is None else [f"python=[{step_name(self._transform)}]"]
        return f"Mask({', '.join(parts)})"

    def _follows(self) -> Sequence[Any]:
        return [] if self._follow is None or self._follow is False else [self._follow]

    @property
    def _infers_leader(self) -> bool:
        return self._follow is None

    def _reserved_members(self) -> Collection[str]:
        return self._sources

    def _leader(self, name: Any, fields: Mapping[Any, Field]) -> Any:
        """The name of the image that it follows, or None."""
        if self._follow is not None:
            return None if self._follow is False else self._follow
        images = {n: f._image if isinstance(f, Images) else f for n, f in fields.items()}
        leaders = {n: f for n, f in images.items() if isinstance(f, Image) and not f._follows()}
        moved = [(n, step) for n, image in leaders.items() if (step := _misaligning_step(image))]
        if not moved:
            return None
        leader, step = moved[0]
        image = leaders[leader]
        if len(leaders) > 1:
            obstacle = (
                f"it could belong to any of the fields {list(leaders)}. Pass follow= to name one"
            )
        elif image is not fields[leader] or image._program.views:
            obstacle = (
                "it cannot follow several images. Give each one a field and a mask of its own"
            )
        elif late := next((move for move in image._moves if not move.is_native), None):
            obstacle = (
                f"it cannot follow {late.name}, which runs in or after Python. Use native steps to "
                "move pixels, and put other Python steps into the dataset's transform="
            )
        elif self._may_move_itself(image):
            obstacle = (
                "its own transform may already make up for that. "
                f"Pass follow={leader!r} to apply the image's moves before that transform"
            )
        elif any(isinstance(f, Geometry) and leader in f._follows() for f in fields.values()):
            obstacle = (
                "your code may already align it by that image's Geometry. "
                f"Pass follow={leader!r} if your code does not move the mask"
            )
        else:
            return leader
        raise ValueError(
            f"field {name!r} may be misaligned by {step} in field {leader!r}, and {obstacle}, or "
            "pass follow=False to keep the mask as it is stored"
        )

    def _may_move_itself(self, image: Image) -> bool:
        """A function can repeat the image's fixed moves, but not its random ones."""
        own = python_moves(self._transform)
        is_random = first_with(image._moves, Motion.random) is not None
        return bool(first_with(own, ~Motion.unknown) if is_random else own)

    def _check(self, name: Any, fields: Mapping[Any, Field]) -> None:
        own = python_moves(self._transform)
        images = [n for n, field in fields.items() if isinstance(field, Image)]
        if (leader := self._leader(name, fields)) is not None:
            check_leader(name, leader, self._upright, fields)
            check_own_moves(name, own, leader, fields)
        elif images and self._upright:
            raise ValueError(
                f"field {name!r} has upright=True, but no image is rotated to match it. Give the "
                "image exif_orientation=True"
            )
        elif images and self._follow is None and first_with(own, Motion.random):
            check_own_moves(name, own, images[0], fields)
        if not self._dtype.is_floating_point and (move := next(filter(_blends, own), None)):
            raise ValueError(
                f"field {name!r}: {move.name} in its transform would blend the mask's values into "
                "other classes. Give that step nearest-neighbour interpolation, or pass "
                "dtype=torch.float32 if the values may be blended"
            )

    def _version(self) -> object:
        if self._watch is None or self._watch.sees_change():
            self._watch = Watch(self._transform)
        return self._watch

    def _editable_steps(self) -> object:
        return self._transform

    def _python_step(self) -> object:
        return self._transform

    @plain_modes()
    def _native_work(self, setting: Setting) -> NativeWork:
        leader = self._leader(setting.name, setting.fields)
        size = leader_size(leader, setting)
        levels = torch.arange(256).to(self._dtype)
        fitting = int((levels.double() == torch.arange(256)).cumprod(0).sum())
        fill = torch.tensor([self._fill], dtype=self._dtype)
        mask = _core.MaskPipeline(
            _bytes(fill), _bytes(levels[:fitting]), size, DEFAULT_MAX_PIXELS, self._upright
        )
        slots = None
        if size is not None and self._transform is None:
            slots = SlotShape((((size.height, size.width), self._dtype),), False, False)
        check = None
        if leader is not None and first_with(python_moves(self._transform), Motion.unknown):
            check = MoveCheck(on_flip=misalignment(leader), on_crop=misalignment(leader))
        return NativeWork(mask=mask, slots=slots, leader=leader, compiled=(size, check))

    def _finish(self, rows: Rows, name: Any) -> list[Any]:
        values = rows.outcomes(name)
        if all(value is True for value in values):
            return [IN_SLOT] * len(values)
        sources, work = rows.sources(name), rows.native[name]
        mask, (size, check) = work.mask, work.compiled
        leader_of = leader_geometry(rows, work.leader)
        assert mask is not None

        def decode(i: int) -> None:
            data = self._unpacked(sources[i], values[i])
            array, is_rotated = _stored_values(data, mask)
            stored = _held_by(self._dtype, array)
            content = stored.contiguous().view(torch.uint8).numpy().reshape(*stored.shape, -1)
            if (leader := leader_of(i)) and is_rotated:
                leader = leader.without_rotation()
            values[i] = mask.run_on_values(content, leader, rows.slots(name, i))

        def finish(i: int) -> None:
            if (value := values[i]) is None:
                value = copy.deepcopy(self._default)
                if isinstance(value, Real) and work.leader is not None:
                    whole = size or leader_of(i).size  # type: ignore[union-attr]
                    value = torch.tensor(value, dtype=self._dtype).repeat(whole.height, whole.width)
            elif isinstance(value, list):
                ((flat, *shape),) = value
                value = torch.from_numpy(flat).view(self._dtype).view(shape)
            else:  # It is in its slot, or has failed.
                values[i] = IN_SLOT if value is True else None
                return
            if value is not None and (transform := self._transform) is not None:
                value = check.run(transform, transform, value) if check else transform(value)
            values[i] = value

        left = [i for i, value in enumerate(values) if isinstance(value, (bytes, str))]
        on_threads(rows, decode, left, sources, rows.threads)
        on_threads(rows, finish, range(len(values)), sources, 1)
        return values


def _misaligning_step(image: Image) -> str | None:
    """What may misalign the image with a mask that stays as stored. A fixed resize does not.

    An unknown Python step is no evidence of a move. The image's `MoveCheck` watches it as it runs.
    """
    if move := first_with(image._moves, ~(Motion.resize | Motion.unknown)):
        return move.name
    return "exif_orientation=True" if image._exif_orientation else None


def _blends(move: Move) -> bool:
    interpolation = getattr(move.step, "interpolation", "nearest")
    return getattr(interpolation, "value", interpolation) not in ("nearest", "nearest-exact", 0)


def _bytes(values: torch.Tensor) -> bytes:
    return values.view(torch.uint8).numpy().tobytes()


def _stored_values(data: bytes, mask: _core.MaskPipeline) -> tuple[NDArray[Any], bool]:
    """The values, and whether Pillow has rotated them by the file's own orientation."""
    if data.startswith(b"\x93NUMPY"):
        values, orientation = decoding.numpy_array(data), 1
        if values.ndim == 3 and len(values) == 1:
            values = values[0]
    else:
        image, orientation = next(pillow.frames(data, mask))
        values = pillow.stored_values(image, data)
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
    return values, orientation != 1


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
