"""Detects a user's Python transform that crops or flips an image, which would misalign its mask.

A correct transform must never be refused by chance. So one is reported only if the size has
changed, or if the output is an exact flip, rotation or crop of the input that no change of colours
explains.
"""

import collections
import itertools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import PIL.Image
import torch
from numpy.typing import NDArray

from pyshard._base.errors import TransformError
from pyshard.transforms._program import step_name

# Pixels are compared on the first calls of each step, and then at intervals.
_FIRST_CALLS = 32
_CALL_INTERVAL = 128
_MIN_CHANGED_PIXELS = 64  # With fewer, noise can equal a flip by chance.
_MIN_LEVELS = 16  # With fewer, a resized image can equal a crop by chance.
_GRID_SIDE = 16


@dataclass
class MoveCheck:
    """Runs Python transforms, and raises if one resizes, crops or flips an image unexpectedly.

    Such a change would misalign a mask, for example, because pyshard cannot repeat it there.

    Each attribute is the end of the error message for one kind of change, or None to allow it.
    """

    on_new_size: str | None = None
    on_flip: str | None = None
    on_crop: str | None = None  # For a crop off the centre, where resizing is allowed.
    _calls: collections.Counter[int] = field(default_factory=collections.Counter, init=False)

    def __bool__(self) -> bool:
        return bool(self.on_new_size or self.on_flip or self.on_crop)

    def run(self, step: Any, call: Callable[[Any], Any], image: Any) -> Any:
        """Return ``call(image)``, but raise if the call resized, cropped or flipped the image.

        Only the changes for which this object has an error message are refused. `step` is the
        transform that `call` runs, which the error names.
        """
        self._calls[id(step)] = count = self._calls[id(step)] + 1
        is_due = count <= _FIRST_CALLS or count % _CALL_INTERVAL == 0
        compares = is_due and bool(self.on_flip or self.on_crop)
        if not (compares or self.on_new_size) or (size := _size_of(image)) is None:
            return call(image)
        before = np.array(_pixels_of(image)) if compares else None  # The step may work in place.
        result = call(image)
        is_patches = getattr(result, "ndim", 0) == 2 and getattr(image, "ndim", 0) != 2
        if (is_patches and isinstance(result, torch.Tensor)) or not (new_size := _size_of(result)):
            return result
        problem = None
        if self.on_new_size and new_size != size:
            problem = f"changed the height and width from {size} to {new_size}, {self.on_new_size}"
        elif before is not None and (after := _pixels_of(result)) is not None:
            problem = self._compare(before, after)
        if problem:
            raise TransformError(f"the Python step {step_name(step)} {problem}")
        return result

    def _compare(self, before: NDArray[Any], after: NDArray[Any]) -> str | None:
        if (
            before.dtype == np.uint8
            and after.dtype.kind == "f"
            and 0 <= after.min() <= after.max() <= 1
        ):
            after = np.rint(after * 255)  # Undo ToTensor.
        if before.shape == after.shape:
            if self.on_flip and _is_flipped(before, after):
                return f"flipped or rotated its input, {self.on_flip}"
        elif self.on_crop and _is_cropped_off_centre(before, after):
            return f"cropped its input off the centre, {self.on_crop}"
        return None


def _size_of(value: Any) -> tuple[int, ...] | None:
    """Return an image's height and width, or None for a value that is not an image."""
    if isinstance(value, PIL.Image.Image):
        return value.height, value.width
    return None if (pixels := _pixels_of(value)) is None else pixels.shape[:2]


def _pixels_of(value: Any) -> NDArray[Any] | None:
    """Return an image as height x width x channels, or None for a value that is not an image."""
    if isinstance(value, PIL.Image.Image):
        return np.atleast_3d(np.asarray(value))
    if isinstance(value, torch.Tensor) and value.layout == torch.strided:
        array = (value.float() if value.dtype == torch.bfloat16 else value).numpy(force=True)
        channel_axes = 0, 2
    elif isinstance(value, np.ndarray):
        array, channel_axes = value, (2, 0)
    else:
        return None
    if array.ndim not in (2, 3) or array.dtype.kind not in "biuf" or not array.size:
        return None
    if array.ndim == 2:
        return array[:, :, None]
    axis = next((axis for axis in channel_axes if array.shape[axis] <= 4), None)
    return None if axis is None else np.moveaxis(array, axis, 2)


def _is_flipped(before: NDArray[Any], after: NDArray[Any]) -> bool:
    flips = [before[::-1], before[:, ::-1], before[::-1, ::-1]]
    flips += [pixels.swapaxes(0, 1) for pixels in (before, *flips)]
    return (
        any(np.array_equal(f[0], after[0]) and np.array_equal(f, after) for f in flips)
        and int((before != after).any(axis=2).sum()) >= _MIN_CHANGED_PIXELS
        and not _is_recoloured(before, after)
    )


def _is_cropped_off_centre(before: NDArray[Any], after: NDArray[Any]) -> bool:
    height, width, _ = after.shape
    spare_rows, spare_columns, spare_channels = np.subtract(before.shape, after.shape)
    if min(spare_rows, spare_columns) < 0 or spare_channels:
        return False
    rows, columns = (np.arange(_GRID_SIDE) * side // _GRID_SIDE for side in (height, width))
    if len(np.unique(after[np.ix_(rows, columns)][..., 0])) < _MIN_LEVELS:
        return False
    # A grid of points rules out most positions, and the others are compared in full.
    tops, lefts = np.nonzero(before[: spare_rows + 1, : spare_columns + 1, 0] == after[0, 0, 0])
    for y, x in itertools.product(rows, columns):
        fits = before[tops + y, lefts + x, 0] == after[y, x, 0]
        tops, lefts = tops[fits], lefts[fits]
        if not len(tops):
            return False
    centres = itertools.product(*({n // 2, (n + 1) // 2} for n in (spare_rows, spare_columns)))
    central = [before[y : y + height, x : x + width] for y, x in centres]
    crops = (before[y : y + height, x : x + width] for y, x in zip(tops, lefts, strict=True))
    return (
        not any(np.array_equal(crop, after) for crop in central)
        and any(np.array_equal(crop, after) for crop in crops)
        and not any(_is_recoloured(crop, after) for crop in central)
    )


def _is_recoloured(before: NDArray[Any], after: NDArray[Any]) -> bool:
    """Return True if a change of colours alone could turn `before` into `after`.

    Inverting a gradient, or swapping the classes of two halves, gives the same result as a flip.
    """
    old, new = (pixels.reshape(-1, pixels.shape[2]) for pixels in (before, after))
    order = np.lexsort(old.T)
    old, new = old[order], new[order]
    return not ((old[1:] == old[:-1]).all(axis=1) & (new[1:] != new[:-1]).any(axis=1)).any()
