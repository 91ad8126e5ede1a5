"""Checks on each sample that a Python step of unknown meaning has left the pixels in place."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import PIL.Image
import torch
from numpy.typing import NDArray

from pyshard.transforms._program import step_name

_GRID_SIDE = 16
_MIN_GRID_POINTS = 36  # With fewer, unrelated images can correlate by chance.


class UnexpectedMove(ValueError):
    """The transform is at fault rather than the sample, so the sample is not replaced."""


class MoveCheck(NamedTuple):
    """Each attribute is the end of the error message, or None if that kind of move is allowed."""

    on_new_size: str | None = None
    on_flip: str | None = None

    def run(self, step: Any, call: Callable[[Any], Any], image: Any) -> Any:
        """Return `call(image)`, which runs `step`."""
        size = _size_of(image)
        grid = _grid_of(image) if size and self.on_flip else None  # The step may work in place.
        result = call(image)
        if size is None or (new_size := _size_of(result)) is None:
            return result
        if new_size != size and self.on_new_size:
            raise UnexpectedMove(
                f"the Python step {step_name(step)} changed the height and width from {size} to "
                f"{new_size}, {self.on_new_size}"
            )
        if new_size == size and grid is not None and _is_flipped(grid, _grid_of(result)):
            raise UnexpectedMove(
                f"the Python step {step_name(step)} flipped or rotated its input, {self.on_flip}"
            )
        return result


def _size_of(value: Any) -> tuple[int, int] | None:
    """None for a value that is not an image, such as a dict or a row of patches."""
    if isinstance(value, PIL.Image.Image):
        return value.height, value.width
    if not isinstance(value, (np.ndarray, torch.Tensor)) or value.ndim not in (2, 3):
        return None
    if value.ndim == 2:
        is_patches = isinstance(value, torch.Tensor) and value.is_floating_point()
        return None if is_patches else (value.shape[0], value.shape[1])
    axis = _channel_axis(value)
    return None if axis is None else tuple(np.delete(value.shape, axis).tolist())


def _channel_axis(value: Any) -> int | None:
    axes = (0, 2) if isinstance(value, torch.Tensor) else (2, 0)
    return next((axis for axis in axes if value.shape[axis] <= 4), None)


def _grid_of(image: Any) -> NDArray[np.float64]:
    """The brightness at a grid of points. Every flip of the image maps the grid onto itself."""
    values = image.detach() if isinstance(image, torch.Tensor) else np.asarray(image)
    if values.ndim == 2:
        values = values[:, :, None]
    elif not isinstance(image, PIL.Image.Image) and _channel_axis(values) == 0:
        values = values.swapaxes(0, 1).swapaxes(1, 2)
    rows, columns = map(_symmetric_points, values.shape[:2])
    points = values[rows][:, columns]
    if isinstance(points, torch.Tensor):
        points = points.double().numpy(force=True)
    return np.asarray(points.mean(axis=2, dtype=np.float64))


def _symmetric_points(length: int) -> list[int]:
    half = {n * length // _GRID_SIDE for n in range(_GRID_SIDE // 2) if length}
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
