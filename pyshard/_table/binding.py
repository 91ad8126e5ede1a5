"""One index with the fields that are read from it. A sum of datasets has several."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from pyshard import _core
from pyshard._base.member_names import to_bytes
from pyshard._fields.field import NativeWork
from pyshard._fields.schema import Schema
from pyshard._index.shard_index import ShardIndex


@dataclass
class Binding:
    index: ShardIndex
    schema: Schema
    transform: Callable[[Any], Any] | None
    drops_missing: bool
    replaces_bad: bool

    def __getstate__(self) -> dict[str, Any]:
        return {name: self.__dict__[name] for name in self.__dataclass_fields__}

    def refresh(self) -> None:
        """Forget the native work if a field has changed since."""
        versions = [field._version() for field in self.schema.fields.values()]
        if versions != vars(self).get("_versions"):
            vars(self).pop("native", None)
            vars(self).pop("spec", None)
            self._versions = versions

    @cached_property
    def native(self) -> dict[Any, NativeWork]:
        return self.schema.native_work()

    @cached_property
    def spec(self) -> _core.ReadSpec:
        fields = [
            (list(map(to_bytes, f._sources)), self.native[n].pipeline)
            for n, f in self.schema.fields.items()
        ]
        return _core.ReadSpec(self.index.native, fields)
