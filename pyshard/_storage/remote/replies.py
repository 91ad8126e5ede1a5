"""What a server's answer comes to, whichever client asked."""

import time
from collections.abc import Callable
from typing import NamedTuple, TypeVar

T = TypeVar("T")

UNKNOWN_SIZE = -1
RANGE_IGNORED = 200
RANGE_UNSATISFIED = 416
REFUSED = 0  # What is wrong on this side, and will stay so.
MAY_BE_EXPIRY = 400, 401, 403, 410  # What the services answer to old keys and signatures.

SILENT = "the server sent nothing for too long; see timeout_seconds"
_LEAST_BYTES_A_SECOND = 256


class ObjectInfo(NamedTuple):
    size: int
    tag: str  # It changes when the object does.


def clean_tag(etag: str) -> str:
    return etag.removeprefix("W/").strip('"')


class RequestError(Exception):
    """`status` is HTTP's, or None where the connection failed. `text` holds no secret."""

    def __init__(self, status: int | None, text: str, wait_seconds: float = 0.0) -> None:
        super().__init__(status, text, wait_seconds)
        self.status, self.text, self.wait_seconds = status, text, wait_seconds

    @property
    def may_pass(self) -> bool:
        return self.status is None or self.status in (408, 429) or self.status >= 500


def untrusted(cause: str) -> RequestError:
    return RequestError(
        REFUSED,
        f"the server's certificate is not trusted ({cause}). If it comes from an authority of your "
        "own, give that one's PEM file as ca_file in storage_options",
    )


class Pace:
    """Gives up on a reply that trickles, which no timeout of a single read would."""

    def __init__(self, silence_seconds: float) -> None:
        self._silence_seconds = silence_seconds
        self._seconds = self._bytes = 0.0

    def timed(self, receive: Callable[[], T], size_of: Callable[[T], int]) -> T:
        """Only the time in `receive` counts, so a slow consumer does no harm."""
        start = time.monotonic()
        received = receive()
        self._seconds += time.monotonic() - start
        self._bytes += size_of(received)
        if self._seconds > self._silence_seconds:
            if (rate := self._bytes / self._seconds) < _LEAST_BYTES_A_SECOND:
                raise RequestError(None, f"the connection stalled at {rate:.1f} bytes a second")
            self._seconds = self._bytes = 0
        return received
