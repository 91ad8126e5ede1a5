"""A Loader's batches, made in worker processes."""

import _thread
import pickle
import threading
import traceback
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

from pyshard import _core
from pyshard._batch import Batch, Finish, Made
from pyshard._contents import Contents
from pyshard._errors import CancelledError, describe
from pyshard._memory import Memory, PinnedMemory
from pyshard._modes import plain_modes
from pyshard._picks import Picks
from pyshard._read_ahead import ReadAhead


class Workers:
    """Takes the place of a Prefetcher. torch's DataLoader runs the processes and pins."""

    def __init__(
        self,
        contents: Contents,
        requests: ReadAhead,
        finish: Finish,
        *,
        workers: int,
        threads: int,
        depth: int,
        pin: bool,
    ) -> None:
        loader = DataLoader(
            _Maker(contents, finish, threads),
            batch_size=None,
            sampler=requests,
            num_workers=workers,
            collate_fn=_unchanged,
            pin_memory=pin,
            prefetch_factor=depth,
            generator=torch.Generator(),  # Or it would take a draw from the global one.
        )
        self._requests = requests
        self.upcoming: int | None = requests.steps.start
        with plain_modes():  # A forked worker keeps the modes of this thread.
            self._open: list[Iterator[_Parcel]] = [iter(loader)]
        # The finaliser keeps the iterator out of any garbage cycle, in which its queues would be
        # closed before it has told its workers to stop.
        weakref.finalize(self, _let_go, self._open)

    def take(self) -> Made:
        if not self._open:
            raise CancelledError("the loader was closed; call iter() again")
        # An interrupted DataLoader may have lost a request or an answer, and Ctrl-C ends workers.
        step, self.upcoming = self.upcoming, None
        assert step is not None
        with plain_modes():  # Tensors are rebuilt on this thread.
            parcel = next(self._open[0])
        self._requests.observe(parcel.made.effort)
        if parcel.made.error is not None:
            parcel.made.error.__cause__ = _WorkerTraceback(parcel.trace)
        self.upcoming = step + self._requests.steps.step
        return parcel.made

    def close(self) -> None:
        self._requests.close()
        self._open.clear()


def _let_go(held: list[Any]) -> None:
    """Stopping workers takes the locks of their queues.

    The collector may run on a queue's own thread, while that holds one.
    """
    if not held or threading.get_ident() == threading.main_thread().ident:
        held.clear()
    else:
        _thread.start_new_thread(held.clear, ())  # Thread.start() takes locks too.


class _WorkerTraceback(Exception):
    pass


@dataclass
class _Parcel:
    """Errors travel as values, because the DataLoader would keep only their text."""

    made: Made
    trace: str = ""

    def pin_memory(self) -> "_Parcel":
        self.made.value = PinnedMemory().pin(self.made.value)
        return self


class _Maker(Dataset[_Parcel]):
    def __init__(self, contents: Contents, finish: Finish, threads: int) -> None:
        self._contents, self._finish, self._threads = contents, finish, threads
        self._pool: _core.ThreadPool | None = None

    def __getitem__(self, picks: Picks) -> _Parcel:
        if self._pool is None:
            self._pool = _core.ThreadPool(self._threads)
        batch = Batch(self._contents, picks, Memory(), self._pool, self._threads)
        picks.seed_generators()
        made = batch.make(self._finish)
        if made.error is None:
            return _Parcel(made)
        trace = "in a worker process\n" + "".join(traceback.format_exception(made.error))
        try:
            error = pickle.loads(pickle.dumps(made.error))
        except Exception:
            error = RuntimeError(describe(made.error))
        return _Parcel(Made(error=error), trace)


def _unchanged(value: Any) -> Any:
    return value
