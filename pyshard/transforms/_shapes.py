"""Steps that choose a shape by the image's own."""

from collections.abc import Iterable, Sequence
from typing import Literal

from pyshard import _core
from pyshard._base import checks
from pyshard._base.aspects import shapes_within
from pyshard._base.errors import DataError
from pyshard.transforms import _functional as F
from pyshard.transforms._functional import Picture
from pyshard.transforms._geometry import CenterCrop, RandomCrop, _Resizing
from pyshard.transforms._program import Program
from pyshard.transforms._step import Interpolation, InterpolationMode, number, sides


def aspect_shapes(area: int, *, step: int = 64, max_ratio: float = 2) -> list[tuple[int, int]]:
    """Heights and widths for `ResizeToBucket`, from the tallest to the widest.

    The sides are multiples of `step`, and at most `max_ratio` to 1. For each side, the other is the
    longest that keeps the shape within `area` pixels.
    """
    area, step = checks.integer("area", area, 1, 2**29), checks.integer("step", step, 1)
    if shapes := shapes_within(area, step, number("max_ratio", max_ratio, 1, 1000)):
        return shapes
    raise ValueError(
        f"no shape with sides in steps of {step} fills {area} pixels; area is height times width, "
        "as 1024 * 1024"
    )


class ResizeToBucket(_Resizing):
    """Resize to cover the (height, width) of `shapes` whose ratio is nearest, and crop to that.

    Nearness is by the logarithm of the ratio, and of equal ones the first counts. `crop` is
    "random" or "center". To batch the results, load ``pyshard.buckets(dataset, field)``.
    """

    def __init__(
        self,
        shapes: Iterable[Sequence[int]],
        *,
        crop: Literal["random", "center"] = "random",
        interpolation: Interpolation = InterpolationMode.BILINEAR,
    ) -> None:
        listed = getattr(shapes, "tolist", lambda: shapes)()
        if not isinstance(listed, Iterable) or not (listed := list(listed)):
            raise ValueError(
                f"shapes must be (height, width) pairs, as of aspect_shapes(), not {shapes!r}"
            )
        self.shapes = [tuple(sides("each of shapes", shape, (2,))) for shape in listed]
        self.crop = checks.choice("crop", crop, ("random", "center"))
        super().__init__(interpolation, True)

    def __call__(self, image: Picture) -> Picture:
        size = _core.Size(*F.size_of(image))
        shape = _core.nearest_shape(size, self._sizes())
        cover = _core.covering_size(size, shape)
        crop = RandomCrop if self.crop == "random" else CenterCrop
        return crop((shape.height, shape.width))(self._resize(image, cover.height, cover.width))

    def _compile(self, program: Program) -> None:
        place = _core.Placement.random if self.crop == "random" else _core.Placement.centre
        program.add(_core.resize_to_bucket(self._sizes(), place, self._how(program)))

    def _sizes(self) -> list[_core.Size]:
        return [_core.Size(*shape) for shape in self.shapes]


class ResizeToPatches(_Resizing):
    """Resize to about the same aspect, with sides that are multiples of `patch`.

    Args:
        patch: A patch's side. For Qwen2-VL that is 28, since it merges four patches of 14.
        max_patches: The most that an image may have. That is Qwen's `max_pixels` over 28 * 28.
        min_patches: The fewest, under "qwen". By default 4, as there.
        rule: "qwen" keeps the resolution where the bounds allow. "siglip2" scales every image to
            as many patches as `max_patches` allows.
        interpolation: By default that of the rule's model: bicubic, or bilinear for "siglip2".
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
            raise ValueError('"siglip2" always scales up to max_patches, so leave out min_patches')
        own = "bicubic" if rule == "qwen" else "bilinear"
        super().__init__(own if interpolation is None else interpolation, True)

    def __call__(self, image: Picture) -> Picture:
        any_way = _core.Resizing(_core.Interpolation.nearest, _core.ResizeRule.horizontal_first)
        try:
            size = self._step(any_way).size_after(_core.Size(*F.size_of(image)))
        except DataError as error:
            raise ValueError(f"ResizeToPatches cannot take this image: {error}") from None
        assert size is not None
        return self._resize(image, size.height, size.width)

    def _compile(self, program: Program) -> None:
        program.add(self._step(self._how(program)))

    def _step(self, how: _core.Resizing) -> _core.Step:
        if self.rule == "siglip2":
            return _core.resize_to_patches(
                _core.Size(self.patch, self.patch), self.max_patches, how
            )
        least = self.min_patches or min(4, self.max_patches)
        return _core.resize_to_patch_range(self.patch, least, self.max_patches, how)
