"""The field that tells where an image was cut from."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch

from pyshard._base.errors import warn
from pyshard._base.released import public
from pyshard._fields.field import Field, Rows
from pyshard._fields.image import Image
from pyshard.transforms._program import step_name

_TURNS = re.compile("Vertical|Aug|Rotation|Affine|Perspective")
_KEEPS_PLACES = re.compile(
    "tensor|toimage|topil|dtype|normali[sz]e|colou?r|gr[ae]y|rgb|blur|noise|solari|posteri|equali"
    "|contrast|sharp|invert|photometric|erasing|jpeg|channel|identity",
    re.IGNORECASE,
)


@public
class Geometry(Field):
    """Where the image of another field came from, as seven integers.

    They are the stored height and width; the top, left, height and width of the last native crop,
    in the frame that its step saw; and 1 if the image was flipped. `image_field` is that field's
    name or, in a tuple, its position. With Views, there is a row for each view.
    """

    def __init__(self, image_field: str | int) -> None:
        self._image_field = image_field

    def __repr__(self) -> str:
        return f"Geometry({self._image_field!r})"

    def _follows(self) -> Sequence[Any]:
        return [self._image_field]

    def _check(self, name: Any, fields: Mapping[Any, Field]) -> None:
        image = fields.get(self._image_field)
        if not isinstance(image, Image):
            images = [name for name, other in fields.items() if isinstance(other, Image)]
            raise ValueError(f"field {name!r}: {self!r} must name an image field: {images}")
        steps = [step for part in (image._program, *image._program.views) for step in part.python]
        for step in steps:
            steps += getattr(step, "transforms", [])
            if re.search("crop|flip", step_name(step), re.IGNORECASE):
                raise ValueError(
                    f"field {name!r}: Geometry cannot see {step_name(step)}, which runs in or "
                    f"after Python in {image!r}; move it before the first step that does"
                )
        if unseen := _unseen_steps(image):
            warn(
                f"field {name!r}: the seven integers of Geometry do not tell what "
                f"{', '.join(unseen)} may do to the places of pixels in {image!r}. They only hold "
                "the last native crop and the horizontal flip"
            )

    def _finish(self, rows: Rows, name: Any) -> list[torch.Tensor]:
        image = rows.fields[self._image_field]
        assert isinstance(image, Image)
        unknown = [(0,) * 7] * len(image._program.outputs)
        found = [views or unknown for views in rows.geometry(self._image_field)]
        table = torch.tensor(found, dtype=torch.int64, device="cpu")
        return list(table if image._program.views else table[:, 0])


def _unseen_steps(image: Image) -> list[str]:
    """The names of the steps that may move pixels in a way that Geometry does not show."""
    unseen = []
    for part in (image._program, *image._program.views):
        for is_native, steps in ((True, list(part.native)), (False, list(part.python))):
            for step in steps:
                name, inner = step_name(step), getattr(step, "transforms", None)
                if isinstance(inner, Iterable):
                    steps += () if is_native and name == "Views" else inner
                elif _TURNS.search(name) if is_native else not _KEEPS_PLACES.search(name):
                    unseen.append(name)
    return list(dict.fromkeys(unseen))
