"""What stands for a dataset in a loader, and decides which of its samples come how often."""

from abc import ABC, abstractmethod
from typing import Any, NoReturn

from pyshard._datasets.dataset import require_native_access
from pyshard._datasets.transform_guard import RefusesTransform
from pyshard._order.population import Population
from pyshard._table.table import Table


class Arrangement(RefusesTransform, ABC):
    _table: Table
    _num_threads: int | None

    def __len__(self) -> int:
        return self._table.selection.size

    def __getitem__(self, index: Any) -> NoReturn:
        raise self._refusal("indexing, as a plain DataLoader does,")

    @abstractmethod
    def _population(self) -> Population: ...

    @abstractmethod
    def _refusal(self, user: str) -> TypeError: ...


def require_loadable(dataset: object, user: str) -> None:
    if not isinstance(dataset, Arrangement):
        require_native_access(dataset, user)
