"""A compiled image transform: the first steps, which run in C++, and the rest, in Python."""

import copy
import enum
import inspect
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import PIL.Image
import torch

from pyshard import _core
from pyshard.transforms._images import AnyImage, ImageKind
from pyshard.transforms._lazy import InfoReader, Record, load, record_of
from pyshard.transforms._source import NO_PIXEL_LIMIT, PipelineOutput

DTYPES = {
    torch.uint8: _core.Dtype.uint8,
    torch.float32: _core.Dtype.float32,
    torch.float16: _core.Dtype.float16,
    torch.bfloat16: _core.Dtype.bfloat16,
}
# The prefixes of the modules whose steps are fully described by their class and attributes.
STEP_PACKAGES = "pyshard.transforms", "torchvision.", "timm.", "open_clip."
OWN_COMPOSE = "pyshard.transforms.Compose"
# An instance that sets one of these attributes no longer behaves like its class.
_OVERRIDES = (
    *("forward", "transform", "get_params", "make_params", "_forward_hooks", "_forward_pre_hooks"),
    *("_augmentation_space", "_AUGMENTATION_SPACE", "_PARTIAL_AUGMENTATION_SPACE"),
)


class NotNative(Exception):
    """Raised when a transform step cannot run natively (in C++), and so has to run in Python.

    The message gives the reason and the fix. It completes the sentence "The step cannot run
    natively because ...", and has no final period.
    """


class Origin(enum.Enum):
    """The library that a transform step comes from. Each value is how it rounds uint8 pixels."""

    PYSHARD = _core.Arithmetic.pillow
    TORCHVISION_V1 = _core.Arithmetic.torch_v1
    TORCHVISION_V2 = _core.Arithmetic.torch_v2


class FloatConversion(NamedTuple):
    """Turns 8-bit pixels into ``pixel * scale + bias``, with a scale and bias for each channel."""

    scale: tuple[float, ...]
    bias: tuple[float, ...]
    dtype: torch.dtype


class Program:
    """A compiled image transform, split at the first step that cannot run natively (in C++).

    Each step adds itself to this object, which tracks the image's type and value range. C++ code
    keeps pixels on the scale of 0 to 255 until the end. Conversions and `Normalize` only change how
    they are written to the output: as `dtype`, and with the value ``pixel * scale + bias``.

    A step must assign new values to the attributes instead of mutating them, because branches and
    the compiler's rollback use shallow copies.
    """

    def __init__(
        self,
        transform: Any,
        kind: ImageKind,
        channels_last: bool,
        compiler: Callable[["Program", Any], object],
    ) -> None:
        self._compiler = compiler
        self.channels, self.is_tensor, self.tensor_subclass = self.input_kind = kind
        self.channels_last = channels_last
        self.dtype = torch.uint8
        self.scale = np.ones(3)
        self.bias = np.zeros(3)
        # Floats are erased after the output is written, so only more erasing can follow natively.
        self.erases_output = False
        self.has_float_steps = False  # True if a native step follows the conversion to floats.
        self.origin = Origin.PYSHARD  # The origin of the step that is being compiled.
        self.is_branch = False
        self.feeds_python = False  # True if Python steps of another program take the result.
        self._compile(transform)

    def _compile(self, transform: Any) -> None:
        self.steps: list[_core.Step] = []
        # How many of `steps` lead the others, are not random, and give 8 bits.
        self.fixed_steps = 0
        self.fixed_native = 0  # How many of `native` those come from.
        self.views: list[Program] = []
        self.native: list[Callable[[Any], Any]] = []  # The user's steps that `steps` implements.
        self.motions: list[_core.Motion] = []  # How each step in `native` moves pixels.
        self.python: list[Callable[[Any], Any]] = []
        self.reason = ""  # Why the first step in `python` cannot run natively.
        self._compiler(self, transform)

    # Methods that steps call while they are compiled.

    def add(self, step: _core.Step) -> None:
        """Append a C++ step that needs an 8-bit image. Raises NotNative if the image is float."""
        if self.dtype != torch.uint8 and not self.erases_output:
            raise NotNative(
                "its C++ implementation needs an 8-bit image, but the step comes after the "
                "conversion to floats. Move the step before that conversion"
            )
        self.move(step)

    def move(self, step: _core.Step) -> None:
        """Append a C++ resize, crop, pad or flip. These steps also accept a float image."""
        self.require_unerased()
        self.add_unchecked(step)

    def levels(self, fill: Sequence[float]) -> list[float]:
        """Convert a fill color from the tensor's current value range to pixel values of 0 to 255.

        This undoes the scaling and normalization of the steps so far.
        """
        return list((fill - self.bias) / self.scale)

    def add_unchecked(self, step: _core.Step) -> None:
        self.has_float_steps |= self.dtype != torch.uint8
        if self.fixed_steps == len(self.steps) and not step.draws and not self.has_float_steps:
            self.fixed_steps, self.fixed_native = self.fixed_steps + 1, len(self.native) + 1
        self.steps = [*self.steps, step]

    def require_unerased(self) -> None:
        if self.erases_output:
            raise NotNative(
                "the step comes after RandomErasing, which only more erasing can follow in C++. "
                "Make RandomErasing the last step"
            )

    def branch(self, transform: Any) -> "Program":
        """Compile a nested `transform` separately, to run on the result of the steps so far."""
        branch = copy.copy(self)
        branch.is_branch = True
        branch._compile(transform)
        return branch

    def alternatives(self, transforms: Iterable[Any], *, keep_kind: bool) -> list[list[_core.Step]]:
        """Compile the transforms inside a step such as RandomChoice, and return their C++ steps.

        The transforms must all produce the same image type and value range. With `keep_kind`, those
        must also match the input's.
        """
        branches = [self.branch(transform) for transform in transforms]
        for branch in branches:
            if branch.python:
                name = step_name(branch.python[0])
                raise NotNative(f"the step {name} inside it runs in Python, since {branch.reason}")
        result = self if keep_kind else branches[0]
        if any(branch._format() != result._format() for branch in branches):
            raise NotNative(
                "the image's type, channel count or value range would depend on a random choice. "
                "Move the step that converts the image out of the random container"
            )
        self.channels, self.is_tensor, self.tensor_subclass = result.kind
        self.dtype, self.scale, self.bias = result.dtype, result.scale, result.bias
        self.erases_output = any(branch.erases_output for branch in branches)
        return [branch.steps for branch in branches]

    def _format(self) -> tuple[object, ...]:
        return self.kind, self.dtype, self.scale.tolist(), self.bias.tolist()

    @property
    def arithmetic(self) -> _core.Arithmetic:
        """How the library of the step being compiled rounds pixel values, which C++ must match."""
        return self.origin.value if self.is_tensor else _core.Arithmetic.pillow

    # Methods that describe and run the finished program.

    @property
    def kind(self) -> ImageKind:
        """The channel count and type (PIL image or tensor) of the image after the C++ steps."""
        return ImageKind(self.channels, self.is_tensor, self.tensor_subclass)

    @property
    def outputs(self) -> list["Program"]:
        """The compiled transform of each output image: those in `Views`, or else just `self`."""
        return self.views or [self]

    @property
    def first_with_python(self) -> "Program | None":
        """The first part of this transform that has Python steps, or None if all run in C++.

        The transforms inside a `Views` step are checked first, and then the main one.
        """
        return next((part for part in (*self.views, self) if part.python), None)

    @property
    def draws(self) -> bool:
        """True if any of this transform's C++ steps uses random numbers."""
        return any(step.draws for part in (self, *self.views) for step in part.steps)

    @property
    def conversions(self) -> tuple["FloatConversion", ...]:
        """The scale, bias and dtype that convert each output image from uint8 to floats.

        The tuple is empty unless every output ends with that conversion, and no step is in Python.
        """
        if self.first_with_python or any(
            output.dtype == torch.uint8 or output.has_float_steps for output in self.outputs
        ):
            return ()
        return tuple(
            FloatConversion(
                tuple(output.scale[: output.channels].tolist()),
                tuple(output.bias[: output.channels].tolist()),
                output.dtype,
            )
            for output in self.outputs
        )

    @property
    def gives_pil(self) -> bool:
        """True if the transform's C++ steps hand a PIL image to a step that runs in Python."""
        return any(map(self._needs_pil, self.outputs))

    def _needs_pil(self, output: "Program") -> bool:
        return not output.is_tensor and self._has_python_after(output)

    def _has_python_after(self, output: "Program") -> bool:
        return bool(output.python or self.python or self.feeds_python)

    def pipeline(
        self, stream: int = 0, options: _core.DecodeOptions | None = None, *, converts: bool = True
    ) -> _core.Pipeline:
        """Build the C++ object that decodes an image and runs this transform's C++ steps.

        Omit `options` if the input pixels are already decoded. With `converts=False`, the output
        stays uint8, and the caller must apply `conversions` to get floats.
        """
        channels = self.input_kind.channels
        options = options or _core.DecodeOptions(channels, False, None, 0.0, NO_PIXEL_LIMIT)
        views = []
        for output in self.outputs:
            scale, bias = output.scale.tolist(), output.bias.tolist()
            channels_last = self.channels_last or self._needs_pil(output)
            dtype = output.dtype if converts else torch.uint8
            format = _core.Format(DTYPES[dtype], channels_last, scale, bias)
            views.append(_core.View(output.steps if self.views else [], format))
        return _core.Pipeline(options, self.steps, views, stream)

    def images(self, values: PipelineOutput, read_info: InfoReader = dict) -> list[Any]:
        """Convert the raw output of the C++ steps to a list of images, several with `Views`.

        An image has the type that the next Python step expects, and is a plain tensor if no step
        follows. A PIL image is a `LazyImage`, and `read_info` gives its metadata.
        """
        images: list[Any] = []
        for output, (flat, height, width) in zip(self.outputs, values, strict=True):
            if self._needs_pil(output):
                images.append(Record.of_pixels(flat.reshape(height, width, -1), read_info).image())
                continue
            tensor = torch.from_numpy(flat).view(output.dtype)
            if self.channels_last:
                tensor = tensor.view(height, width, -1).permute(2, 0, 1)
            else:
                tensor = tensor.view(-1, height, width)
            subclass = output.tensor_subclass if self._has_python_after(output) else None
            images.append(subclass(tensor) if subclass else tensor)
        return images


def run_natively(add_steps: Callable[[Program], object], image: AnyImage, seed: int) -> Any:
    """Run C++ transform steps on one image, with Pillow's rounding, and return the result.

    `add_steps` supplies the steps, by adding them to the empty `Program` that it receives.
    """
    source, steps, mode, _, read_info = Record.of(image)
    program = Program(None, ImageKind(len(mode)), False, lambda program, _: add_steps(program))
    program.feeds_python = isinstance(image, PIL.Image.Image)
    (result,) = program.images(
        source.run(source.extended(steps, program.pipeline()), seed), read_info
    )
    return result if record_of(image) else load(result)


def step_name(step: object) -> str:
    """Return the short name of a function, or of an object's class, for use in messages."""
    return getattr(step, "__name__", None) or type(step).__name__


def import_path(step: Any) -> str:
    """Return the module and name of a function, or of a step's class.

    The result is empty for a step that has a hook or a replaced method.
    """
    if any(map(getattr(step, "__dict__", {}).get, _OVERRIDES)):
        return ""
    definition = step if inspect.isfunction(step) else type(step)
    return f"{definition.__module__}.{definition.__qualname__}"
