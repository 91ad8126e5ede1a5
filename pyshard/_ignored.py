"""Warns of assignments that would work on torchvision's datasets, and do nothing on ours."""

from typing import TYPE_CHECKING, Any

from pyshard._errors import warn

_WAYS = {
    "transform": "pyshard.Image(transform=...)",
    "target_transform": "pyshard.Label(transform=...)",
    "transforms": "pyshard.Image(transform=...)",
}


class WarnsOfTransform:
    if not TYPE_CHECKING:  # Or a type checker would allow any attribute.

        def __setattr__(self, name: str, value: Any) -> None:
            if name in _WAYS and value is not None and not _reads_for_itself(type(self)):
                warn(
                    f"setting .{name} on a {type(self).__name__} has no effect. Put the steps in "
                    f"a field, as {_WAYS[name]}, and give the fields to ShardDataset() or to "
                    "dataset.with_fields()"
                )
            super().__setattr__(name, value)


def _reads_for_itself(cls: type) -> bool:
    """A user's subclass that makes its own samples may well use the attribute."""
    theirs = [
        base for base in cls.__mro__ if not base.__module__.startswith(("pyshard.", "torch."))
    ]
    return any({"__getitem__", "__getitems__", "__iter__"} & vars(base).keys() for base in theirs)
