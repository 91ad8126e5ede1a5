"""Which steps of an image move its pixels, as far as their names tell."""

import re
from collections.abc import Iterable
from typing import Any

from pyshard.transforms._program import Program, step_name

_KNOWN_PACKAGES = ("pyshard", "torch", "torchvision", "timm", "open_clip", "albumentations")
_TURNS = "Vertical|Aug|Rotation|Affine|Perspective"
_DRAWN_MOVES = "Random.*(Crop|Flip|Rotation|Affine|Perspective|Size)|ScaleJitter|Augment"
_KEEPS_PLACES = re.compile(
    "tensor|toimage|topil|dtype|normali[sz]e|colou?r|gr[ae]y|rgb|blur|noise|solari|posteri|equali"
    "|contrast|sharp|invert|photometric|erasing|jpeg|channel|identity",
    re.IGNORECASE,
)


def native_turns(program: Program) -> list[str]:
    """The native steps that do more than crop, resize, pad and mirror."""
    return steps_like(_steps_in(program, "native"), _TURNS)


def drawn_moves(program: Program) -> list[str]:
    return steps_like(_steps_in(program, "native") + _steps_in(program, "python"), _DRAWN_MOVES)


def python_moves(program: Program) -> list[str]:
    """The steps in or after Python that may move pixels."""
    steps = (step for step in _flat(_steps_in(program, "python")) if not _holds_steps(step))
    return [name for name in _names(steps) if not _KEEPS_PLACES.search(name)]


def python_steps_like(program: Program, pattern: str) -> list[str]:
    return steps_like(_steps_in(program, "python"), f"(?i){pattern}")


def steps_like(steps: list[Any], pattern: str) -> list[str]:
    return [name for name in _names(_flat(steps)) if re.search(pattern, name)]


def require_native_moves(program: Program, who: str, image: object) -> None:
    """Only a known package's step is taken at its name's word."""
    own = (step for step in _flat(_steps_in(program, "python")) if not _is_known(step))
    if doubtful := python_moves(program) + _names(own):
        raise ValueError(
            f"{who} cannot see what {doubtful[0]} does to the places of pixels, since it runs in "
            f"or after Python in {image!r}. Put native steps that move pixels first, with plain "
            "numbers for fill; a Mask has its own. Move other steps into the dataset's "
            "transform=, and there apply to the mask too any that moves pixels"
        )


def _steps_in(program: Program, place: str) -> list[Any]:
    steps = [step for part in (program, *program.views) for step in getattr(part, place)]
    return [step for step in steps if place != "native" or step_name(step) != "Views"]


def _holds_steps(step: Any) -> bool:
    return isinstance(getattr(step, "transforms", None), Iterable)


def _flat(steps: list[Any]) -> list[Any]:
    """With the steps inside them."""
    steps = list(steps)
    for step in steps:
        steps += step.transforms if _holds_steps(step) else ()
    return steps


def _is_known(step: Any) -> bool:
    return str(getattr(step, "__module__", "")).partition(".")[0] in _KNOWN_PACKAGES


def _names(steps: Iterable[Any]) -> list[str]:
    return list(dict.fromkeys(map(step_name, steps)))
