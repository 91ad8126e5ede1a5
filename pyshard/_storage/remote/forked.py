"""Makes obstore usable after a fork.

Its threads do not survive one, and a call in the child then hangs. So a child of a process that had
loaded it, such as a DataLoader's worker, makes its calls in a helper process.
"""

import contextlib
import multiprocessing
import os
import pickle
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

from pyshard._base.errors import describe
from pyshard._storage.remote.replies import REFUSED, RequestError

# This module may itself be imported only after the fork.
_needs_helper = "obstore" in sys.modules and multiprocessing.parent_process() is not None
_helper: tuple[subprocess.Popen[bytes], socket.socket] | None = None
_lock = threading.Lock()


def _after_fork() -> None:
    global _needs_helper, _helper, _lock
    if _helper is not None:
        _helper[1].close()
        _helper[0].returncode = 0  # It is not this process's to wait for.
    _needs_helper, _helper, _lock = "obstore" in sys.modules, None, threading.Lock()


os.register_at_fork(after_in_child=_after_fork)


def call(function: Callable[..., Iterator[Any]], *arguments: Any) -> Iterator[Any]:
    """Yield what `function` yields. It may raise RequestError."""
    return _call_helper(function, arguments) if _needs_helper else function(*arguments)


def _call_helper(function: Callable[..., Any], arguments: tuple[Any, ...]) -> Iterator[Any]:
    try:
        request = pickle.dumps((function, arguments))
    except Exception as error:
        text = f"in a forked process, storage_options must be picklable: {error}"
        raise RequestError(REFUSED, text) from None
    try:
        with _connect() as connection, connection.makefile("rb") as replies:
            connection.sendall(request)
            while (reply := pickle.load(replies)) is not None:
                if isinstance(reply, Exception):
                    raise reply
                yield reply
    except (OSError, EOFError, pickle.UnpicklingError) as error:
        raise RequestError(None, f"the process that downloads has ended: {error!r}") from None


def _connect() -> socket.socket:
    """A connection of its own for each call, so that hanging up cancels it."""
    global _helper
    with _lock:
        if _helper is None or _helper[0].poll() is not None:
            control, theirs = socket.socketpair()
            with theirs:
                path = [entry for entry in sys.path if isinstance(entry, str)]
                script = f"import sys; sys.path[:] = {path!r}; import {__name__} as m; m.serve()"
                _helper = (
                    subprocess.Popen([sys.executable, "-c", script], stdin=theirs.fileno()),
                    control,
                )
        ours, theirs = socket.socketpair()
        with theirs:
            socket.send_fds(_helper[1], [b"."], [theirs.fileno()])
    return ours


def serve() -> None:
    """The helper's life. It ends with the process that started it."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    control = socket.socket(fileno=0)
    while descriptors := socket.recv_fds(control, 1, 1)[1]:
        threading.Thread(target=_answer, args=descriptors, daemon=True).start()
    os._exit(0)


def _answer(descriptor: int) -> None:
    with (
        contextlib.suppress(OSError),
        socket.socket(fileno=descriptor) as connection,
        connection.makefile("rb") as requests,
        connection.makefile("wb") as replies,
    ):
        last = None
        try:
            function, arguments = pickle.load(requests)
            for value in function(*arguments):
                plain = isinstance(value, (tuple, list, bytes))
                pickle.dump(value if plain else pickle.PickleBuffer(value), replies, 5)
                replies.flush()
        except RequestError as error:
            last = error
        except Exception as error:
            last = RequestError(REFUSED, describe(error))
        pickle.dump(last, replies)
