"""Warns of assignments that would work on torchvision's datasets, and do nothing on ours."""

from typing import Any

from pyshard._errors import warn


class _Ignored:
    """An attribute like any other, but for the warning when it is set."""

    def __init__(self, field: str) -> None:
        self._field = field

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, dataset: object, owner: type) -> Any:
        if dataset is None:
            return self
        if self._name not in vars(dataset):
            raise AttributeError(f"{owner.__name__!r} object has no attribute {self._name!r}")
        return vars(dataset)[self._name]

    def __set__(self, dataset: object, value: Any) -> None:
        if value is not None and not _makes_its_own_samples(type(dataset)):
            warn(
                f"setting .{self._name} on a {type(dataset).__name__} has no effect. Put the steps "
                f"in a field, as pyshard.{self._field}(transform=...), and give the fields to "
                "ShardDataset() or to dataset.with_fields()"
            )
        vars(dataset)[self._name] = value

    def __delete__(self, dataset: object) -> None:
        self.__get__(dataset, type(dataset))
        del vars(dataset)[self._name]


class WarnsOfTransform:
    transform = _Ignored("Image")
    transforms = _Ignored("Image")
    target_transform = _Ignored("Label")


def _makes_its_own_samples(cls: type) -> bool:
    """A user's subclass that does may well use the attribute."""
    methods = (getattr(cls, name, None) for name in ("__getitem__", "__getitems__", "__iter__"))
    return any(m and not m.__module__.startswith(("pyshard.", "torch.")) for m in methods)
