"""Steps that hold other steps."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch

from pyshard import _core
from pyshard._base.types import Transform
from pyshard.transforms._functional import happens
from pyshard.transforms._program import NotNative, Program
from pyshard.transforms._step import Compose, Step, as_list, number, probability


class RandomApply(Step):
    """Apply all of `transforms` with probability `p`, and otherwise none."""

    def __init__(self, transforms: Iterable[Transform], p: float = 0.5) -> None:
        self.transforms = as_list(transforms)
        self.p = probability(p)

    def __call__(self, image: Any) -> Any:
        return Compose(self.transforms)(image) if happens(self.p) else image

    def _compile(self, program: Program) -> None:
        (steps,) = program.options([self.transforms], keep_kind=True)
        program.append(_core.either(self.p, steps, []))


class RandomChoice(Step):
    """Apply one of `transforms`. `p` has a weight for each; by default they are equal."""

    def __init__(self, transforms: Iterable[Transform], p: Sequence[float] | None = None) -> None:
        self.transforms = _several(transforms)
        self.p = [1.0] * len(self.transforms) if p is None else weights(p, len(self.transforms))

    def __call__(self, image: Any) -> Any:
        chosen = torch.multinomial(torch.tensor(self.p, dtype=torch.float64, device="cpu"), 1)
        return self.transforms[int(chosen)](image)

    def _compile(self, program: Program) -> None:
        options = program.options(self.transforms, keep_kind=False)
        program.append(_core.choose(options, self.p, (1, 1), True))


class RandomOrder(Step):
    """Apply all of `transforms`, in a random order."""

    def __init__(self, transforms: Iterable[Transform]) -> None:
        self.transforms = _several(transforms)

    def __call__(self, image: Any) -> Any:
        order = torch.randperm(len(self.transforms), device="cpu").tolist()
        return Compose(self.transforms[i] for i in order)(image)

    def _compile(self, program: Program) -> None:
        options = program.options(self.transforms, keep_kind=True)
        program.require_unerased()
        program.append(_core.choose(options, [], (len(options), len(options)), False))


class Views(Step):
    """Several transforms of one image, as a list. It is decoded once, and each draws on its own.

    A batch holds a list too, with one NCHW tensor for each view.
    """

    def __init__(self, transforms: Iterable[Transform | Sequence[Transform]]) -> None:
        if not isinstance(transforms, Iterable):
            raise TypeError("Views takes a list, with a transform for each view")
        self.transforms = as_list(transforms)
        if not self.transforms:
            raise ValueError("Views needs at least one transform")

    def __call__(self, image: Any) -> list[Any]:
        return [(view if callable(view) else Compose(view))(image) for view in self.transforms]

    def _compile(self, program: Program) -> None:
        if program.is_branch:
            raise NotNative("it is inside another step; list all views in one Views")
        program.views = [program.branch(view) for view in self.transforms]


def weights(given: Any, count: int) -> list[float]:
    values = [number("p", w, 0, 1e300) for w in given] if isinstance(given, Iterable) else []
    if len(values) != count or not any(values):
        raise ValueError(f"p must have a weight for each of the {count} transforms, not {given!r}")
    return values


def _several(transforms: Iterable[Transform]) -> list[Transform]:
    if not (listed := as_list(transforms)):
        raise ValueError("transforms must hold at least one step")
    return listed
