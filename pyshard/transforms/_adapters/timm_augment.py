"""timm's RandAugment, AutoAugment and AugMix, and the operations that they hold."""

import functools
import math
import random
from typing import Any

from pyshard import _core
from pyshard._base import checks
from pyshard.transforms._adapters.rule import Rule, any_of, name_of, require_arguments
from pyshard.transforms._containers import weights
from pyshard.transforms._operations import (
    MOST_BLUR_RADIUS,
    Amount,
    operation,
    plain_style,
    sometimes,
    warp_style,
)
from pyshard.transforms._program import NotNative, Program
from pyshard.transforms._step import LARGE, fill_levels, interpolation_mode, number

_MODULE = "timm.data.auto_augment."
_PILLOW = _core.Arithmetic.pillow
_FULL = 10  # The magnitude that the slopes below are for.

# What timm's functions make of a magnitude, by their names.
_AMOUNTS = {
    "enhance": Amount(slope=1.8, base=0.1),
    "enhance_increasing": Amount(slope=0.9, either_sign=True, base=1, limits=(0.1, LARGE)),
    "posterize": Amount(slope=4, whole=True),
    "posterize_increasing": Amount(slope=-4, whole=True, base=4),
    "posterize_original": Amount(slope=4, whole=True, base=4),
    "rotate": Amount(slope=30, either_sign=True),
    "shear": Amount(slope=0.3, either_sign=True),
    "solarize": Amount(slope=256, whole=True, limits=(0, 256)),
    "solarize_add": Amount(slope=110, whole=True, limits=(0, 128)),
    "solarize_increasing": Amount(slope=-256, whole=True, base=256, limits=(0, 256)),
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
# The native operation, the least and the most that it takes, and a line to its number from timm's.
_OTHERS: dict[str, tuple[str, float, float, float, float]] = {
    "auto_contrast": ("autocontrast", 0, 0, 1, 0),
    "brightness": ("brightness", -LARGE, LARGE, 1, 0),
    "color": ("saturation", -LARGE, LARGE, 1, 0),
    "contrast": ("contrast", -LARGE, LARGE, 1, 0),
    "desaturate": ("saturation", 0, 1, -1, 1),
    "equalize": ("equalize", 0, 0, 1, 0),
    "gaussian_blur": ("blur", 0, MOST_BLUR_RADIUS, 1, 0),
    "gaussian_blur_rand": ("blur", 0, MOST_BLUR_RADIUS, 2, 0),
    "invert": ("solarize", 0, 0, 1, 0),
    "posterize": ("posterize", 0, 8, 1, 0),
    "sharpness": ("sharpness", -LARGE, LARGE, 1, 0),
    "solarize": ("solarize", -LARGE, LARGE, 1, 0),
    "solarize_add": ("lift_shadows", 0, 255, 1, 0),
}


def _short_name(function: Any) -> str:
    if not (name := name_of(function)).startswith(_MODULE):
        raise NotNative(f"it holds {function!r}, which is not timm's own")
    return name.removeprefix(_MODULE)


def _amount(op: Any) -> Amount:
    function, options = op.level_fn, {}
    if function is None:
        return Amount()
    if isinstance(function, functools.partial):
        options, function = function.keywords, function.func
    name = _short_name(function).removeprefix("_").removesuffix("_level_to_arg")
    if name == "minmax":
        low, high = options.get("min_val", 0), options.get("max_val", 1)
        amount = Amount(slope=high - low, base=low, limits=(low, high))
    elif name == "translate_abs":
        amount = Amount(slope=op.hparams["translate_const"], either_sign=True)
    elif name == "translate_rel":
        amount = Amount(slope=op.hparams.get("translate_pct", 0.45), either_sign=True)
    else:
        amount = _AMOUNTS[name]
    most = number("magnitude_max", op.magnitude_max or _FULL, 0, 1000)
    if not _agrees(op, amount, most):
        raise NotNative(f"this version of timm scales the magnitude of {op.name} differently")
    return amount._replace(
        levels=[number("magnitude", op.magnitude, -1000, 1000) / _FULL],
        deviation=max(op.magnitude_std, 0) / _FULL,
        most_level=most / _FULL,
    )


def _agrees(op: Any, amount: Amount, most: float) -> bool:
    """Whether timm's function gives what `amount` would, at a few magnitudes."""

    def ours(magnitude: float, sign: int) -> float:
        value = magnitude / _FULL * amount.slope
        value = amount.base + sign * (math.trunc(value) if amount.whole else value)
        return min(max(value, amount.limits[0]), amount.limits[1])

    signs = (1, -1) if amount.either_sign else (1,)
    state = random.getstate()  # Some draw a sign.
    theirs = {share * most: op.level_fn(share * most, op.hparams) for share in (0, 0.37, 1)}
    random.setstate(state)
    return all(
        any(math.isclose(value, ours(magnitude, sign), abs_tol=1e-9) for sign in signs)
        for magnitude, (value,) in theirs.items()
    )


def _operation(op: Any, program: Program) -> list[_core.Step]:
    if _short_name(op) != "AugmentOp":
        raise NotNative(f"pyshard does not know its operation {type(op).__name__}")
    if program.is_tensor:
        raise NotNative("it needs a PIL image")
    name, amount = _short_name(op.aug_fn), _amount(op)
    if name in _WARPS:
        if set(op.kwargs) != {"fillcolor", "resample"}:
            raise NotNative(f"pyshard does not know all of {op.kwargs}")
        amount = amount._replace(by_side=name.endswith("_rel"))
        fill = fill_levels(op.kwargs["fillcolor"])
        if len(fill) < program.channels and any(fill):
            raise NotNative("to Pillow, one number is no grey in RGB; give img_mean three")

        def warp(mode: Any) -> list[_core.Step]:
            style = warp_style(_PILLOW, interpolation_mode(mode), fill, program.channels)
            return [operation(_WARPS[name], amount, style)]

        (step,) = any_of(op.kwargs["resample"], warp)
    else:
        native, least, most, slope, base = _OTHERS[name]
        low, high = sorted(min(max(base + slope * end, least), most) for end in amount.limits)
        amount = amount._replace(
            slope=slope * amount.slope,
            base=base + slope * amount.base,
            limits=(low, high),
            uniform_from=0.1 if name == "gaussian_blur_rand" else None,
        )
        step = operation(native, amount, plain_style(_PILLOW))
    return [step if op.prob >= 1 else sometimes(op.prob, step)]


def _options(ops: Any, program: Program) -> list[list[_core.Step]]:
    for op in ops[:1]:
        require_arguments(op, "name prob magnitude hparams")
    return [_operation(op, program) for op in ops]


def _rand_augment(step: Any, program: Program) -> None:
    require_arguments(step, "ops num_layers choice_weights")
    options = _options(step.ops, program)
    shares = [] if step.choice_weights is None else weights(step.choice_weights, len(options))
    # With weights, none is chosen twice.
    count = checks.integer("num_layers", step.num_layers, 0, sum(map(bool, shares)) or 10_000)
    program.add(_core.choose(options, shares, (count, count), not shares))


def _auto_augment(step: Any, program: Program) -> None:
    require_arguments(step, "policy")
    options = [[one for (one,) in _options(ops, program)] for ops in step.policy]
    program.add(_core.choose(options, [], (1, 1), True))


def _aug_mix(step: Any, program: Program) -> None:
    require_arguments(step, "ops alpha width depth blended")
    depth = (checks.integer("depth", step.depth, 1, 1000),) * 2 if step.depth > 0 else (1, 3)
    chain = _core.choose(_options(step.ops, program), [], depth, True)
    width = checks.integer("width", step.width, 1, 1000)
    mixing = _core.Mixing.timm_blended if step.blended else _core.Mixing.timm
    program.add(_core.aug_mix(chain, width, number("alpha", step.alpha, 1 / LARGE, LARGE), mixing))


RULES: dict[str, Rule] = {
    f"{_MODULE}AugMixAugment": _aug_mix,
    f"{_MODULE}AugmentOp": lambda op, program: program.add(*_options([op], program)[0]),
    f"{_MODULE}AutoAugment": _auto_augment,
    f"{_MODULE}RandAugment": _rand_augment,
}
