"""Steps that crop, resize and flip."""

import platform
from collections.abc import Sequence
from typing import Literal

import torch

from pyshard import _core
from pyshard._base import checks
from pyshard.transforms import _functional as F
from pyshard.transforms._functional import Picture
from pyshard.transforms._pillow import RESIZE_RULE
from pyshard.transforms._program import Dialect, NotNative, Program
from pyshard.transforms._step import (
    Interpolation,
    InterpolationMode,
    Step,
    colour_for,
    fill_levels,
    height_and_width,
    interpolation_mode,
    number_range,
    probability,
    sides,
)

PaddingMode = Literal["constant", "edge", "reflect", "symmetric"]


def resizing(program: Program, mode: InterpolationMode, antialias: bool | None) -> _core.Resizing:
    """How the step that is being compiled resizes what the image is now."""
    interpolation = _core.Interpolation[mode.value.replace("-", "_")]
    if not program.is_tensor or program.dtype != torch.uint8:  # Floats are refused later.
        return _core.Resizing(interpolation, RESIZE_RULE)
    if not (antialias or mode.value.startswith("nearest")):
        raise NotNative("it resizes a tensor without antialiasing; set antialias=True")
    is_v2 = program.dialect is Dialect.V2
    if mode.value in ("box", "hamming") or (mode.value == "lanczos" and not is_v2):
        raise NotNative(f"{mode.value} is a filter for PIL images; resize before making a tensor")
    has_simd = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    in_bytes = mode.value != "bilinear" or has_simd or platform.machine() in ("aarch64", "arm64")
    rule = _core.ResizeRule.torch_bytes if is_v2 and in_bytes else _core.ResizeRule.torch_floats
    return _core.Resizing(interpolation, rule)


class _Resizing(Step):
    def __init__(self, interpolation: Interpolation, antialias: bool | None) -> None:
        self.interpolation = interpolation_mode(interpolation)
        self.antialias = antialias

    def _resize(self, image: Picture, height: float, width: float) -> Picture:
        size = max(int(height), 1), max(int(width), 1)
        return F.resize(image, size, self.interpolation, self.antialias)

    def _how(self, program: Program) -> _core.Resizing:
        return resizing(program, self.interpolation, self.antialias)


class Resize(_Resizing):
    """Resize to (height, width) or, given one number, so that the short side has that length.

    `max_size` then caps the long side; with a `size` of None, it is the long side. `antialias` only
    bears on tensors.
    """

    def __init__(
        self,
        size: int | Sequence[int] | None,
        interpolation: Interpolation = InterpolationMode.BILINEAR,
        max_size: int | None = None,
        antialias: bool | None = True,
    ) -> None:
        self.size = None if size is None and max_size is not None else sides("size", size, (1, 2))
        super().__init__(interpolation, antialias)
        if max_size is not None and self.size and len(self.size) == 2:
            raise ValueError("max_size needs size to be one number, the short side")
        bounds = (self.size[0] + 1, 2**31 - 1) if self.size else (1, _core.IMAGE_SIDE_LIMIT)
        self.max_size = checks.optional_integer("max_size", max_size, *bounds)

    def __call__(self, image: Picture) -> Picture:
        if self.size and len(self.size) == 2:
            return self._resize(image, *self.size)
        size = _core.short_side_size(_core.Size(*F.size_of(image)), self._side(), self.max_size)
        return self._resize(image, size.height, size.width)

    def _compile(self, program: Program) -> None:
        if self.size and len(self.size) == 2:
            program.add(_core.resize(_core.Size(*self.size), self._how(program)))
        else:
            program.add(_core.resize_short_side(self._side(), self.max_size, self._how(program)))

    def _side(self) -> int | None:
        return self.size[0] if self.size else None


class ScaleJitter(_Resizing):
    """Resize to fit into `target_size`, times a factor from `scale_range`, keeping the aspect.

    As in torchvision's code, the first of `target_size` bounds the width.
    """

    def __init__(
        self,
        target_size: int | Sequence[int],
        scale_range: Sequence[float] = (0.1, 2.0),
        interpolation: Interpolation = InterpolationMode.BILINEAR,
        antialias: bool | None = True,
    ) -> None:
        self.target_size = (sides("target_size", target_size, (1, 2)) * 2)[:2]
        self.scale_range = number_range("scale_range", scale_range, 0, 1000)
        super().__init__(interpolation, antialias)

    def __call__(self, image: Picture) -> Picture:
        height, width = F.size_of(image)
        zoom = float(torch.empty((), dtype=torch.float32, device="cpu").uniform_(*self.scale_range))
        zoom *= min(self.target_size[1] / height, self.target_size[0] / width)
        return self._resize(image, height * zoom, width * zoom)

    def _compile(self, program: Program) -> None:
        frame = _core.Size(*self.target_size[::-1])
        program.add(_core.scale_jitter(frame, self.scale_range, self._how(program)))


class RandomShortestSize(_Resizing):
    """Resize so that the short side is one of `min_size`, and the long one at most `max_size`."""

    def __init__(
        self,
        min_size: int | Sequence[int],
        max_size: int | None = None,
        interpolation: Interpolation = InterpolationMode.BILINEAR,
        antialias: bool | None = True,
    ) -> None:
        given = min_size if isinstance(min_size, Sequence) else [min_size]
        self.min_size = sides("min_size", given, [max(len(given), 1)])
        self.max_size = checks.optional_integer("max_size", max_size, 1, 2**31 - 1)
        super().__init__(interpolation, antialias)

    def __call__(self, image: Picture) -> Picture:
        size = F.size_of(image)
        zoom = self.min_size[int(torch.randint(len(self.min_size), (), device="cpu"))] / min(size)
        zoom = min(zoom, self.max_size / max(size)) if self.max_size else zoom
        return self._resize(image, size[0] * zoom, size[1] * zoom)

    def _compile(self, program: Program) -> None:
        program.add(_core.random_shortest_size(self.min_size, self.max_size, self._how(program)))


class CenterCrop(Step):
    """Cut out the centre, padding with black where the image is smaller."""

    def __init__(self, size: int | Sequence[int]) -> None:
        self.size = height_and_width(size)

    def __call__(self, image: Picture) -> Picture:
        down, across = (
            max(want - have, 0) for want, have in zip(self.size, F.size_of(image), strict=True)
        )
        padding = across // 2, down // 2, (across + 1) // 2, (down + 1) // 2
        image = F.pad(image, padding, [0], "constant")
        top, left = (
            round((have - want) / 2) for want, have in zip(self.size, F.size_of(image), strict=True)
        )
        return F.crop(image, top, left, *self.size)

    def _compile(self, program: Program) -> None:
        size, place = _core.Size(*self.size), _core.Placement.centre
        program.add(_core.crop_or_pad(size, place, (0, 0, 0), _core.PadMode.constant))


class _Padding(Step):
    def __init__(
        self,
        padding: int | Sequence[int],
        fill: int | Sequence[int] = 0,
        padding_mode: PaddingMode = "constant",
    ) -> None:
        self.padding = (sides("padding", padding, (1, 2, 4), least=0) * 4)[:4]
        self.fill = fill_levels(fill)
        self.padding_mode = checks.choice("padding_mode", padding_mode, _core.PadMode.__members__)

    def __call__(self, image: Picture) -> Picture:
        return F.pad(image, self.padding, self.fill, self.padding_mode)

    def _filling(self, program: Program) -> tuple[list[int], _core.PadMode]:
        return colour_for(self.fill, program.channels), _core.PadMode[self.padding_mode]


class Pad(_Padding):
    """Add a border: one number, (left and right, top and bottom) or (left, top, right, bottom)."""

    def _compile(self, program: Program) -> None:
        program.add(_core.padding(_core.Padding(*self.padding), *self._filling(program)))


class RandomCrop(_Padding):
    """Cut out a part of the given size, at a uniformly random place, after padding as Pad does."""

    def __init__(
        self,
        size: int | Sequence[int],
        padding: int | Sequence[int] | None = None,
        pad_if_needed: bool = False,
        fill: int | Sequence[int] = 0,
        padding_mode: PaddingMode = "constant",
    ) -> None:
        self.size = height_and_width(size)
        super().__init__(padding or 0, fill, padding_mode)
        self.pad_if_needed = checks.flag("pad_if_needed", pad_if_needed)

    def __call__(self, image: Picture) -> Picture:
        image = super().__call__(image)
        if self.pad_if_needed:
            down, across = (
                max(want - have, 0) for want, have in zip(self.size, F.size_of(image), strict=True)
            )
            image = F.pad(image, (across, down) * 2, self.fill, self.padding_mode)
        room = [have - want for want, have in zip(self.size, F.size_of(image), strict=True)]
        if min(room) < 0:
            raise ValueError(
                f"RandomCrop needs {self.size} pixels and the image has {F.size_of(image)}; "
                "resize it first, or set pad_if_needed=True"
            )
        top, left = (int(torch.randint(most + 1, (), device="cpu")) for most in room)
        return F.crop(image, top, left, *self.size)

    def _compile(self, program: Program) -> None:
        size, padding = _core.Size(*self.size), _core.Padding(*self.padding)
        step = _core.random_crop(size, padding, self.pad_if_needed, *self._filling(program))
        program.add(step, on_floats=not self.pad_if_needed and not any(self.padding))


class RandomResizedCrop(_Resizing):
    """Cut out a part of random area (`scale`, as a share) and aspect (`ratio`), and resize it."""

    def __init__(
        self,
        size: int | Sequence[int],
        scale: Sequence[float] = (0.08, 1.0),
        ratio: Sequence[float] = (3 / 4, 4 / 3),
        interpolation: Interpolation = InterpolationMode.BILINEAR,
        antialias: bool | None = True,
    ) -> None:
        self.size = height_and_width(size)
        self.scale = number_range("scale", scale, 0, 1e6)
        self.ratio = number_range("ratio", ratio, 1e-6, 1e6)
        super().__init__(interpolation, antialias)

    def __call__(self, image: Picture) -> Picture:
        size = _core.Size(*F.size_of(image))
        box = _core.draw_resized_crop(size, self.scale, self.ratio, F.draw_seed())
        return self._resize(F.crop(image, *box), *self.size)

    def _compile(self, program: Program) -> None:
        size = _core.Size(*self.size)
        program.add(_core.random_resized_crop(size, self.scale, self.ratio, self._how(program)))


class RandomHorizontalFlip(Step):
    """Mirror left and right with probability `p`."""

    def __init__(self, p: float = 0.5) -> None:
        self.p = probability(p)

    def __call__(self, image: Picture) -> Picture:
        return F.flip(image) if F.happens(self.p) else image

    def _compile(self, program: Program) -> None:
        program.add(_core.random_horizontal_flip(self.p), on_floats=True)


class RandomVerticalFlip(Step):
    """Mirror top and bottom with probability `p`."""

    def __init__(self, p: float = 0.5) -> None:
        self.p = probability(p)

    def __call__(self, image: Picture) -> Picture:
        return F.turn_over(image) if F.happens(self.p) else image

    def _compile(self, program: Program) -> None:
        program.add(_core.random_vertical_flip(self.p), on_floats=True)
