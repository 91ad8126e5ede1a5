"""Finds a Compose inside a user's function or object, to advise on how to run it in C++."""

import contextlib
import functools
import inspect
from typing import Any

import torch

from pyshard.transforms._adapters import torchvision
from pyshard.transforms._program import OWN_COMPOSE, STEP_PACKAGES, import_path

_MAX_SEARCHED_ITEMS = 32  # A longer list in a user's step is data, and holds no Compose.


def compose_advice(step: Any) -> str:
    """If a user's transform calls torchvision's Compose, say how to run that Compose in C++.

    Returns an empty string otherwise.
    """
    names = [n for n, held in _held_composes(step).items() if import_path(held) != OWN_COMPOSE]
    if not names:
        return ""
    return (
        f"the step calls {' and '.join(names)} from Python. To run that natively, change the line "
        f"that creates it to {names[0]} = pyshard.transforms.Compose(...), around its list of "
        "steps or its Compose. If you reset the seed to align a mask, change the mask's Compose too"
    )


def calls_native_compose(step: Any) -> bool:
    """Return True if a user's step holds pyshard's Compose, and none from another package."""
    return set(map(import_path, _held_composes(step).values())) == {OWN_COMPOSE}


def _held_composes(step: Any, depth: int = 2) -> dict[str, Any]:
    """Find the Composes that a function or an object may call, by their names in its code."""
    composes, found = {OWN_COMPOSE, *torchvision.COMPOSE_CLASSES}, {}
    for name, value in _variables(step).items():
        if f"{type(value).__module__}.{type(value).__qualname__}" in composes:
            found[name] = value
        elif depth and type(value) in (list, tuple) and len(value) <= _MAX_SEARCHED_ITEMS:
            items = {f"{name}[{n}]": item for n, item in enumerate(value)}
            found |= {n: item for n, item in items.items() if import_path(item) in composes}
        elif depth and callable(value) and not isinstance(value, type):
            found |= _held_composes(value, depth - 1)
    first_names = {id(value): name for name, value in reversed(found.items())}
    return {name: value for name, value in found.items() if first_names[id(value)] == name}


def _variables(step: Any) -> dict[str, Any]:
    """Return an object's attributes, or the outer variables and defaults that a function uses."""
    values: dict[str, Any] = {}
    if isinstance(step, functools.partial):
        with contextlib.suppress(TypeError, ValueError):
            values |= inspect.signature(step.func).bind_partial(*step.args).arguments
        values = _variables(step.func) | values | step.keywords
    elif inspect.isfunction(step):
        parameters = inspect.signature(step, follow_wrapped=False).parameters
        values = {name: parameter.default for name, parameter in parameters.items()}
        with contextlib.suppress(ValueError):  # A variable may not have been assigned yet.
            variables = inspect.getclosurevars(step)
            values |= {**variables.globals, **variables.nonlocals}
        for owner, value in list(values.items()):
            used = _attributes(value).keys() & step.__code__.co_names
            values |= {f"{owner}.{name}": _attributes(value)[name] for name in sorted(used)}
    elif not type(step).__module__.startswith(STEP_PACKAGES):
        attributes = _attributes(step.__self__ if inspect.ismethod(step) else step)
        values = {f"self.{name}": value for name, value in attributes.items()}
    return values


def _attributes(value: Any) -> dict[str, Any]:
    """Return an object's own attributes, including the children of an `nn.Module`."""
    attributes = getattr(value, "__dict__", {})
    return {**attributes, **(value._modules if isinstance(value, torch.nn.Module) else {})}
