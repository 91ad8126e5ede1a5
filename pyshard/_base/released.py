"""The paths under which pickles name pyshard's classes, now and in earlier releases."""

import functools
import sys
import types
from typing import Any, TypeVar

T = TypeVar("T")

# The modules in which 5fccafe kept objects that checkpoints may hold. Its other fields and its
# steps are still found under their old paths.
_MOVED = {"_blocks": "Blocks", "_collate": "collate", "_errors": "ShardError", "_image": "Image"}
_SETTINGS = {  # From where they are to where they were, if that differs.
    "pyshard._fields.image": "pyshard._image",
    "pyshard._fields.": "pyshard._fields",
    "pyshard._order.blocks": "pyshard._blocks",
    "pyshard.transforms.": "",
}


def public(value: T) -> T:
    """Give a class or a function the path that users import it by. It may then move freely."""
    named: Any = value
    home, name = named.__module__, named.__name__
    named.__module__ = home.partition("._")[0]
    # Users allow a setting's class for weights_only=True by its path, which misses the old one.
    old = next((old for prefix, old in _SETTINGS.items() if home.startswith(prefix)), None)
    if (
        isinstance(value, type)
        and old is not None
        and (torch := sys.modules.get("torch"))
        and torch.__version__ >= "2.6"
    ):
        torch.serialization.add_safe_globals([(named, f"{old or home}.{name}")])
    return value


def keep_old_paths(package: types.ModuleType) -> None:
    def find(old: str, name: str) -> Any:
        if name != _MOVED[old]:
            raise AttributeError(f"module 'pyshard.{old}' has no attribute {name!r}")
        return getattr(package, name)

    for old in _MOVED:
        module = sys.modules[f"pyshard.{old}"] = types.ModuleType(f"pyshard.{old}")
        vars(module)["__getattr__"] = functools.partial(find, old)
        setattr(package, old, module)
