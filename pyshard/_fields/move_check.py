"""Checks on each sample that a Python step of unknown meaning has left the pixels in place."""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import PIL.Image
import torch
from numpy.typing import NDArray

from pyshard.transforms._program import step_name

_GRID_SIDE = 16
_MIN_GRID_POINTS = 36  # With fewer, unrelated images can correlate by chance.
_MIN_LEVELS = 16  # With fewer, a resized image can equal a crop by chance.


class UnexpectedMove(ValueError):
    """The transform is at fault rather than the sample, so the sample is not replaced."""


class MoveCheck(NamedTuple):
    """Each attribute is the end of the error message, or None if that kind of move is allowed."""

    on_new_size: str | None = None
    on_flip: str | None = None
    on_crop: str | None = None  # For a crop off the centre, where resizing is allowed.

    def run(self, step: Any, call: Callable[[Any], Any], image: Any) -> Any:
        """Return `call(image)`, which runs `step`."""
        before = _pixels_of(image)
        if isinstance(image, (np.ndarray, torch.Tensor)) and before is not None:
            before = before.copy()  # The step may work in place.
        result = call(image)
        is_patches = getattr(result, "ndim", 0) == 2 and getattr(image, "ndim", 0) != 2
        if before is None or (is_patches and isinstance(result, torch.Tensor)):
            return result
        if (after := _pixels_of(result)) is not None and (problem := self._judge(before, after)):
            raise UnexpectedMove(f"the Python step {step_name(step)} {problem}")
        return result

    def _judge(self, before: NDArray[Any], after: NDArray[Any]) -> str | None:
        size, new_size = before.shape[:2], after.shape[:2]
        if new_size == size:
            if self.on_flip and _is_flipped(_grid_of(before), _grid_of(after)):
                return f"flipped or rotated its input, {self.on_flip}"
        elif self.on_new_size:
            return f"changed the height and width from {size} to {new_size}, {self.on_new_size}"
        elif self.on_crop and _is_cropped_off_centre(before[..., 0], after[..., 0]):
            return f"cropped its input off the centre, {self.on_crop}"
        return None


def _pixels_of(value: Any) -> NDArray[Any] | None:
    """Height x width x channels, or None for a value that is not an image."""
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


def _is_cropped_off_centre(before: NDArray[Any], after: NDArray[Any]) -> bool:
    """Whether `after` is an exact part of `before`, perhaps divided by 255."""
    if before.dtype == np.uint8 and after.dtype.kind == "f" and after.max() <= 1:
        after = np.rint(after * 255)
    (height, width), room = after.shape, np.subtract(before.shape, after.shape)
    if room.min() < 0 or len(np.unique(_grid_of(after[:, :, None]))) < _MIN_LEVELS:
        return False
    tops, lefts = np.nonzero(before[: room[0] + 1, : room[1] + 1] == after[0, 0])
    for y, x in itertools.product(_symmetric_points(height), _symmetric_points(width)):
        fits = before[tops + y, lefts + x] == after[y, x]
        tops, lefts = tops[fits], lefts[fits]
        if not len(tops):
            return False
    return not ((abs(2 * tops - room[0]) <= 1) & (abs(2 * lefts - room[1]) <= 1)).any()


def _grid_of(pixels: NDArray[Any]) -> NDArray[np.float64]:
    """The brightness at a grid of points. Every flip of the image maps the grid onto itself."""
    rows, columns = map(_symmetric_points, pixels.shape[:2])
    return np.asarray(pixels[np.ix_(rows, columns)].mean(axis=2, dtype=np.float64))


def _symmetric_points(length: int) -> list[int]:
    half = {n * length // _GRID_SIDE for n in range(_GRID_SIDE // 2)}
    return sorted(half | {length - 1 - point for point in half})


def _is_flipped(before: NDArray[np.float64], after: NDArray[np.float64]) -> bool:
    """Correlation is used so that a flip still shows if the step also scales the values."""
    if before.size < _MIN_GRID_POINTS or not _correlation(before, after) < 0.9:
        return False
    flips = [before[::-1], before[:, ::-1], before[::-1, ::-1]]
    if before.shape[0] == before.shape[1]:
        flips += [grid.T for grid in (before, *flips)]
    return any(_correlation(grid, after) > 0.999 for grid in flips)


def _correlation(a: NDArray[np.float64], b: NDArray[np.float64]) -> float:
    """Its absolute value. It is NaN if either grid is flat."""
    with np.errstate(all="ignore"):
        a, b = a - a.mean(), b - b.mean()
        return float(abs((a * b).sum()) / np.sqrt((a * a).sum() * (b * b).sum()))
