"""The samples that a side has no value for, and what to tell the user about them."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pyshard._base.errors import ShardError, warn
from pyshard._base.types import Ints
from pyshard._fields.field import NO_DEFAULT
from pyshard._table.binding import Binding
from pyshard._table.missing import REMEDY


class Unmatched:
    """Of one binding's fields that have no default."""

    def __init__(self, binding: Binding) -> None:
        self._binding = binding
        self._tests = {}
        for name, match in binding.matches.items():
            if binding.schema.fields[name]._default is NO_DEFAULT:
                lacks = match.side.lacks()
                if lacks is not None or match.matched_samples < binding.index.size:
                    self._tests[name] = lacks

    def __bool__(self) -> bool:
        return bool(self._tests)

    def among(self, samples: Ints) -> NDArray[np.bool_]:
        """Whether each lacks a value. It raises for one that does, unless those are dropped."""
        found = np.zeros(len(samples), np.bool_)
        for name, lacks in self._tests.items():
            rows = self._binding.matches[name].rows[samples]
            found |= rows < 0 if lacks is None else (rows < 0) | lacks(rows)
            if not self._binding.drops_missing and found.any():
                raise self._error(name, int(samples[np.argmax(found)]))
        return found

    def _error(self, name: Any, sample: int) -> ShardError:
        binding, match = self._binding, self._binding.matches[name]
        side, key = match.side, match.keys.at(sample)
        if match.rows[sample] >= 0:
            cause = f"its {side.row_noun} in {side.name} has no value"
        elif key:
            cause = f"{side.name} has no {side.row_noun} with the key {key!r}"
        else:
            cause = "on= gives no key for it"
        return binding.index.error(
            sample,
            f"{cause}, for field {name!r}, {binding.schema.given[name]!r}. "
            f"{match.matched_samples:,} of the {binding.index.size:,} samples are matched"
            f" in the shards; {REMEDY}",
        )


def report_mismatches(bindings: Sequence[Binding]) -> None:
    """Tell of a match that looks like a mistake, rather than like gaps in the data."""
    bindings = [binding for binding in bindings if binding.index.size]
    for name, field in bindings[0].schema.keyed.items() if bindings else ():
        matches = [binding.matches[name] for binding in bindings]
        side = matches[0].side
        if not any(match.matched_samples for match in matches):
            own = next((k for lot in matches[0].keys.lots() for k in lot.tolist() if k), None)
            other = next((k for lot in side.key_lots() for k in lot.keys.tolist() if k), None)
            cause = (
                f"no sample matches, for field {name!r}, {field!r}. The samples have keys like "
                f"{own!r}, and its {side.row_noun}s like {other!r}; make the two alike, as with "
                'on=pyshard.Json(path="uid") or on=pyshard.Key(transform=...)'
            )
            if own is None or other is None:
                empty = (
                    "on= gives no sample a key"
                    if other
                    else f"it has no {side.row_noun} with a key"
                )
                cause = f"no sample matches, for field {name!r}, {field!r}, because {empty}"
            if field._reader()._default is NO_DEFAULT:
                raise ShardError(cause, side.name)
            size = sum(binding.index.size for binding in bindings)
            warn(f"{side.name}: {cause}. All {size:,} samples get the default")
