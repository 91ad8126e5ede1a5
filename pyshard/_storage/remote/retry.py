"""What can go wrong with a request, and trying again."""

import random
import time
from collections.abc import Callable
from typing import TypeVar

from pyshard._base.errors import CancelledError, ShardError, ShardNotFoundError, TransientError
from pyshard._storage.remote.threads import Stop

T = TypeVar("T")

RANGE_IGNORED = 200
RANGE_UNSATISFIED = 416
REFUSED = 400  # Also for what is wrong before anything is sent.

_FIRST_PAUSE_SECONDS = 0.1
_LONGEST_PAUSE_SECONDS = 15.0
_TRIES_OF_A_STRANGER = 4
_MOST_NAMED_SECONDS = 900.0  # Of all the waits that a server may ask of one request.


class RequestError(Exception):
    """`status` is HTTP's, or None where the connection failed. `text` holds no secret."""

    def __init__(self, status: int | None, text: str, wait_seconds: float = 0.0) -> None:
        super().__init__(status, text, wait_seconds)
        self.status, self.text, self.wait_seconds = status, text, wait_seconds

    @property
    def may_pass(self) -> bool:
        return self.status is None or self.status in (408, 429) or self.status >= 500

    def about(self, name: str) -> ShardError:
        if self.status == 404:
            return ShardNotFoundError("there is no such file (HTTP 404)", name)
        if self.status in (401, 403):
            advice = "check the credentials, and the permissions that they have"
            return ShardError(f"{self.text}; {advice}", name)
        return ShardError(self.text, name)


class RetryPolicy:
    """Tries again, with growing pauses, until a request has made no progress for the timeout."""

    def __init__(self, timeout_seconds: float) -> None:
        self._timeout_seconds = timeout_seconds
        self.silence_seconds = timeout_seconds / 4  # After which one try is given up.
        self._has_answered = False

    def insist(self, name: str, attempt: Callable[[], T], stop: Stop) -> T:
        """Raises ShardError, or CancelledError once `stop` is set."""
        left = self._timeout_seconds
        named_left = _MOST_NAMED_SECONDS
        tries = 0
        while not stop.is_set():
            started = time.monotonic()
            try:
                result = attempt()
            except RequestError as error:
                tries += 1
                self._has_answered |= error.status is not None
                if not error.may_pass:
                    raise error.about(name) from None
                # A try that outlasted the silence was receiving bytes for the rest of its time.
                left -= min(time.monotonic() - started, self.silence_seconds)
                spare = left - self.silence_seconds  # The next try may take that long.
                # A host that has never answered is more likely misspelt than down.
                if spare <= 0 or (tries == _TRIES_OF_A_STRANGER and not self._has_answered):
                    raise TransientError(f"{error.text} (tried {tries} times)", name) from None
                pause = min(_FIRST_PAUSE_SECONDS * 2 ** min(tries, 20), _LONGEST_PAUSE_SECONDS)
                pause = min(pause * _jitter.uniform(0.5, 1), spare)
                # A server that names a time is not failing, unless it never stops doing so.
                named = min(error.wait_seconds, named_left)
                named_left -= named
                left -= max(pause - named, 0)
                stop.wait(max(pause, named))
            else:
                self._has_answered = True
                return result
        raise CancelledError


_jitter = random.SystemRandom()  # It leaves the user's seeded generator alone.
