"""A mypy plugin that forbids using the private attributes of another folder's classes.

Ruff's rule for private members has no types, so it would also forbid their use within a folder.
private_attributes_probe.py makes mypy fail if this plugin stops reporting violations.
"""

from collections.abc import Callable
from pathlib import Path

from mypy.errorcodes import ErrorCode
from mypy.nodes import CallExpr, MemberExpr, NameExpr
from mypy.plugin import AttributeContext, MethodContext, Plugin
from mypy.types import Type

Hook = Callable[[AttributeContext | MethodContext], Type]

_ROOT = Path(__file__).resolve().parents[1]
_CHECKED_PACKAGES = "pyshard", "tools"
_CODE = ErrorCode("private-attribute", "Uses a private attribute of another folder", "General")


def _hook_for(fullname: str) -> Hook | None:
    """Return the check for a use of an attribute such as "pyshard._fields.field.Field._default"."""
    names = fullname.split(".")
    if names[0] != "pyshard" or not names[-1].startswith("_") or names[-1].endswith("__"):
        return None
    if names[-1] in ("_asdict", "_fields", "_make", "_replace"):  # The public API of named tuples.
        return None

    def check(context: AttributeContext | MethodContext) -> Type:
        use = context.context.callee if isinstance(context.context, CallExpr) else context.context
        owner = use.expr if isinstance(use, MemberExpr) else None
        is_inherited = owner is None or (isinstance(owner, NameExpr) and owner.name == "self")
        package, folder, *_ = Path(context.api.path).resolve().relative_to(_ROOT).parts
        is_foreign = package in _CHECKED_PACKAGES and folder.removesuffix(".py") != names[1]
        if is_foreign and not is_inherited:
            message = f"{names[-1]} is private to pyshard/{names[1]}; give it a public name"
            context.api.fail(message, context.context, code=_CODE)
        if isinstance(context, MethodContext):
            return context.default_return_type
        return context.default_attr_type

    return check


class PrivateAttributes(Plugin):  # type: ignore[misc]  # mypy is not in the checked environment.
    def get_attribute_hook(self, fullname: str) -> Hook | None:
        return _hook_for(fullname)

    def get_class_attribute_hook(self, fullname: str) -> Hook | None:
        return _hook_for(fullname)

    def get_method_hook(self, fullname: str) -> Hook | None:
        return _hook_for(fullname)


def plugin(version: str) -> type[Plugin]:
    return PrivateAttributes
