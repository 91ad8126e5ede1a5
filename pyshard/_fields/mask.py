"""The `Mask` field, for segmentation masks and depth maps, which must not be interpolated."""

import copy
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray

from pyshard import _core
from pyshard._base import checks
from pyshard._base.checks import Transform
from pyshard._base.errors import DataError
from pyshard._base.released import public
from pyshard._base.torch_utils import plain_modes
from pyshard._core import Motion
from pyshard._fields import decoding, pillow
from pyshard._fields.field import (
    IN_SLOT,
    NO_DEFAULT,
    BindContext,
    Field,
    FieldReader,
    MemberField,
    NativeWork,
    Samples,
    SlotShape,
)
from pyshard._fields.image import (
    DEFAULT_MAX_PIXELS,
    INFERRED,
    Image,
    LeaderGeometry,
    check_leader,
    check_own_moves,
    checked_follow,
    checked_upright,
    misalignment,
    output_size,
)
from pyshard._fields.image_info import Geometry
from pyshard._fields.images import Images
from pyshard._fields.move_check import MoveCheck
from pyshard._fields.value import member_bytes, sources_read
from pyshard.transforms._motion import Move, first_move_with, python_moves
from pyshard.transforms._program import step_name
from pyshard.transforms._watch import EditWatcher


@public
class Mask(MemberField):
    """Reads a segmentation mask or a depth map, from an image or an .npy file, as a 2-D tensor.

    The tensor is height x width, and holds the values as they are stored. They may be palette
    indices, integers of 8, 16 or 32 bits, or floats.

    Args:
        source: The file's extension, or several as "png;npy".
        channel: With "alpha", read the file's transparency, from 0 (transparent) to 255 (opaque).
            An `Image` field may read the colours of the same file.
        follow: The name of an image field. The mask gets the same crops, resizes, pads, flips,
            warps and EXIF rotation, with nearest-neighbour sampling. By default it follows the
            dataset's only image, if that is cropped, padded, flipped or rotated, or resized at
            random. With False it stays as it is stored.
        upright: Whether the mask was drawn after the image's EXIF rotation, as a viewer shows the
            image. With None, pyshard infers this from the sizes of the mask and the image, and the
            sample fails if they fit both ways.
        fill: The value of the pixels that a pad or a warp adds, such as 255 for "ignore".
        dtype: The tensor's type. A stored value that it cannot hold is an error.
        transform: A function of the tensor, applied last. It must not crop, resize, flip or warp
            the mask at random.
        default: The value for a sample without the file. If the mask follows an image, a number
            fills a whole mask.

    Example:
        image = pyshard.Image("jpg", transform=T.RandomCrop(64))
        fields = {"image": image, "mask": pyshard.Mask("mask.png", follow="image")}
        assert pyshard.ShardDataset("demo/mixed", fields)[0]["mask"].shape == (64, 64)
    """

    _upright: bool | None = None
    _channel: Literal["alpha"] | None = None

    @plain_modes()
    def __init__(
        self,
        source: str | Sequence[str] = "png",
        *,
        channel: Literal["alpha"] | None = None,
        follow: str | int | Literal[False] | None = None,
        upright: bool | None = None,
        fill: float = 0,
        dtype: torch.dtype = torch.int64,
        transform: Transform | None = None,
        default: Any = NO_DEFAULT,
    ) -> None:
        super().__init__(source, default)
        if decoding.check_dtype(dtype) is None or dtype.is_complex:
            raise TypeError(
                f"dtype must be a real torch dtype, such as torch.float32, not {dtype!r}"
            )
        if channel is not None:
            self._channel = checks.choice("channel", channel, ("alpha",))
        self._follow, self._dtype, self._fill = checked_follow(follow), dtype, fill
        self._upright = checked_upright(upright, may_follow=follow is not False)
        self._transform = checks.optional_callable("transform", transform)
        if not isinstance(fill, Real):
            raise TypeError(f"fill must be a number, not {fill!r}")
        for name, value in (("fill", fill), ("default", default)):
            if isinstance(value, Real) and decoding.all_typed([value], dtype) is None:
                raise ValueError(f"{name}={value!r} does not fit dtype={dtype}")

    def __repr__(self) -> str:
        parts = [repr(";".join(self._named))]
        parts += [] if self._channel is None else [f"channel={self._channel!r}"]
        parts += [] if self._follow is None else [f"follow={self._follow!r}"]
        parts += [] if self._upright is None else [f"upright={self._upright}"]
        parts += [] if self._transform is None else [f"python=[{step_name(self._transform)}]"]
        return f"Mask({', '.join(parts)})"

    @property
    def _phase(self) -> int:
        return 2

    @property
    def _leader(self) -> Any:
        if self._follow is None:
            return INFERRED
        return None if self._follow is False else self._follow

    def bind(self, context: BindContext) -> FieldReader:
        leader = self._find_leader(context.name, context.fields)
        self._check(context.name, leader, context.fields)
        return _MaskReader(self, leader, output_size(context.readers.get(leader)))

    def _find_leader(self, name: Any, fields: Mapping[Any, Field]) -> Any:
        """Return the name of the image field whose crops and flips the mask gets, or None."""
        if self._follow is not None:
            return self._leader
        images = {n: f._image if isinstance(f, Images) else f for n, f in fields.items()}
        leaders = {n: f for n, f in images.items() if isinstance(f, Image) and f._follow is None}
        moved = [(n, step) for n, image in leaders.items() if (step := _misaligning_step(image))]
        if not moved:
            return None
        leader, step = moved[0]
        image = leaders[leader]
        if len(leaders) > 1:
            obstacle = (
                f"it could belong to any of the fields {list(leaders)}. Pass follow= to name the "
                "image whose crops and flips the mask should get"
            )
        elif image is not fields[leader] or image._program.views:
            obstacle = (
                "that field gives several images for each sample, but a mask can get the crops and "
                "flips of only one. Use one Image field for each of them, and a Mask with follow= "
                "for each such field"
            )
        elif late := next((move for move in image._moves if not move.is_native), None):
            obstacle = (
                f"pyshard cannot repeat {late.name} on the mask, because it runs in or after a "
                "Python step. Crop, resize, flip and warp only with steps that run in C++, and put "
                "Python steps into the dataset's transform="
            )
        elif self._may_move_itself(image):
            obstacle = (
                "the mask's own transform may already make up for that misalignment. Pass "
                f"follow={leader!r} to apply the image's crops and flips before that transform"
            )
        elif any(isinstance(f, Geometry) and leader == f._leader for f in fields.values()):
            obstacle = (
                "your code may already align the mask, since a Geometry field reports that "
                f"field's crops and flips. Pass follow={leader!r} if your code does not crop or "
                "flip the mask"
            )
        else:
            return leader
        raise ValueError(
            f"field {name!r} may be misaligned by {step} in field {leader!r}, and {obstacle}, or "
            "pass follow=False to keep the mask as it is stored"
        )

    def _may_move_itself(self, image: Image) -> bool:
        """Return True if the mask's own transform may be repeating the image's crops or flips."""
        # An unknown function can repeat fixed moves, but not random ones.
        own = python_moves(self._transform)
        is_random = first_move_with(image._moves, Motion.random) is not None
        return bool(first_move_with(own, ~Motion.unknown) if is_random else own)

    def _check(self, name: Any, leader: Any, fields: Mapping[Any, Field]) -> None:
        own = python_moves(self._transform)
        images = [n for n, field in fields.items() if isinstance(field, Image)]
        if leader is not None:
            check_leader(name, leader, self._upright, fields)
            check_own_moves(name, own, leader, fields)
        elif images and self._upright:
            raise ValueError(
                f"field {name!r} has upright=True, which says that the mask was drawn after EXIF "
                "rotation, but no image is rotated to match it. Give the image "
                "exif_orientation=True"
            )
        elif images and self._follow is None and first_move_with(own, Motion.random):
            check_own_moves(name, own, images[0], fields)
        if not self._dtype.is_floating_point and (move := next(filter(_blends, own), None)):
            raise ValueError(
                f"field {name!r}: {move.name} in its transform would blend the mask's values into "
                "other classes. Give that step nearest-neighbour interpolation, or pass "
                "dtype=torch.float32 if the values may be blended. "
                "Resize a mask with pyshard.transforms.Resize, because torchvision's needs a "
                "channel dimension"
            )


class _MaskReader(FieldReader):
    @plain_modes()
    def __init__(self, field: Mask, leader: Any, size: _core.Size | None) -> None:
        self._field, self._size, dtype = field, size, field._dtype
        self.python_step = self.transform = transform = field._transform
        self.watch = EditWatcher(transform)
        # The native path converts stored bytes through a table, as far as the dtype holds them.
        levels = torch.arange(256).to(dtype)
        exact_levels = int((levels.double() == torch.arange(256)).cumprod(0).sum())
        fill = torch.tensor([field._fill], dtype=dtype)
        self._pipeline = _core.MaskPipeline(
            _bytes(fill), _bytes(levels[:exact_levels]), size, DEFAULT_MAX_PIXELS, field._upright
        )
        slots = None
        is_native = field._channel is None  # Only Pillow extracts a channel.
        if is_native and size is not None and transform is None:
            slots = SlotShape((((size.height, size.width), dtype),), False, False)
        operation = _core.mask_operation(self._pipeline) if is_native else None
        self.work = NativeWork(field._sources, operation, slots, leader)
        self._check = MoveCheck()
        if leader is not None and first_move_with(python_moves(transform), Motion.unknown):
            self._check = MoveCheck(on_flip=misalignment(leader), on_crop=misalignment(leader))

    def finish(self, samples: Samples) -> list[Any]:
        if samples.results.are_in_slots():
            return [IN_SLOT] * len(samples.indices)
        values: list[Any] = samples.results.take()
        sources, leaders = sources_read(self, samples), LeaderGeometry(samples, self.work.leader)

        def where(row: int) -> str:
            return f"member {sources[row]!r}"

        def decode(row: int) -> None:
            data = member_bytes(values[row], sources[row])
            array, is_rotated = _stored_values(data, self._pipeline, self._field._channel)
            stored = _convert_exactly(array, self._field._dtype)
            content = stored.contiguous().view(torch.uint8).numpy().reshape(*stored.shape, -1)
            if (leader := leaders.at(row)) and is_rotated:
                leader = leader.without_rotation()
            values[row] = self._pipeline.run_on_values(content, leader, samples.slots(row))

        def transform(row: int) -> None:
            if (result := values[row]) is None:
                values[row] = self._transformed(self._default_value(leaders, row))
            elif isinstance(result, _core.Decoded) and result.views:
                ((flat, *shape),) = result.views
                tensor = torch.from_numpy(flat).view(self._field._dtype).view(shape)
                values[row] = self._transformed(tensor)
            elif isinstance(result, _core.Decoded):
                values[row] = IN_SLOT

        undecoded = [
            i for i, value in enumerate(values) if isinstance(value, (bytes, _core.Failure))
        ]
        samples.for_each(decode, where, undecoded, parallel=True)
        samples.for_each(transform, where)
        return values

    def _default_value(self, leaders: LeaderGeometry, row: int) -> Any:
        value = copy.deepcopy(self._field._default)
        if not isinstance(value, Real) or self.work.leader is None:
            return value
        size = self._size or leaders.at(row).size  # type: ignore[union-attr]
        return torch.tensor(value, dtype=self._field._dtype).repeat(size.height, size.width)

    def _transformed(self, mask: Any) -> Any:
        if mask is None or (transform := self._field._transform) is None:
            return mask
        return self._check.run(transform, transform, mask) if self._check else transform(mask)


def _misaligning_step(image: Image) -> str | None:
    """Return the name of an image's step that would misalign an unchanged mask, or None.

    A resize to a fixed size does not count. Nor does a Python function that pyshard does not know,
    because `MoveCheck` tests at run time whether such a function crops or flips the image.
    """
    if move := first_move_with(image._moves, ~(Motion.resize | Motion.unknown)):
        return move.name
    return "exif_orientation=True" if image._exif_orientation else None


def _blends(move: Move) -> bool:
    interpolation = getattr(move.step, "interpolation", "nearest")
    return getattr(interpolation, "value", interpolation) not in ("nearest", "nearest-exact", 0)


def _bytes(values: torch.Tensor) -> bytes:
    return values.view(torch.uint8).numpy().tobytes()


def _stored_values(
    data: bytes, mask: _core.MaskPipeline, channel: str | None
) -> tuple[NDArray[Any], bool]:
    """Return a mask's values, and whether Pillow has already applied the file's orientation."""
    if data.startswith(b"\x93NUMPY"):
        if channel is not None:
            raise DataError("an .npy file has no alpha channel; leave channel= out of Mask()")
        values, orientation, has_alpha = decoding.numpy_array(data), 1, False
        if values.ndim == 3 and len(values) == 1:
            values = values[0]
    else:
        image, orientation = next(pillow.frames(data, mask))
        has_alpha = "A" in image.getbands()
        values = pillow.alpha_values(image) if channel else pillow.stored_values(image, data)
    if values.ndim == 3 and values.size and values.shape[2] <= 4:  # Grey, saved as colour.
        colours = 3 if values.shape[2] > 2 else 1
        levels, alpha = values[..., :colours], values[..., colours:]
        if has_alpha and not (alpha == alpha[:1, :1]).all():
            raise DataError(
                "the file has transparency, but a mask must have one value for each pixel. If the "
                'transparency is the mask, read it with pyshard.Mask(channel="alpha"). Otherwise '
                "store the mask without it"
            )
        if not (levels == levels[..., :1]).all() or not (alpha == alpha[:1, :1]).all():
            raise DataError(
                "the file has colours, but a mask must have one value for each "
                "pixel. Store class indices, or read it with pyshard.Image(follow=...) and use "
                'steps with interpolation="nearest"'
            )
        values = values[..., 0]
    if values.ndim != 2 or values.dtype.kind not in "biuf":
        raise DataError(
            "a mask must be a height x width array of numbers, but the file has shape "
            f"{values.shape} and dtype {values.dtype}"
        )
    return values, orientation != 1


def _convert_exactly(values: NDArray[Any], dtype: torch.dtype) -> torch.Tensor:
    """Convert to `dtype`. Raises if a value would change, except by rounding a float."""
    if (
        values.dtype.kind == "u"
        and values.dtype.itemsize == 8
        and (highest := values.max(initial=0)) >= 2**63
    ):
        raise DataError(f"the mask holds {highest}, which does not fit torch.int64")
    if values.dtype.kind == "u" and values.dtype.itemsize > 1:  # torch barely supports them.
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
            f"the mask holds {stored[changed][0].item()!r}, which does not fit {dtype}; give Mask "
            "a dtype= that holds it, such as "
            f"torch.{'float32' if stored.is_floating_point() else 'int64'}"
        )
    return result
