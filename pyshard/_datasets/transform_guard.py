"""Refuses `dataset.transform = ...`, which works in torchvision and would have no effect here."""

from pyshard._fields.transform_guard import TransformGuard


class RefusesTransform(TransformGuard):
    """A base class for datasets and loaders."""

    _transform_advice = (
        "Put the steps in a field, as pyshard.{field}(transform=...), and pass the fields to "
        "ShardDataset() or to dataset.with_fields()"
    )
