"""Makes a Loader act as one of accelerate's prepared DataLoaders."""

import importlib.util

if not importlib.util.find_spec("accelerate"):
    raise ImportError("pyshard.accelerate needs accelerate: pip install accelerate")

from pyshard.accelerate._prepared import PreparedLoader, prepare

__all__ = ["PreparedLoader", "prepare"]
