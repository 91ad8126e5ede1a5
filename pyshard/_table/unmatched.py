"""Finds and reports samples whose key has no value in a `Column`'s table or a `Joined`'s shards."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pyshard._base.checks import Ints
from pyshard._base.errors import ShardError, warn
from pyshard._fields.field import NO_DEFAULT, field_label
from pyshard._fields.joined import JoinSource
from pyshard._fields.schema import default_of
from pyshard._table.binding import Binding
from pyshard._table.match import Match


class Unmatched:
    """Finds the samples whose key has no value in a `Column`'s table or a `Joined`'s shards.

    Fields with a default are ignored. The object is false if no sample can lack a value.
    """

    def __init__(self, binding: Binding, null_test_of: Callable[[JoinSource], Any]) -> None:
        self._binding = binding
        self._lacks_by_field = {}
        for name, match in binding.matches.items():
            if _is_required(binding, name):
                lacks = null_test_of(match.source)
                if lacks is not None or match.matched_samples < binding.index.size:
                    self._lacks_by_field[name] = lacks

    def __bool__(self) -> bool:
        return bool(self._lacks_by_field)

    def among(self, samples: Ints) -> NDArray[np.bool_]:
        """Return a mask of the samples whose key finds no value for a `Column` or a `Joined`.

        If there are any, this raises instead, unless the dataset has on_missing="drop".
        """
        missing = np.zeros(len(samples), np.bool_)
        for name, lacks in self._lacks_by_field.items():
            rows = self._binding.matches[name].rows[samples]
            missing |= rows < 0 if lacks is None else (rows < 0) | lacks(rows)
            if not self._binding.drops_missing and missing.any():
                raise self._error(name, int(samples[np.argmax(missing)]))
        return missing

    def _error(self, name: Any, sample: int) -> ShardError:
        binding, match = self._binding, self._binding.matches[name]
        source, key = match.source, match.keys.at(sample)
        if match.rows[sample] >= 0:
            cause = f"its {source.row_noun} in {source.name} has no value"
        elif key:
            cause = (
                f"{source.name} has no {source.row_noun} with the key {key!r}. It has the keys of "
                f"{match.matched_samples:,} of the {binding.index.size:,} samples in the shards"
            )
        else:
            cause = "the field passed as on= gives it no key to look up"
        return binding.index.error(
            sample,
            f"this sample lacks {field_label(name, binding.schema.fields)}, because {cause}. "
            'Pass on_missing="drop" to ShardDataset(), or give the field a default=',
        )


def report_mismatches(bindings: Sequence[Binding]) -> None:
    """Raise if a `Column` or a `Joined` field finds the key of no sample at all.

    If the field has a default, this only warns.
    """
    bindings = [binding for binding in bindings if binding.index.size]
    for name in bindings[0].schema.joins if bindings else ():
        label = field_label(name, bindings[0].schema.fields)
        matches = [binding.matches[name] for binding in bindings]
        if not any(match.matched_samples for match in matches):
            source, cause = matches[0].source, _describe_mismatch(label, matches[0])
            if _is_required(bindings[0], name):
                raise ShardError(cause, source.name)
            size = sum(binding.index.size for binding in bindings)
            warn(f"{source.name}: {cause}. All {size:,} samples get the default")


def _describe_mismatch(label: str, match: Match) -> str:
    source = match.source
    own = next((key for chunk in match.keys.chunks() for key in chunk.tolist() if key), None)
    other = source.example_key()
    start = (
        f"the files that {label} looks up have no {source.row_noun} for any of the samples' keys"
    )
    if other is None:
        return f"{start}. They have no {source.row_noun} with a key. Check the field's arguments"
    if own is None:
        return f"{start}. The field passed as on= gives no key for any sample. Check its arguments"
    return (
        f"{start}. The samples have keys like {own!r}, but those files have keys like {other!r}. "
        'Make them equal, for example with on=pyshard.Json(path="uid") or '
        f"on=pyshard.Key(transform={_change_of_folder(own, other) or '...'})"
    )


def _change_of_folder(own: str, other: str) -> str | None:
    """Return the code of a function that moves keys like `own` to the folder of `other`."""
    folder, slash, name = other.rpartition("/")
    if (folder, slash) == own.rpartition("/")[:2] or "//" in other:
        return None
    extension = "".join(name.partition(".")[1:])
    parts = [repr(folder + slash), "key.split('/')[-1]", repr(extension)]
    return f"lambda key: {' + '.join(part for part in parts if part != repr(''))}"


def _is_required(binding: Binding, name: Any) -> bool:
    return default_of(binding.schema.fields[name]) is NO_DEFAULT
