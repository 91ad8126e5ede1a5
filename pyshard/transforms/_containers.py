"""Steps that hold other steps."""

from collections.abc import Iterable, Sequence
from typing import Any

from pyshard import _core
from pyshard._base.types import Transform
from pyshard.transforms._functional import happens
from pyshard.transforms._program import Program
from pyshard.transforms._step import Compose, Step, probability


class RandomApply(Step):
    """Apply all of `transforms` with probability `p`, and otherwise none."""

    def __init__(self, transforms: Iterable[Transform], p: float = 0.5) -> None:
        self.transforms = list(transforms)
        self.p = probability(p)

    def __call__(self, image: Any) -> Any:
        return Compose(self.transforms)(image) if happens(self.p) else image

    def _compile(self, program: Program) -> bool:
        inner = program.branch(self.transforms)
        same_kind = (
            (inner.channels, inner.is_tensor, inner.dtype, inner.wrap)
            == (program.channels, program.is_tensor, program.dtype, program.wrap)
            and (inner.scale == program.scale).all()
            and (inner.bias == program.bias).all()
        )
        if inner.python or not same_kind:
            return False
        program.steps = [*program.steps, _core.either(self.p, inner.steps, [])]
        program.erased = inner.erased
        return True


class Views(Step):
    """Several transforms of one image, as a list. It is decoded once, and each draws on its own.

    A batch holds a list too, with one NCHW tensor for each view.
    """

    def __init__(self, transforms: Iterable[Transform | Sequence[Transform]]) -> None:
        self.transforms = [view if callable(view) else Compose(view) for view in transforms]
        if not self.transforms:
            raise ValueError("Views needs at least one transform")

    def __call__(self, image: Any) -> list[Any]:
        return [view(image) for view in self.transforms]

    def _compile(self, program: Program) -> bool:
        if program.is_branch:
            return False
        program.views = [program.branch(view) for view in self.transforms]
        return True
