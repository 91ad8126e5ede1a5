"""Passes that tell accelerate where they stand."""

import functools
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from accelerate.data_loader import DataLoaderStateMixin
from accelerate.state import GradientState

from pyshard._loading.loader import BatchSource, Loader


class _Report(DataLoaderStateMixin):  # type: ignore[misc]
    """What accelerate reads from the DataLoader that is being iterated."""

    _drop_last = True  # So that begin() works out no remainder of its own.

    def __init__(self) -> None:
        self.gradient_state = GradientState()


class _ReportedSource(BatchSource):
    """Its pass is accelerate's active one, from the first batch until it ends or is dropped."""

    _report: _Report | None = None
    _end_report: Callable[[], object] | None = None

    def take(self, step: int) -> tuple[int, Sequence[Any]] | None:
        if (found := super().take(step)) is None:
            if self._end_report is not None:
                self._end_report()
            return None
        if self._report is None:
            report = _Report()
            self._end_report = once = weakref.finalize(self, report.end)
            once.atexit = False
            report.begin()
            self._report = report
        order, plan = self._loader._position.order, self.plan
        assert plan is not None
        # gather_for_metrics cuts only at an "end", and each bucket has padding of its own. In
        # training, such ends would cut accumulation short.
        is_cut = plan.remainder > 0 and not order.shuffle
        self._report.end_of_dataloader = is_cut or order.is_end(plan.end)
        self._report.remainder = plan.remainder
        return found


def reported_pass(loader: Loader, skipped: int = 0) -> Iterator[Any]:
    batches = loader._position.iterate(functools.partial(_ReportedSource, loader))
    batches.skipped = skipped
    return batches


class Skippable:
    """Stands for a batch sampler and its collate function, in ``skip_first_batches``.

    That drops a sampler's first items, and fetches and collates the others. Here an item is empty,
    so nothing is fetched, and `next_batch` takes from a pass that starts after the dropped ones.
    """

    def __init__(self, loader: Loader) -> None:
        self._loader = loader
        self.batch_size, self.drop_last = loader.batch_size, loader._position.order.drop_last
        self.sampler, self.set_epoch = loader.sampler, loader.set_epoch
        self._batches: Iterator[Any] | None = None
        self._dropped = 0

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[list[int]]:
        self._batches, self._dropped = None, 0
        is_resumed = self._loader._position.next_start.position > 0
        try:
            # The pass ends this, since a loaded state may leave more batches than the count does.
            while is_resumed or self._batches is not None or self._dropped < len(self):
                yield []
                self._dropped += self._batches is None
            next(reported_pass(self._loader, len(self)), None)  # An empty pass ends the epoch too.
        finally:
            self._batches = None

    def next_batch(self, samples: list[Any]) -> Any:
        if samples:
            raise TypeError("this is no collate function; use the one that the Loader was given")
        if self._batches is None:
            self._batches = reported_pass(self._loader, self._dropped)
        return next(self._batches)
