"""Warns of assignments that would work on torchvision's datasets, and do nothing on ours."""

from typing import TYPE_CHECKING, Any

from pyshard._base.errors import warn

_FIELDS = {"transform": "Image", "transforms": "Image", "target_transform": "Label"}


class WarnsOfTransform:
    if not TYPE_CHECKING:  # Or a type checker would allow any attribute.

        def __setattr__(self, name: str, value: Any) -> None:
            is_ours = type(self).__module__.partition(".")[0] == "pyshard"  # A subclass may use it.
            if name in _FIELDS and value is not None and is_ours:
                warn(
                    f"setting .{name} on a {type(self).__name__} has no effect. Put the steps in a "
                    f"field, as pyshard.{_FIELDS[name]}(transform=...), and give the fields to "
                    "ShardDataset() or to dataset.with_fields()"
                )
            super().__setattr__(name, value)
