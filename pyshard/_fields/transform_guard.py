"""Refuses `x.transform = ...`, which works in torchvision and would have no effect here."""

import inspect
import types
from typing import TYPE_CHECKING, Any

_FIELD_FOR_ATTRIBUTE = {"transform": "Image", "transforms": "Image", "target_transform": "Label"}
_METHODS_THAT_RETURN_SAMPLES = {"__getitem__", "__getitems__", "__iter__"}


class TransformGuard:
    """A base class that raises when `transform` or `target_transform` is set as an attribute.

    Fields, datasets and loaders would ignore the value. A user's subclass that uses such an
    attribute itself may still set it.
    """

    _transform_advice: str  # The end of the error message. It may contain "{field}".

    if not TYPE_CHECKING:  # Otherwise a type checker would allow any attribute.

        def __setattr__(self, name: str, value: Any) -> None:
            if name in _FIELD_FOR_ATTRIBUTE and value is not None and not _uses(type(self), name):
                advice = self._transform_advice.format(field=_FIELD_FOR_ATTRIBUTE[name])
                raise AttributeError(
                    f"cannot set .{name} on a {type(self).__name__}, because it would never be "
                    f"applied. {advice}"
                )
            super().__setattr__(name, value)


def _uses(cls: type, attribute: str) -> bool:
    """Return True if a user's subclass may apply an attribute such as `transform` by itself.

    It may if its code mentions the attribute, or if it overrides a method that returns samples.
    """
    ours = [base for base in cls.__mro__ if base.__module__.partition(".")[0] == "pyshard"]
    inherited = {ancestor for base in ours for ancestor in base.__mro__}
    return any(
        name == attribute or name in _METHODS_THAT_RETURN_SAMPLES or _refers_to(member, attribute)
        for base in cls.__mro__
        if base not in inherited
        for name, member in vars(base).items()
    )


def _refers_to(member: Any, attribute: str) -> bool:
    if isinstance(member, property):
        member = member.fget
    if isinstance(member, types.FunctionType):
        member = getattr(inspect.unwrap(member), "__code__", None)
    if isinstance(member, types.CodeType):
        constants = member.co_consts
        is_named = attribute in member.co_names or attribute in constants
        return is_named or any(_refers_to(constant, attribute) for constant in constants)
    return False
