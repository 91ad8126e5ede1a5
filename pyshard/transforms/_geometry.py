"""The geometric steps: resizes, crops, padding, flips and warps."""

import platform
from collections.abc import Iterable, Sequence
from numbers import Real
from typing import Any, Literal

import PIL.Image
import PIL.ImageOps
import torch

from pyshard import _core
from pyshard._base import checks
from pyshard._base.errors import DataError
from pyshard._base.formats import shapes_within
from pyshard.transforms import _images
from pyshard.transforms._images import RESIZE_RULE, AnyImage, InterpolationMode, size_of
from pyshard.transforms._program import NotNative, Origin, Program
from pyshard.transforms._step import (
    MAX_AMOUNT,
    Interpolation,
    Step,
    WarpingStep,
    draw_bool,
    draw_seed,
    fill_color,
    fill_values,
    height_and_width,
    integers,
    interpolation_mode,
    number,
    number_range,
    probability,
    with_probability,
)

PaddingMode = Literal["constant", "edge", "reflect", "symmetric"]


def resize_options(
    program: Program, mode: InterpolationMode, antialias: bool | None
) -> _core.Resizing:
    """Return the C++ resize options that give the same pixels as the original resize step.

    They depend on the step's library, and on whether it gets a PIL image or a tensor.
    """
    interpolation = _core.Interpolation[mode.value.replace("-", "_")]
    if not program.is_tensor:
        return _core.Resizing(interpolation, RESIZE_RULE)
    if not mode.value.startswith("nearest"):
        require_antialias(antialias)
    is_v2 = program.origin is Origin.TORCHVISION_V2
    if mode.value in ("box", "hamming") or (mode.value == "lanczos" and not is_v2):
        raise NotNative(
            f"{mode.value} interpolation is supported only for PIL images. Resize the image before "
            "converting it to a tensor"
        )
    if program.dtype == torch.float32:
        return _core.Resizing(interpolation, _core.ResizeRule.float_tensor)
    if program.dtype != torch.uint8:
        raise NotNative(
            f"the step resizes a {program.dtype} tensor. Move it before the conversion to that type"
        )
    # torchvision v2 resizes in uint8 where that is fast. Otherwise it uses floats, as v1 does.
    has_simd = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    in_uint8 = mode.value != "bilinear" or has_simd or platform.machine() in ("aarch64", "arm64")
    rule = _core.ResizeRule.torch_bytes if is_v2 and in_uint8 else _core.ResizeRule.torch_floats
    return _core.Resizing(interpolation, rule)


def require_antialias(antialias: bool | None) -> None:
    if not antialias:
        raise NotNative("the step resizes a tensor without antialiasing. Set antialias=True")


class _ResizingStep(Step):
    def __init__(self, interpolation: Interpolation, antialias: bool | None) -> None:
        self.interpolation = interpolation_mode(interpolation)
        self.antialias = antialias

    def _resize(self, image: AnyImage, height: float, width: float) -> AnyImage:
        size = max(int(height), 1), max(int(width), 1)
        return _images.resize(image, size, self.interpolation, self.antialias)

    def _options(self, program: Program) -> _core.Resizing:
        return resize_options(program, self.interpolation, self.antialias)


class Resize(_ResizingStep):
    """Resize the image to `size`, which is (height, width) or the length of the shorter side.

    With a single length, the aspect ratio is kept and `max_size` limits the longer side. If `size`
    is None, the longer side is resized to `max_size`. `antialias` affects only tensors.
    """

    def __init__(
        self,
        size: int | Sequence[int] | None,
        interpolation: Interpolation = InterpolationMode.BILINEAR,
        max_size: int | None = None,
        antialias: bool | None = True,
    ) -> None:
        has_only_max = size is None and max_size is not None
        self.size = None if has_only_max else integers("size", size, (1, 2))
        super().__init__(interpolation, antialias)
        if max_size is not None and self.size and len(self.size) == 2:
            raise ValueError(
                f"max_size cannot be combined with a fixed height and width, but size is {size!r}. "
                "Pass the length of the shorter side as size, or remove max_size"
            )
        bounds = (self.size[0] + 1, 2**31 - 1) if self.size else (1, _core.IMAGE_SIDE_LIMIT)
        self.max_size = checks.optional_integer("max_size", max_size, *bounds)

    def __call__(self, image: AnyImage) -> AnyImage:
        if self.size and len(self.size) == 2:
            return self._resize(image, *self.size)
        size = _core.short_side_size(_core.Size(*size_of(image)), self._short_side(), self.max_size)
        return self._resize(image, size.height, size.width)

    def _compile(self, program: Program) -> None:
        options = self._options(program)
        if self.size and len(self.size) == 2:
            program.move(_core.resize(_core.Size(*self.size), options))
        else:
            program.move(_core.resize_short_side(self._short_side(), self.max_size, options))

    def _short_side(self) -> int | None:
        return self.size[0] if self.size else None


class ScaleJitter(_ResizingStep):
    """Resize the image to fit into `target_size` times a random factor from `scale_range`.

    The aspect ratio is kept. As in torchvision's code, `target_size` is (width, height).
    """

    def __init__(
        self,
        target_size: int | Sequence[int],
        scale_range: Sequence[float] = (0.1, 2.0),
        interpolation: Interpolation = InterpolationMode.BILINEAR,
        antialias: bool | None = True,
    ) -> None:
        self.target_size = (integers("target_size", target_size, (1, 2)) * 2)[:2]
        self.scale_range = number_range("scale_range", scale_range, 0, 1000)
        super().__init__(interpolation, antialias)

    def __call__(self, image: AnyImage) -> AnyImage:
        height, width = size_of(image)
        zoom = float(torch.empty((), dtype=torch.float32, device="cpu").uniform_(*self.scale_range))
        zoom *= min(self.target_size[1] / height, self.target_size[0] / width)
        return self._resize(image, height * zoom, width * zoom)

    def _compile(self, program: Program) -> None:
        target = _core.Size(*self.target_size[::-1])
        program.move(_core.scale_jitter(target, self.scale_range, self._options(program)))


class RandomShortestSize(_ResizingStep):
    """Resize the shorter side to a random length from `min_size`, keeping the aspect ratio.

    The result is scaled down further if its longer side would exceed `max_size`.
    """

    def __init__(
        self,
        min_size: int | Sequence[int],
        max_size: int | None = None,
        interpolation: Interpolation = InterpolationMode.BILINEAR,
        antialias: bool | None = True,
    ) -> None:
        lengths = min_size if isinstance(min_size, Sequence) else [min_size]
        self.min_size = integers("min_size", lengths, [max(len(lengths), 1)])
        self.max_size = checks.optional_integer("max_size", max_size, 1, 2**31 - 1)
        super().__init__(interpolation, antialias)

    def __call__(self, image: AnyImage) -> AnyImage:
        size = size_of(image)
        zoom = self.min_size[int(torch.randint(len(self.min_size), (), device="cpu"))] / min(size)
        zoom = min(zoom, self.max_size / max(size)) if self.max_size else zoom
        return self._resize(image, size[0] * zoom, size[1] * zoom)

    def _compile(self, program: Program) -> None:
        options = self._options(program)
        program.move(_core.random_shortest_size(self.min_size, self.max_size, options))


class RandomResizedCrop(_ResizingStep):
    """Crop a random region of the image, and resize it to `size`.

    `scale` is the range of the region's area, as a fraction of the image's area. `ratio` is the
    range of the region's width divided by its height.
    """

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

    def __call__(self, image: AnyImage) -> AnyImage:
        size = _core.Size(*size_of(image))
        box = _core.draw_resized_crop(size, self.scale, self.ratio, draw_seed())
        return self._resize(_images.crop(image, *box), *self.size)

    def _compile(self, program: Program) -> None:
        size = _core.Size(*self.size)
        program.move(
            _core.random_resized_crop(size, self.scale, self.ratio, self._options(program))
        )


def aspect_shapes(area: int, *, step: int = 64, max_ratio: float = 2) -> list[tuple[int, int]]:
    """Return (height, width) pairs for `ResizeToBucket`, from the tallest to the widest.

    Both sides are multiples of `step`, and the longer is at most `max_ratio` times the shorter.
    Each length is paired with the longest other side that keeps the shape within `area` pixels.
    """
    area, step = checks.integer("area", area, 1, 2**29), checks.integer("step", step, 1)
    if shapes := shapes_within(area, step, number("max_ratio", max_ratio, 1, 1000)):
        return shapes
    raise ValueError(
        f"no shape whose sides are multiples of step={step} fits area={area}. Pass the area as "
        "height times width, such as 1024 * 1024"
    )


class ResizeToBucket(_ResizingStep):
    """Resize and crop the image to the (height, width) in `shapes` with the nearest aspect ratio.

    Aspect ratios are compared by their logarithms, and the first shape wins a tie. If several
    shapes have exactly that ratio, the image gets the largest one that needs no upscaling, or the
    smallest if all need it. The image is resized to cover its shape, and `crop` selects a "random"
    or a "center" crop of it. To batch images of the same shape, load
    ``pyshard.buckets(dataset, field)``.
    """

    def __init__(
        self,
        shapes: Iterable[Sequence[int]],
        *,
        crop: Literal["random", "center"] = "random",
        interpolation: Interpolation = InterpolationMode.BILINEAR,
    ) -> None:
        pairs = getattr(shapes, "tolist", lambda: shapes)()
        if not isinstance(pairs, Iterable) or not (pairs := list(pairs)):
            raise ValueError(
                "shapes must be a list of (height, width) pairs, such as aspect_shapes() returns, "
                f"not {shapes!r}"
            )
        self.shapes = [tuple(integers("each item of shapes", pair, (2,))) for pair in pairs]
        self.crop = checks.choice("crop", crop, ("random", "center"))
        super().__init__(interpolation, True)

    def __call__(self, image: AnyImage) -> AnyImage:
        size = _core.Size(*size_of(image))
        shape = _core.nearest_shape(size, self._sizes())
        cover = _core.covering_size(size, shape)
        crop = RandomCrop if self.crop == "random" else CenterCrop
        return crop((shape.height, shape.width))(self._resize(image, cover.height, cover.width))

    def _compile(self, program: Program) -> None:
        placement = _core.Placement.random if self.crop == "random" else _core.Placement.centre
        program.move(_core.resize_to_bucket(self._sizes(), placement, self._options(program)))

    def _sizes(self) -> list[_core.Size]:
        return [_core.Size(*shape) for shape in self.shapes]


class ResizeToPatches(_ResizingStep):
    """Resize the image so that both sides are multiples of `patch`, at about the same aspect ratio.

    Args:
        patch: The side of a patch in pixels. Use 28 for Qwen2-VL, which merges 2 x 2 patches of 14.
        max_patches: The maximum number of patches per image. For Qwen, use `max_pixels` / 28**2.
        min_patches: The minimum number of patches under the "qwen" rule. The default is Qwen's, 4.
        rule: "qwen" keeps the image's resolution if the limits allow it. "siglip2" scales every
            image to as many patches as `max_patches` allows.
        interpolation: The filter. The default is bicubic for "qwen" and bilinear for "siglip2".
    """

    def __init__(
        self,
        patch: int,
        max_patches: int,
        *,
        min_patches: int | None = None,
        rule: Literal["qwen", "siglip2"] = "qwen",
        interpolation: Interpolation | None = None,
    ) -> None:
        self.patch = checks.integer("patch", patch, 1, 4096)
        self.max_patches = checks.integer("max_patches", max_patches, 1, 2**29 // self.patch**2)
        self.min_patches = checks.optional_integer("min_patches", min_patches, 1, self.max_patches)
        self.rule = checks.choice("rule", rule, ("qwen", "siglip2"))
        if rule == "siglip2" and min_patches is not None:
            raise ValueError('rule="siglip2" scales every image to max_patches. Remove min_patches')
        default = "bicubic" if rule == "qwen" else "bilinear"
        super().__init__(default if interpolation is None else interpolation, True)

    def __call__(self, image: AnyImage) -> AnyImage:
        # The native step only computes the size here, so its filter does not matter.
        step = self._native_step(_core.Resizing(_core.Interpolation.nearest, RESIZE_RULE))
        try:
            size = step.size_after(_core.Size(*size_of(image)))
        except DataError as error:
            raise ValueError(f"ResizeToPatches cannot resize this image: {error}") from None
        assert size is not None
        return self._resize(image, size.height, size.width)

    def _compile(self, program: Program) -> None:
        program.move(self._native_step(self._options(program)))

    def _native_step(self, options: _core.Resizing) -> _core.Step:
        if self.rule == "siglip2":
            patch = _core.Size(self.patch, self.patch)
            return _core.resize_to_patches(patch, self.max_patches, options)
        min_patches = self.min_patches or min(4, self.max_patches)
        return _core.resize_to_patch_range(self.patch, min_patches, self.max_patches, options)


def _margins(image: AnyImage, size: tuple[int, int]) -> tuple[int, int]:
    """Return the image's height and width minus `size`. They are negative if it is too small."""
    height, width = size_of(image)
    return height - size[0], width - size[1]


class CenterCrop(Step):
    """Crop the center of the image to `size`. A smaller image is padded with black first."""

    def __init__(self, size: int | Sequence[int]) -> None:
        self.size = height_and_width(size)

    def __call__(self, image: AnyImage) -> AnyImage:
        rows, columns = (max(-margin, 0) for margin in _margins(image, self.size))
        padding = columns // 2, rows // 2, (columns + 1) // 2, (rows + 1) // 2
        image = _images.pad(image, padding, [0], "constant")
        top, left = (round(margin / 2) for margin in _margins(image, self.size))
        return _images.crop(image, top, left, *self.size)

    def _compile(self, program: Program) -> None:
        size, placement = _core.Size(*self.size), _core.Placement.centre
        program.move(
            _core.crop_or_pad(size, placement, program.levels([0]), _core.PadMode.constant)
        )


class _PaddingStep(Step):
    def __init__(
        self,
        padding: int | Sequence[int],
        fill: int | Sequence[int] = 0,
        padding_mode: PaddingMode = "constant",
    ) -> None:
        self.padding = (integers("padding", padding, (1, 2, 4), minimum=0) * 4)[:4]
        self.fill = fill_values(fill)
        self.padding_mode = checks.choice("padding_mode", padding_mode, _core.PadMode.__members__)

    def __call__(self, image: AnyImage) -> AnyImage:
        return _images.pad(image, self.padding, self.fill, self.padding_mode)

    def _fill_and_mode(self, program: Program) -> tuple[list[float], _core.PadMode]:
        return program.levels(fill_color(self.fill, program.channels)), _core.PadMode[
            self.padding_mode
        ]


class Pad(_PaddingStep):
    """Add a border to the image.

    `padding` is one width for all sides, (left and right, top and bottom), or (left, top, right,
    bottom).
    """

    def _compile(self, program: Program) -> None:
        program.move(_core.padding(_core.Padding(*self.padding), *self._fill_and_mode(program)))


class RandomCrop(_PaddingStep):
    """Pad the image as `Pad` does, and then crop it to `size` at a uniformly random position."""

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

    def __call__(self, image: AnyImage) -> AnyImage:
        image = super().__call__(image)
        if self.pad_if_needed:
            rows, columns = (max(-margin, 0) for margin in _margins(image, self.size))
            image = _images.pad(image, (columns, rows) * 2, self.fill, self.padding_mode)
        if min(margins := _margins(image, self.size)) < 0:
            raise ValueError(
                f"RandomCrop needs a height and width of at least {self.size}, but the image has "
                f"{size_of(image)}. Resize the image first, or set pad_if_needed=True"
            )
        top, left = (int(torch.randint(margin + 1, (), device="cpu")) for margin in margins)
        return _images.crop(image, top, left, *self.size)

    def _compile(self, program: Program) -> None:
        size, padding = _core.Size(*self.size), _core.Padding(*self.padding)
        step = _core.random_crop(size, padding, self.pad_if_needed, *self._fill_and_mode(program))
        program.move(step)


class RandomZoomOut(Step):
    """With probability `p`, put the image at a random place on a larger canvas of `fill`.

    The canvas has the same aspect ratio. Its sides are larger by a factor from `side_range`.
    """

    def __init__(
        self,
        fill: int | Sequence[int] = 0,
        side_range: Sequence[float] = (1.0, 4.0),
        p: float = 0.5,
    ) -> None:
        self.fill = fill_values(fill)
        self.side_range = number_range("side_range", side_range, 1, 100)
        self.p = probability(p)

    def __call__(self, image: AnyImage) -> AnyImage:
        if not draw_bool(self.p):
            return image
        (low, high), (share, across, down) = self.side_range, torch.rand(3, device="cpu").tolist()
        rows, columns = (int(side * (low + share * (high - low))) - side for side in size_of(image))
        left, top = int(columns * across), int(rows * down)
        return _images.pad(image, (left, top, columns - left, rows - top), self.fill, "constant")

    def _compile(self, program: Program) -> None:
        fill = program.levels(fill_color(self.fill, program.channels))
        program.move(with_probability(self.p, _core.random_zoom_out(self.side_range, fill)))


class RandomHorizontalFlip(Step):
    """Flip the image horizontally with probability `p`."""

    def __init__(self, p: float = 0.5) -> None:
        self.p = probability(p)

    def __call__(self, image: AnyImage) -> AnyImage:
        if not draw_bool(self.p):
            return image
        return PIL.ImageOps.mirror(image) if isinstance(image, PIL.Image.Image) else image.flip(-1)

    def _compile(self, program: Program) -> None:
        program.move(_core.random_horizontal_flip(self.p))


class RandomVerticalFlip(Step):
    """Flip the image vertically with probability `p`."""

    def __init__(self, p: float = 0.5) -> None:
        self.p = probability(p)

    def __call__(self, image: AnyImage) -> AnyImage:
        if not draw_bool(self.p):
            return image
        return PIL.ImageOps.flip(image) if isinstance(image, PIL.Image.Image) else image.flip(-2)

    def _compile(self, program: Program) -> None:
        program.move(_core.random_vertical_flip(self.p))


class RandomRotation(WarpingStep):
    """Rotate the image counterclockwise by a random angle.

    `degrees` is a range (low, high), or a number x for the range (-x, x). `expand` enlarges the
    output to hold the whole rotated image. `center` is (x, y), and defaults to the image's center.
    """

    def __init__(
        self,
        degrees: float | Sequence[float],
        interpolation: Interpolation = InterpolationMode.NEAREST,
        expand: bool = False,
        center: Sequence[float] | None = None,
        fill: int | Sequence[int] | None = 0,
    ) -> None:
        self.degrees = _angle_range("degrees", degrees, MAX_AMOUNT)
        self.expand = checks.flag("expand", expand)
        self.center = _x_and_y("center", center, -MAX_AMOUNT, MAX_AMOUNT)
        super().__init__(interpolation, fill)

    def _compile(self, program: Program) -> None:
        style = self._style(program)
        self._add(program, _core.random_rotation(self.degrees, self.expand, self.center, style))


class RandomAffine(WarpingStep):
    """Rotate the image clockwise, and translate, scale and shear it, all by random amounts.

    `degrees` is a range (low, high), or a number x for the range (-x, x). `translate` is the
    maximum shift, as fractions of the width and the height. `shear` is the horizontal shear angle,
    given like `degrees`, or four numbers for a horizontal range and a vertical range.
    """

    def __init__(
        self,
        degrees: float | Sequence[float],
        translate: Sequence[float] | None = None,
        scale: Sequence[float] | None = None,
        shear: float | Sequence[float] | None = None,
        interpolation: Interpolation = InterpolationMode.NEAREST,
        fill: int | Sequence[int] | None = 0,
        center: Sequence[float] | None = None,
    ) -> None:
        self.degrees = _angle_range("degrees", degrees, MAX_AMOUNT)
        self.translate = _x_and_y("translate", translate, 0, 1)
        self.scale = None if scale is None else number_range("scale", scale, 1e-6, MAX_AMOUNT)
        axes: tuple[Any, Any] = shear or 0, 0
        if isinstance(shear, Sequence) and len(shear) == 4:
            axes = shear[:2], shear[2:]
        self.shear = (*_angle_range("shear", axes[0], 180), *_angle_range("shear", axes[1], 180))
        self.center = _x_and_y("center", center, -MAX_AMOUNT, MAX_AMOUNT)
        super().__init__(interpolation, fill)

    def _compile(self, program: Program) -> None:
        amounts = self.degrees, self.translate or (0, 0), self.scale or (1, 1)
        shear = self.shear[:2], self.shear[2:]
        self._add(program, _core.random_affine(*amounts, shear, self.center, self._style(program)))


class RandomPerspective(WarpingStep):
    """Apply a random perspective transformation to the image with probability `p`.

    Each corner moves inward by up to `distortion_scale` times half of the width and the height.
    """

    def __init__(
        self,
        distortion_scale: float = 0.5,
        p: float = 0.5,
        interpolation: Interpolation = InterpolationMode.BILINEAR,
        fill: int | Sequence[int] | None = 0,
    ) -> None:
        self.distortion_scale = number("distortion_scale", distortion_scale, 0, 1)
        self.p = probability(p)
        super().__init__(interpolation, fill)

    def _compile(self, program: Program) -> None:
        warp = _core.random_perspective(self.distortion_scale, self._style(program))
        self._add(program, with_probability(self.p, warp))


def _angle_range(name: str, value: Any, maximum: float) -> tuple[float, float]:
    if isinstance(value, Real):
        value = -number(name, value, 0, maximum), value
    return number_range(name, value, -maximum, maximum)


def _x_and_y(name: str, value: Any, minimum: float, maximum: float) -> tuple[float, float] | None:
    if value is None:
        return None
    if not isinstance(value, Sequence) or len(value) != 2:
        raise ValueError(f"{name} must be two numbers (x, y), not {value!r}")
    return number(name, value[0], minimum, maximum), number(name, value[1], minimum, maximum)
