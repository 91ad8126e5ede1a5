"""Translates the image transforms of timm and open_clip to pyshard's equivalent C++ steps."""

import math
import random
from functools import partial
from typing import Any

import torch

from pyshard import _core
from pyshard._base import checks
from pyshard.transforms._adapters.torchvision import (
    Rule,
    add_resize,
    for_interpolation,
    require_arguments,
)
from pyshard.transforms._color import Grayscale
from pyshard.transforms._containers import RandomApply, weights
from pyshard.transforms._convert import RGB, PILToTensor, ToDtype, ToTensor
from pyshard.transforms._geometry import RandomResizedCrop
from pyshard.transforms._images import MAX_BLUR_RADIUS
from pyshard.transforms._program import NotNative, Program, import_path
from pyshard.transforms._step import (
    MAX_AMOUNT,
    Amount,
    Step,
    add_steps,
    color_style,
    fill_color,
    fill_values,
    height_and_width,
    integers,
    number,
    number_range,
    one_of,
    operation,
    probability,
    warp_style,
    with_probability,
)

# The resizes and crops that both libraries have.


def _resize_keep_ratio(log_uniform_aspect: bool, step: Any, program: Program) -> None:
    require_arguments(
        step,
        "size longest interpolation random_scale_prob random_scale_range random_scale_area "
        "random_aspect_prob random_aspect_range",
    )

    def jitter(name: str, of_area: bool) -> _core.Jitter:
        ends = number_range(f"{name}_range", getattr(step, f"{name}_range"), 1e-3, 1e3)
        return _core.Jitter(probability(getattr(step, f"{name}_prob")), ends, of_area)

    size, longest = _core.Size(*height_and_width(step.size)), number("longest", step.longest, 0, 1)
    scale = jitter("random_scale", bool(getattr(step, "random_scale_area", False)))
    aspect = jitter("random_aspect", log_uniform_aspect)
    add_resize(step, program, partial(_core.resize_keep_ratio, size, longest, scale, aspect))


def _crop_or_pad(placement: _core.Placement, step: Any, program: Program) -> None:
    require_arguments(step, "size fill padding_mode")
    fill = program.levels(fill_color(fill_values(step.fill), program.channels))
    mode = _core.PadMode[getattr(step, "padding_mode", "constant")]
    program.move(_core.crop_or_pad(_core.Size(*height_and_width(step.size)), placement, fill, mode))


# timm's other crops, conversions and erasing.


def _unless_tensor(conversion: Step, step: Any, program: Program) -> None:
    if not program.is_tensor:
        add_steps(program, conversion)


def _resized_crop(step: Any, program: Program) -> None:
    require_arguments(step, "size scale ratio interpolation")
    crop = RandomResizedCrop(step.size, step.scale, step.ratio)
    size = _core.Size(*crop.size)
    add_resize(step, program, partial(_core.random_resized_crop, size, crop.scale, crop.ratio))


def _trim(step: Any, program: Program) -> None:
    require_arguments(step, "border_size")
    program.move(_core.trim(*integers("border_size", step.border_size, [1], 0)))


def _resize_to_patches(step: Any, program: Program, patch: Any) -> None:
    if not step.divisible_by_patch or step.max_ratio is not None:
        raise NotNative("the native version requires divisible_by_patch=True and max_ratio=None")
    count = checks.integer("max_seq_len", step.max_seq_len, 1, 2**31 - 1)
    size = _core.Size(*height_and_width(patch))
    add_resize(step, program, partial(_core.resize_to_patches, size, count))


def _resize_to_sequence(step: Any, program: Program) -> None:
    require_arguments(step, "patch_size max_seq_len divisible_by_patch max_ratio interpolation")
    _resize_to_patches(step, program, step.patch_size)


def _crop_to_sequence(step: Any, program: Program) -> None:
    require_arguments(
        step,
        "patch_size max_seq_len scale ratio interpolation divisible_by_patch max_ratio "
        "final_scale_range attempts",
    )
    if step.final_scale_range is not None or step.attempts != 10:
        raise NotNative("the native version requires final_scale_range=None and attempts=10")
    crop = RandomResizedCrop(1, step.scale, step.ratio)
    program.move(_core.random_area_crop(crop.scale, crop.ratio))
    _resize_to_patches(step, program, (step.patch_h, step.patch_w))


def _erasing(step: Any, program: Program) -> None:
    require_arguments(
        step,
        "probability min_area max_area min_aspect max_aspect mode min_count max_count num_splits "
        "device",
    )
    filling = "noise" if step.per_pixel else "random_colour" if step.rand_color else "zeros"
    if not program.is_tensor or (program.dtype == torch.uint8 and filling != "zeros"):
        raise NotNative("this kind of erasing needs a float tensor. Put the step after ToTensor()")
    min_count = checks.integer("min_count", step.min_count, 0, 1000)
    aspect = sorted(map(math.exp, step.log_aspect_ratio))
    erase = _core.erase_several(
        number_range("(min_area, max_area)", (step.min_area, step.max_area), 0, 1),
        number_range("(min_aspect, max_aspect)", aspect, 1e-6, 1e6),
        (min_count, checks.integer("max_count", step.max_count, min_count, 1000)),
        _core.ErasedWith[filling],
    )
    program.add_unchecked(with_probability(probability(step.probability), erase))
    program.erases_output = True


# timm's RandAugment, AutoAugment and AugMix, and the operations inside them.

_AUGMENT = "timm.data.auto_augment."
_PILLOW = _core.Arithmetic.pillow
_FULL_SCALE = 10  # Magnitudes are divided by this before the slopes below apply.

# How each of timm's level functions converts a magnitude to the argument of an operation.
_AMOUNTS = {
    "enhance": Amount(slope=1.8, base=0.1),
    "enhance_increasing": Amount(slope=0.9, random_sign=True, base=1, limits=(0.1, MAX_AMOUNT)),
    "posterize": Amount(slope=4, truncate=True),
    "posterize_increasing": Amount(slope=-4, truncate=True, base=4),
    "posterize_original": Amount(slope=4, truncate=True, base=4),
    "rotate": Amount(slope=30, random_sign=True),
    "shear": Amount(slope=0.3, random_sign=True),
    "solarize": Amount(slope=256, truncate=True, limits=(0, 256)),
    "solarize_add": Amount(slope=110, truncate=True, limits=(0, 128)),
    "solarize_increasing": Amount(slope=-256, truncate=True, base=256, limits=(0, 256)),
}
_WARPS = {
    "rotate": "rotate",
    "shear_x": "shear_x",
    "shear_y": "shear_y",
    "translate_x_abs": "shift_x",
    "translate_x_rel": "shift_x",
    "translate_y_abs": "shift_y",
    "translate_y_rel": "shift_y",
}
# For each of timm's other operations: the native operation, the minimum and maximum of its
# argument, and the slope and offset that convert timm's argument to the native one.
_COLOR_OPERATIONS: dict[str, tuple[str, float, float, float, float]] = {
    "auto_contrast": ("autocontrast", 0, 0, 1, 0),
    "brightness": ("brightness", -MAX_AMOUNT, MAX_AMOUNT, 1, 0),
    "color": ("saturation", -MAX_AMOUNT, MAX_AMOUNT, 1, 0),
    "contrast": ("contrast", -MAX_AMOUNT, MAX_AMOUNT, 1, 0),
    "desaturate": ("saturation", 0, 1, -1, 1),
    "equalize": ("equalize", 0, 0, 1, 0),
    "gaussian_blur": ("blur", 0, MAX_BLUR_RADIUS, 1, 0),
    "gaussian_blur_rand": ("blur", 0, MAX_BLUR_RADIUS, 2, 0),
    "invert": ("solarize", 0, 0, 1, 0),
    "posterize": ("posterize", 0, 8, 1, 0),
    "sharpness": ("sharpness", -MAX_AMOUNT, MAX_AMOUNT, 1, 0),
    "solarize": ("solarize", -MAX_AMOUNT, MAX_AMOUNT, 1, 0),
    "solarize_add": ("lift_shadows", 0, 255, 1, 0),
}


def _require_pil(program: Program) -> None:
    if program.is_tensor:
        raise NotNative("the step needs a PIL image. Move it before the conversion to a tensor")


def _short_name(function: Any) -> str:
    """Return the name of a function or class in timm's auto_augment module, or raise NotNative."""
    if not (name := import_path(function)).startswith(_AUGMENT):
        raise NotNative(f"the policy contains {function!r}, which is not part of timm")
    return name.removeprefix(_AUGMENT)


def _amount(op: Any) -> Amount:
    """Describe how a timm AugmentOp picks its random strength, such as a rotation's angle."""
    function, options = op.level_fn, {}
    if function is None:
        return Amount()
    if isinstance(function, partial):
        options, function = function.keywords, function.func
    name = _short_name(function).removeprefix("_").removesuffix("_level_to_arg")
    if name == "minmax":
        low, high = options.get("min_val", 0), options.get("max_val", 1)
        amount = Amount(slope=high - low, base=low, limits=(low, high))
    elif name == "translate_abs":
        amount = Amount(slope=op.hparams["translate_const"], random_sign=True)
    elif name == "translate_rel":
        amount = Amount(slope=op.hparams.get("translate_pct", 0.45), random_sign=True)
    else:
        amount = _AMOUNTS[name]
    maximum = number("magnitude_max", op.magnitude_max or _FULL_SCALE, 0, 1000)
    if not _matches_timm(op, amount, maximum):
        raise NotNative(
            f"the installed version of timm scales the magnitude of {op.name} differently from the "
            "native version"
        )
    return amount._replace(
        levels=[number("magnitude", op.magnitude, -1000, 1000) / _FULL_SCALE],
        deviation=max(op.magnitude_std, 0) / _FULL_SCALE,
        max_level=maximum / _FULL_SCALE,
    )


def _matches_timm(op: Any, amount: Amount, maximum: float) -> bool:
    """Return True if pyshard's formula `amount` gives the same strengths as timm's AugmentOp.

    Three magnitudes are compared with the results of `op.level_fn`.
    """

    def native(magnitude: float, sign: int) -> float:
        value = magnitude / _FULL_SCALE * amount.slope
        value = amount.base + sign * (math.trunc(value) if amount.truncate else value)
        return min(max(value, amount.limits[0]), amount.limits[1])

    signs = (1, -1) if amount.random_sign else (1,)
    state = random.getstate()  # Some level functions draw a sign from the global generator.
    expected = {level: op.level_fn(level, op.hparams) for level in (0.0, 0.37 * maximum, maximum)}
    random.setstate(state)
    return all(
        any(math.isclose(value, native(magnitude, sign), abs_tol=1e-9) for sign in signs)
        for magnitude, (value,) in expected.items()
    )


def _operation(op: Any, program: Program) -> _core.Step:
    if _short_name(op) != "AugmentOp":
        raise NotNative(f"pyshard has no native version of timm's operation {type(op).__name__}")
    _require_pil(program)
    name, amount = _short_name(op.aug_fn), _amount(op)
    if name in _WARPS:
        if set(op.kwargs) != {"fillcolor", "resample"}:
            raise NotNative(f"native warps take only fillcolor and resample, not {op.kwargs}")
        amount = amount._replace(relative_to_side=name.endswith("_rel"))
        fill = fill_values(op.kwargs["fillcolor"])
        if len(fill) < program.channels and any(fill):
            raise NotNative(
                "the fill color is a single number, which Pillow does not treat as gray in an RGB "
                "image. Give img_mean three values"
            )

        def warp(mode: Any) -> _core.Step:
            style = warp_style(_PILLOW, mode, fill, program.channels)
            return operation(_WARPS[name], amount, style)

        step = for_interpolation(op.kwargs["resample"], warp)
    else:
        native, minimum, maximum, slope, base = _COLOR_OPERATIONS[name]
        low, high = sorted(min(max(base + slope * end, minimum), maximum) for end in amount.limits)
        amount = amount._replace(
            slope=slope * amount.slope,
            base=base + slope * amount.base,
            limits=(low, high),
            uniform_from=0.1 if name == "gaussian_blur_rand" else None,
        )
        step = operation(native, amount, color_style(_PILLOW))
    return step if op.prob >= 1 else with_probability(op.prob, step)


def _operations(ops: Any, program: Program) -> list[_core.Step]:
    for op in ops[:1]:
        require_arguments(op, "name prob magnitude hparams")
    return [_operation(op, program) for op in ops]


def _rand_augment(step: Any, program: Program) -> None:
    require_arguments(step, "ops num_layers choice_weights")
    options = [[native] for native in _operations(step.ops, program)]
    p = [] if step.choice_weights is None else weights(step.choice_weights, len(options))
    # With weights, timm samples the operations without replacement.
    count = checks.integer("num_layers", step.num_layers, 0, sum(map(bool, p)) or 10_000)
    program.add(_core.choose(options, p, (count, count), not p))


def _auto_augment(step: Any, program: Program) -> None:
    require_arguments(step, "policy")
    program.add(one_of([_operations(ops, program) for ops in step.policy]))


def _aug_mix(step: Any, program: Program) -> None:
    require_arguments(step, "ops alpha width depth blended")
    depth = (checks.integer("depth", step.depth, 1, 1000),) * 2 if step.depth > 0 else (1, 3)
    chain = _core.choose([[native] for native in _operations(step.ops, program)], [], depth, True)
    width = checks.integer("width", step.width, 1, 1000)
    mixing = _core.Mixing.timm_blended if step.blended else _core.Mixing.timm
    alpha = number("alpha", step.alpha, 1 / MAX_AMOUNT, MAX_AMOUNT)
    program.add(_core.aug_mix(chain, width, alpha, mixing))


# open_clip's other steps.


def _to_rgb(step: Any, program: Program) -> None:
    _require_pil(program)
    add_steps(program, RGB())


def _convert_mode(step: Any, program: Program) -> None:
    if not program.is_tensor:
        is_rgb = checks.choice("mode", step.mode, ("RGB", "L")) == "RGB"
        add_steps(program, RGB() if is_rgb else Grayscale())


def _to_tensor(step: Any, program: Program) -> None:
    if not program.is_tensor:
        add_steps(program, ToTensor())
    elif program.dtype == torch.uint8:
        add_steps(program, ToDtype(torch.float32, True))


def _random_apply(step: Any, program: Program) -> None:
    require_arguments(step, "brightness contrast saturation hue p")
    add_steps(program, RandomApply([step.transf], step.p))


RULES: dict[str, Rule] = {
    "timm.data.naflex_transforms.RandomResizedCropToSequence": _crop_to_sequence,
    "timm.data.naflex_transforms.ResizeToSequence": _resize_to_sequence,
    "timm.data.random_erasing.RandomErasing": _erasing,
    "timm.data.transforms.CenterCropOrPad": partial(_crop_or_pad, _core.Placement.centre),
    "timm.data.transforms.MaybePILToTensor": partial(_unless_tensor, PILToTensor()),
    "timm.data.transforms.MaybeToTensor": partial(_unless_tensor, ToTensor()),
    "timm.data.transforms.RandomCropOrPad": partial(_crop_or_pad, _core.Placement.random),
    "timm.data.transforms.RandomResizedCropAndInterpolation": _resized_crop,
    "timm.data.transforms.ResizeKeepRatio": partial(_resize_keep_ratio, True),
    "timm.data.transforms.TrimBorder": _trim,
    f"{_AUGMENT}AugMixAugment": _aug_mix,
    f"{_AUGMENT}AugmentOp": lambda op, program: program.add(*_operations([op], program)),
    f"{_AUGMENT}AutoAugment": _auto_augment,
    f"{_AUGMENT}RandAugment": _rand_augment,
    "open_clip.transform._convert_to_rgb": _to_rgb,
    "open_clip.transform.CenterCropOrPad": partial(_crop_or_pad, _core.Placement.centre),
    "open_clip.transform.MaybeConvertMode": _convert_mode,
    "open_clip.transform.MaybeToTensor": _to_tensor,
    "open_clip.transform.ResizeKeepRatio": partial(_resize_keep_ratio, False),
    "open_clip.transform.color_jitter": _random_apply,
    "open_clip.transform.gray_scale": _random_apply,
}
