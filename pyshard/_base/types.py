"""Aliases that every layer uses."""

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Ints: TypeAlias = NDArray[np.int64]
Transform: TypeAlias = Callable[[Any], Any]
