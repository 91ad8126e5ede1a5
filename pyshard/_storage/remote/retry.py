"""Trying again."""

import random
import time
from collections.abc import Callable
from typing import TypeVar

from pyshard._base.errors import (
    CancelledError,
    ShardError,
    ShardNotFoundError,
    TransientError,
    logger,
)
from pyshard._storage.remote.replies import RequestError
from pyshard._storage.remote.threads import Stop

T = TypeVar("T")

_FIRST_PAUSE_SECONDS = 0.1
_LONGEST_PAUSE_SECONDS = 15.0
_TRIES_OF_A_STRANGER = 4
MOST_NAMED_SECONDS = 3600.0  # Of all the waits that a server may ask of one request.
_QUIET_SECONDS = 10.0  # Trouble that passes sooner is not worth a word.
_WORD_SECONDS = 60.0


class RetryPolicy:
    """Tries again, with growing pauses, until a request has made no progress for the timeout."""

    def __init__(self, timeout_seconds: float) -> None:
        self._timeout_seconds = timeout_seconds
        self.is_known = False  # A host that has never answered is more likely misspelt than down.
        self._next_word = 0.0

    def insist(self, name: str, attempt: Callable[[], T], stop: Stop) -> T:
        """Raises ShardError, or CancelledError once `stop` is set."""
        left, silence = self._timeout_seconds, silence_of(self._timeout_seconds)
        named_left = MOST_NAMED_SECONDS
        tries = 0
        while not stop.is_set():
            started = time.monotonic()
            try:
                result = attempt()
            except RequestError as error:
                self.is_known |= error.status is not None
                if not error.may_pass:
                    raise _about(name, error) from None
                if error.wait_seconds:  # A server that names a time is not failing.
                    if (named_left := named_left - max(error.wait_seconds, 1)) < 0:
                        raise TransientError(_too_long(error), name) from None
                    stop.wait(error.wait_seconds + _jitter.uniform(0, _FIRST_PAUSE_SECONDS))
                    continue
                tries += 1
                # A try that outlasted the silence was receiving bytes for the rest of its time.
                left -= min(time.monotonic() - started, silence)
                spare = left - silence  # The next try may take that long.
                if spare <= 0 or (tries == _TRIES_OF_A_STRANGER and not self.is_known):
                    raise TransientError(f"{error.text} (tried {tries} times)", name) from None
                if self._timeout_seconds - left > _QUIET_SECONDS and started > self._next_word:
                    self._next_word = started + _WORD_SECONDS
                    logger.warning("%s: %s; trying for %.0f s more", name, error.text, left)
                pause = min(_FIRST_PAUSE_SECONDS * 2 ** min(tries, 20), _LONGEST_PAUSE_SECONDS)
                pause = min(pause * _jitter.uniform(0.5, 1), spare)
                left -= pause
                stop.wait(pause)
            else:
                self.is_known = True
                return result
        raise CancelledError


def silence_of(timeout_seconds: float) -> float:
    """After which one try is given up."""
    return timeout_seconds / 4


def _about(name: str, error: RequestError) -> ShardError:
    if error.status == 404:
        return ShardNotFoundError("there is no such file (HTTP 404)", name)
    if error.status in (401, 403):
        advice = "check the credentials, and the permissions that they have"
        return ShardError(f"{error.text}; {advice}", name)
    return ShardError(error.text, name)


def _too_long(error: RequestError) -> str:
    return (
        f"{error.text}, and asks for a wait of {error.wait_seconds:.0f} s. A request waits at most "
        f"{MOST_NAMED_SECONDS:.0f} s in all; go on later, or as a user with a higher limit"
    )


_jitter = random.SystemRandom()  # It leaves the user's seeded generator alone.
