"""Hugging Face image processors."""

import functools
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

from pyshard import _core
from pyshard.transforms._convert import RGB, Normalize, ToDtype
from pyshard.transforms._geometry import Resize
from pyshard.transforms._operations import run_alone
from pyshard.transforms._pillow import from_pixels
from pyshard.transforms._program import Dialect, NotNative, Program
from pyshard.transforms._step import Step, height_and_width

_KNOWN = re.compile("(ViT|DeiT|CLIP|Siglip|Bit|ConvNext)ImageProcessor(Fast|Pil)?")
_placements: dict[object, _core.Placement | None] = {}  # What the trials have found.


class Processor(Step):
    """The ``pixel_values`` that a Hugging Face image processor gives for one image.

    Those of ViT, DeiT, CLIP, SigLIP, DINOv2 and ConvNeXt run natively, in either back end.
    """

    def __init__(self, processor: Callable[..., Any]) -> None:
        self.processor = getattr(processor, "image_processor", processor)
        if isinstance(self.processor, type) or not callable(self.processor):
            raise TypeError(
                "Processor needs an image processor, as from AutoImageProcessor.from_pretrained(), "
                f"not {processor!r}"
            )

    def __call__(self, image: Any) -> torch.Tensor:
        values: torch.Tensor = self.processor(images=image, return_tensors="pt")["pixel_values"]
        return values[0] if len(values) == 1 and values.dim() > 2 else values

    def _compile(self, program: Program) -> None:
        kind = type(self.processor)
        if not (_KNOWN.fullmatch(kind.__name__) and kind.__module__.startswith("transformers.")):
            raise NotNative(f"{kind.__name__} is not among the processors that pyshard knows")
        if program.is_tensor:
            raise NotNative("it is given a tensor; leave out the conversion before it")
        try:
            recipe = _read(self.processor)
            if (key := (kind, recipe, program.channels)) not in _placements:
                _placements[key] = self._placement_that_fits(recipe, program.channels)
        except (AttributeError, KeyError, TypeError, ValueError, RuntimeError) as error:
            raise NotNative(f"its settings are not understood ({error})") from None
        if (placement := _placements[key]) is None:
            raise NotNative(f"this version of {kind.__name__} gives other pixels than expected")
        recipe.add(placement, program)

    def _placement_that_fits(self, recipe: "_Recipe", channels: int) -> _core.Placement | None:
        """A class's name has stood for several implementations, so each is tried on noise."""
        side, crop = recipe.size[0] if recipe.size else 8, recipe.crops[0][1] if recipe.crops else 0
        side = max([side, *(max(sides) for sides in recipe.crops)])
        # The first leaves an odd margin that rounds both ways, and the second is resized.
        sizes = (side, side + 4 + (3 + crop - side) % 4), (side * 3 // 2 + 1, side * 4 // 3)
        noise = np.random.default_rng(0)
        trials = [noise.integers(0, 256, (*size, channels), np.uint8) for size in sizes]
        theirs = [self(from_pixels(pixels)) for pixels in trials]
        level = 1.01 * (recipe.factor or 1) / min(map(abs, recipe.std or [1]))
        for placement in (_core.Placement.centre_down, _core.Placement.centre):
            add = functools.partial(recipe.add, placement)
            ours = [run_alone(add, pixels, 0) for pixels in trials]
            if all(
                (a.shape, a.dtype) == (b.shape, b.dtype) and (a.float() - b).abs().max() <= level
                for a, b in zip(ours, theirs, strict=True)
            ):
                return placement
        return None


class _Recipe(NamedTuple):
    on_tensors: bool
    to_rgb: bool
    size: tuple[int, ...]  # The short side, or the height and the width, or nothing.
    interpolation: Any
    crops: tuple[tuple[int, int], ...]
    factor: float | None
    mean: tuple[float, ...]
    std: tuple[float, ...]

    def add(self, placement: _core.Placement, program: Program) -> None:
        if self.to_rgb:
            RGB()._compile(program)
        program.is_tensor, program.dialect = self.on_tensors, Dialect.V2
        if self.size:
            # torchvision's back end maps Pillow's nearest to nearest-exact, which is the same.
            Resize(self.size, self.interpolation or "nearest-exact")._compile(program)
        for crop in self.crops:
            black = (0, 0, 0), _core.PadMode.constant
            program.add(_core.crop_or_pad(_core.Size(*crop), placement, *black))
        program.is_tensor = True
        if self.factor or self.std:
            ToDtype(torch.float32)._compile(program)
            program.scale = program.scale * (self.factor or 1)
        if self.std:
            Normalize(self.mean, self.std)._compile(program)


def _read(processor: Any) -> _Recipe:
    def does(what: str) -> bool:
        return bool(getattr(processor, f"do_{what}", False))

    name = type(processor).__name__
    size = _sides(processor.size) if does("resize") else ()
    crops = []
    if size and name.startswith("ConvNext"):  # It only crops below this size.
        (edge,) = size
        size = (int(edge / processor.crop_pct),) if edge < 384 else (edge, edge)
        crops += [(edge, edge)] if edge < 384 else []
    if does("center_crop"):
        crops.append(height_and_width(_sides(processor.crop_size)))
    # The back ends and their versions pad differently.
    least = height_and_width(size) if size else (0, 0)
    if does("pad") or any(crop[0] > least[0] or crop[1] > least[1] for crop in crops):
        raise NotNative("its processor may pad")
    mean, std = (processor.image_mean, processor.image_std) if does("normalize") else ((), ())
    return _Recipe(
        getattr(processor, "backend", "") == "torchvision" or name.endswith("Fast"),
        does("convert_rgb"),
        size,
        "bilinear" if processor.resample is None else processor.resample,
        tuple(crops),
        float(processor.rescale_factor) if does("rescale") else None,
        tuple(np.ravel(mean).tolist()),
        tuple(np.ravel(std).tolist()),
    )


def _sides(size: Any) -> tuple[int, ...]:
    given = {k: v for k, v in (size if isinstance(size, dict) else vars(size)).items() if v}
    for names in (("shortest_edge",), ("height", "width")):
        if set(given) == set(names):
            return tuple(given[name] for name in names)
    raise NotNative(f"its processor's size is {given}, not a shortest edge or a height and width")
