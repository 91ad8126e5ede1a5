"""For the Python processes that the tests start, which spend a third of their time collecting.

A test of what happens at exit passes `env=USUAL_COLLECTOR`, from shards.py.
"""

import atexit
import gc

gc.set_threshold(100_000)
atexit.register(gc.freeze)
