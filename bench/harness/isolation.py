"""Runs each measurement in a new process, with a timeout, without importing torch each time.

A server process imports one library's module and does nothing else. Every call is forked from it,
so no thread, cache or heap of one measurement reaches the next.
"""

from __future__ import annotations

import contextlib
import gc
import importlib
import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Iterable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from bench.harness.imports import ROOT, prefer_folder, prefer_installed_packages

IMPORT_TIMEOUT_S = 300
# The checkout replaces the working directory on the path.
_START = (
    f"import sys; sys.path[:] = [{str(ROOT)!r}, *filter(None, sys.path)]; "
    f"from {__name__} import _serve; _serve(*sys.argv[1:])"
)


class MeasurementError(Exception):
    """A call raised, crashed or ran out of time."""


class Server:
    """Starts importing `module` at once. `packages` goes ahead of the installed packages.

    The `optional` modules are imported too. One that cannot be fails only the calls that need it.
    """

    def __init__(
        self,
        module: str,
        *,
        timeout_s: float,
        packages: Path | None = None,
        environment: Iterable[tuple[str, str]] = (),
        optional: Iterable[str] = (),
    ) -> None:
        self._module = module
        self._timeout_s = timeout_s
        # Killed processes leave their temporary files behind, so they all go in one folder.
        self._scratch = tempfile.TemporaryDirectory(prefix="bench-")
        env = dict(os.environ, TMPDIR=self._scratch.name, OMP_NUM_THREADS="1")
        env.update(environment)
        if packages is not None:  # for the interpreters that a measurement starts
            ahead = [str(packages), env.get("PYTHONPATH")]
            env["PYTHONPATH"] = os.pathsep.join(filter(None, ahead))
        self._connection, theirs = multiprocessing.Pipe()
        arguments = [str(theirs.fileno()), str(packages or ""), module, *optional]
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-c", _START, *arguments],
                env=env,
                pass_fds=[theirs.fileno()],
            )

    def call(self, function: str, *args: Any, **kwargs: Any) -> Any:
        """Returns what `function`, given as "module:name", returns in a new process."""
        try:
            self._connection.send((function, args, kwargs, self._timeout_s))
            if not self._connection.poll(IMPORT_TIMEOUT_S + self._timeout_s):
                raise MeasurementError(f"the process that imports {self._module} does not answer")
            error, result = self._connection.recv()
        except (EOFError, ConnectionError):
            raise MeasurementError(f"could not import {self._module}; see above") from None
        if error:
            raise MeasurementError(error)
        return result

    def __enter__(self) -> Server:
        return self

    def __exit__(self, *exception: object) -> None:
        self._process.terminate()
        self._process.wait()
        self._connection.close()
        self._scratch.cleanup()


def resolve(function: str) -> Any:
    module, _, name = function.partition(":")
    return getattr(importlib.import_module(module), name)


def _run(reply: Connection, function: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    os.setpgid(0, 0)
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_DFL)
    try:
        reply.send((None, resolve(function)(*args, **kwargs)))
    except MeasurementError as error:
        reply.send((str(error), None))
    except Exception:
        reply.send((traceback.format_exc(), None))


def _fork(function: str, args: tuple[Any, ...], kwargs: dict[str, Any], timeout_s: float) -> Any:
    replies, reply = multiprocessing.Pipe(duplex=False)
    child = multiprocessing.Process(target=_run, args=(reply, function, args, kwargs))
    child.start()
    reply.close()
    try:
        if not replies.poll(timeout_s):
            return f"no result within {timeout_s:g} s; raise --timeout if it is merely slow", None
        return replies.recv()
    except EOFError:
        child.join(1)
        return f"the process ended with exit code {child.exitcode}", None
    finally:
        assert child.pid is not None
        with contextlib.suppress(ProcessLookupError):
            os.killpg(child.pid, signal.SIGKILL)  # the child leads a group, with its workers
        child.kill()
        child.join()
        replies.close()


def _serve(descriptor: str, packages: str, module: str, *optional: str) -> None:
    connection = Connection(int(descriptor))
    prefer_installed_packages()
    if packages:
        prefer_folder(Path(packages))
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: sys.exit(0))
    multiprocessing.set_start_method("fork")
    importlib.import_module(module)
    for name in optional:
        with contextlib.suppress(Exception):
            importlib.import_module(name)
    gc.freeze()  # or each child's first collection would copy the imports' pages while it is timed
    with contextlib.suppress(EOFError):
        while True:
            connection.send(_fork(*connection.recv()))
