"""The transform that wraps a Hugging Face image processor, and runs the common ones in C++."""

import functools
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

from pyshard import _core
from pyshard.transforms._convert import RGB, Normalize, ToDtype
from pyshard.transforms._geometry import Resize
from pyshard.transforms._images import from_pixels
from pyshard.transforms._program import NotNative, Origin, Program, run_natively
from pyshard.transforms._step import Step, add_steps, height_and_width

_SUPPORTED = re.compile("(ViT|DeiT|CLIP|Siglip|Bit|ConvNext)ImageProcessor(Fast|Pil)?")
# The crop placement that reproduces each processor tested so far, or None if neither one does.
_placements: dict[object, _core.Placement | None] = {}


class Processor(Step):
    """Apply a Hugging Face image processor to one image, and return its ``pixel_values``.

    The processors of ViT, DeiT, CLIP, SigLIP, DINOv2 and ConvNeXt run natively (in C++), with
    either their PIL or their torchvision backend. All other processors run in Python.
    """

    def __init__(self, processor: Callable[..., Any]) -> None:
        self.processor = getattr(processor, "image_processor", processor)
        if isinstance(self.processor, type) or not callable(self.processor):
            raise TypeError(
                "processor must be a Hugging Face image processor, such as the result of "
                f"AutoImageProcessor.from_pretrained(), not {processor!r}"
            )

    def __call__(self, image: Any) -> torch.Tensor:
        values: torch.Tensor = self.processor(images=image, return_tensors="pt")["pixel_values"]
        return values[0] if len(values) == 1 and values.dim() > 2 else values

    def _compile(self, program: Program) -> None:
        cls = type(self.processor)
        if not (_SUPPORTED.fullmatch(cls.__name__) and cls.__module__.startswith("transformers.")):
            raise NotNative(
                f"pyshard has no C++ implementation of the processor {cls.__name__}. For speed, "
                "write its resize, crop and normalization as steps of pyshard.transforms"
            )
        if program.is_tensor:
            raise NotNative("the processor's input is a tensor. Remove the conversion before it")
        try:
            settings = _read_settings(self.processor)
            if (key := (cls, settings, program.channels)) not in _placements:
                _placements[key] = self._matching_placement(settings, program.channels)
        except (AttributeError, KeyError, TypeError, ValueError, RuntimeError) as error:
            raise NotNative(f"pyshard cannot read the processor's settings ({error})") from None
        if (placement := _placements[key]) is None:
            raise NotNative(
                f"the installed version of {cls.__name__} returned different pixels from "
                "pyshard's C++ implementation on a test image. For speed, write its resize, crop "
                "and normalization as steps of pyshard.transforms"
            )
        settings.add(placement, program)

    def _matching_placement(self, settings: "_Settings", channels: int) -> _core.Placement | None:
        """Find how to round the center crop's offset so that C++ gives the processor's pixels.

        Returns None if no rounding does. Hugging Face processors have changed between releases, so
        the installed one is tested on images of noise.
        """
        side = settings.size[0] if settings.size else 8
        crop = settings.crops[0][1] if settings.crops else 0
        side = max([side, *(max(sides) for sides in settings.crops)])
        # The first size leaves an odd margin, where the placements differ. The second is resized.
        sizes = (side, side + 4 + (3 + crop - side) % 4), (side * 3 // 2 + 1, side * 4 // 3)
        noise = np.random.default_rng(0)
        images = [noise.integers(0, 256, (*size, channels), np.uint8) for size in sizes]
        expected = [self(from_pixels(pixels)) for pixels in images]
        # The results may differ by one 8-bit pixel value, before scaling and normalization.
        tolerance = 1.01 * (settings.factor or 1) / min(map(abs, settings.std or [1]))
        for placement in (_core.Placement.centre_down, _core.Placement.centre):
            add = functools.partial(settings.add, placement)
            actual = [run_natively(add, from_pixels(pixels), 0) for pixels in images]
            if all(
                (a.shape, a.dtype) == (b.shape, b.dtype)
                and (a.float() - b).abs().max() <= tolerance
                for a, b in zip(actual, expected, strict=True)
            ):
                return placement
        return None


class _Settings(NamedTuple):
    """The preprocessing steps that a Hugging Face image processor is configured to apply."""

    on_tensors: bool
    to_rgb: bool
    size: tuple[int, ...]  # (shorter side,), or (height, width), or empty for no resize.
    interpolation: Any
    crops: tuple[tuple[int, int], ...]
    factor: float | None
    mean: tuple[float, ...]
    std: tuple[float, ...]

    def add(self, placement: _core.Placement, program: Program) -> None:
        if self.to_rgb:
            add_steps(program, RGB())
        program.is_tensor, program.origin = self.on_tensors, Origin.TORCHVISION_V2
        if self.size:
            # Pillow's nearest filter is 0, which the torchvision backend maps to nearest-exact.
            add_steps(program, Resize(self.size, self.interpolation or "nearest-exact"))
        for crop in self.crops:
            black = (0, 0, 0), _core.PadMode.constant
            program.add(_core.crop_or_pad(_core.Size(*crop), placement, *black))
        program.is_tensor = True
        if self.factor or self.std:
            add_steps(program, ToDtype(torch.float32))
            program.scale = program.scale * (self.factor or 1)
        if self.std:
            add_steps(program, Normalize(self.mean, self.std))


def _read_settings(processor: Any) -> _Settings:
    def is_enabled(option: str) -> bool:
        return bool(getattr(processor, f"do_{option}", False))

    name = type(processor).__name__
    size = _size_tuple(processor.size) if is_enabled("resize") else ()
    crops = []
    if size and name.startswith("ConvNext"):  # ConvNeXt crops only for sizes below 384.
        (edge,) = size
        size = (int(edge / processor.crop_pct),) if edge < 384 else (edge, edge)
        crops += [(edge, edge)] if edge < 384 else []
    if is_enabled("center_crop"):
        crops.append(height_and_width(_size_tuple(processor.crop_size)))
    # Padding is not supported, because it differs between backends and between versions.
    min_size = height_and_width(size) if size else (0, 0)
    if is_enabled("pad") or any(crop[0] > min_size[0] or crop[1] > min_size[1] for crop in crops):
        raise NotNative(
            "the processor may pad the image, and pyshard's C++ code does not reproduce that "
            "padding. If you need no padding, set the processor's do_pad=False, and keep "
            "do_resize=True with a size that is at least its crop_size"
        )
    mean, std = (processor.image_mean, processor.image_std) if is_enabled("normalize") else ((), ())
    return _Settings(
        getattr(processor, "backend", "") == "torchvision" or name.endswith("Fast"),
        is_enabled("convert_rgb"),
        size,
        "bilinear" if processor.resample is None else processor.resample,
        tuple(crops),
        float(processor.rescale_factor) if is_enabled("rescale") else None,
        tuple(np.ravel(mean).tolist()),
        tuple(np.ravel(std).tolist()),
    )


def _size_tuple(size: Any) -> tuple[int, ...]:
    given = {k: v for k, v in (size if isinstance(size, dict) else vars(size)).items() if v}
    for names in (("shortest_edge",), ("height", "width")):
        if set(given) == set(names):
            return tuple(given[name] for name in names)
    raise NotNative(
        f"the processor's size is {given}, but pyshard's C++ implementation supports only a "
        "shortest_edge, or a height and a width. Set the size in one of those forms"
    )
