"""The slow imports that FFCV depends on, for its server to hold. Each is safe to fork after."""

from typing import Any

import cv2  # noqa: F401
import numba.typed
import torch  # noqa: F401

# Importing ffcv fills a typed dictionary like this, and the first of a kind compiles for seconds.
typed: Any = numba.typed
modes = typed.Dict()
modes["jpg"] = 0
assert modes["jpg"] == 0
