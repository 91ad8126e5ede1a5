"""Which steps of an image move its pixels where no other field can see it."""

import re
from collections.abc import Iterable
from typing import Any

from pyshard.transforms._program import Program, step_name

_TURNS = re.compile("Vertical|Aug|Rotation|Affine|Perspective")
_KEEPS_PLACES = re.compile(
    "tensor|toimage|topil|dtype|normali[sz]e|colou?r|gr[ae]y|rgb|blur|noise|solari|posteri|equali"
    "|contrast|sharp|invert|photometric|erasing|jpeg|channel|identity",
    re.IGNORECASE,
)


def native_turns(program: Program) -> list[str]:
    """The names of the native steps that do more than crop, resize, pad and mirror."""
    return list(filter(_TURNS.search, _names(program, "native")))


def python_moves(program: Program) -> list[str]:
    """The names of the steps in or after Python that may move pixels, as far as names tell."""
    return [name for name in _names(program, "python") if not _KEEPS_PLACES.search(name)]


def python_steps_like(program: Program, pattern: str) -> list[str]:
    return [name for name in _names(program, "python") if re.search(pattern, name, re.IGNORECASE)]


def require_native_moves(program: Program, who: str, image: object) -> None:
    if moves := python_moves(program):
        raise ValueError(
            f"{who} cannot see what {moves[0]} does to the places of pixels, since it runs in or "
            f"after Python in {image!r}. Put the steps that move pixels first, and move the Python "
            "ones into the dataset's transform="
        )


def _names(program: Program, place: str) -> list[str]:
    names = []
    for part in (program, *program.views):
        steps: list[Any] = list(getattr(part, place))
        for step in steps:
            name, inner = step_name(step), getattr(step, "transforms", None)
            if not isinstance(inner, Iterable):
                names.append(name)
            elif not (place == "native" and name == "Views"):
                steps += inner
    return list(dict.fromkeys(names))
