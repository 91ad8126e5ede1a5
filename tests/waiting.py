"""Waits that depend on an outcome instead of on the speed of the machine.

The time limit is only a guard against hanging.
"""

import time

HANG_SECONDS = 60


def eventually(condition, sleep=time.sleep):
    """Wait until `condition()` is true."""
    deadline = time.monotonic() + HANG_SECONDS
    while not condition():
        assert time.monotonic() < deadline, "the condition did not become true"
        sleep(0.01)


def retried(errors, function, *arguments, **options):
    """Call `function` until it does not raise one of `errors`, and return its result.

    Tests of short network timeouts need this for their healthy requests, which also time out
    whenever a busy machine delays the test's server.
    """
    deadline = time.monotonic() + HANG_SECONDS
    while True:
        try:
            return function(*arguments, **options)
        except errors:
            if time.monotonic() > deadline:
                raise
