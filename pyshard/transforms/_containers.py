"""Steps that apply other steps at random, or apply several transforms to one image."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch

from pyshard import _core
from pyshard._base.checks import Transform
from pyshard.transforms._program import NotNative, Program
from pyshard.transforms._step import Step, draw_bool, number, probability


class RandomApply(Step):
    """Apply all of `transforms` in order with probability `p`, and otherwise none of them."""

    def __init__(self, transforms: Iterable[Transform], p: float = 0.5) -> None:
        self.transforms = as_list(transforms)
        self.p = probability(p)

    def __call__(self, image: Any) -> Any:
        return apply_all(self.transforms, image) if draw_bool(self.p) else image

    def _compile(self, program: Program) -> None:
        (steps,) = program.alternatives([self.transforms], keep_kind=True)
        program.add_unchecked(_core.either(self.p, steps, []))


class RandomChoice(Step):
    """Apply one of `transforms`, chosen at random with the weights `p`, or uniformly by default."""

    def __init__(self, transforms: Iterable[Transform], p: Sequence[float] | None = None) -> None:
        self.transforms = _nonempty_list(transforms)
        self.p = [1.0] * len(self.transforms) if p is None else weights(p, len(self.transforms))

    def __call__(self, image: Any) -> Any:
        chosen = torch.multinomial(torch.tensor(self.p, dtype=torch.float64, device="cpu"), 1)
        return self.transforms[int(chosen)](image)

    def _compile(self, program: Program) -> None:
        options = program.alternatives(self.transforms, keep_kind=False)
        program.add_unchecked(_core.choose(options, self.p, (1, 1), True))


class RandomOrder(Step):
    """Apply all of `transforms` in a random order."""

    def __init__(self, transforms: Iterable[Transform]) -> None:
        self.transforms = _nonempty_list(transforms)

    def __call__(self, image: Any) -> Any:
        order = torch.randperm(len(self.transforms), device="cpu").tolist()
        return apply_all([self.transforms[i] for i in order], image)

    def _compile(self, program: Program) -> None:
        options = program.alternatives(self.transforms, keep_kind=True)
        program.require_unerased()
        program.add_unchecked(_core.choose(options, [], (len(options), len(options)), False))


class Views(Step):
    """Apply several transforms to the same image, and return a list of the results.

    The image is decoded once, and each transform, called a view, draws its own random numbers. A
    batch also holds a list, with one NCHW tensor for each view.
    """

    def __init__(self, transforms: Iterable[Transform | Sequence[Transform]]) -> None:
        if not isinstance(transforms, Iterable):
            raise TypeError(
                f"Views takes a list with one transform for each output image, not {transforms!r}"
            )
        self.transforms = _nonempty_list(transforms)

    def __call__(self, image: Any) -> list[Any]:
        views = self.transforms
        return [view(image) if callable(view) else apply_all(view, image) for view in views]

    def _compile(self, program: Program) -> None:
        if program.is_branch:
            raise NotNative(
                "Views is nested inside another step. List all of the views in a single Views at "
                "the top level of the transform"
            )
        program.views = [program.branch(view) for view in self.transforms]


def apply_all(steps: Iterable[Transform], image: Any) -> Any:
    for step in steps:
        image = step(image)
    return image


def as_list(steps: Iterable[Any]) -> list[Any]:
    """Return the steps as a list. As in torchvision, a list is not copied, so it stays editable."""
    return steps if isinstance(steps, list) else list(steps)


def _nonempty_list(transforms: Iterable[Any]) -> list[Any]:
    if not (steps := as_list(transforms)):
        raise ValueError("transforms is empty. Pass a list with at least one transform")
    return steps


def weights(p: Any, count: int) -> list[float]:
    values = [number("p", weight, 0, 1e300) for weight in p] if isinstance(p, Iterable) else []
    if len(values) != count or not any(values):
        raise ValueError(
            f"p must have a weight for each of the {count} transforms, and at least one weight "
            f"must be positive, but it is {p!r}"
        )
    return values
