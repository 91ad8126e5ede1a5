"""The table reader. Its modules need pyarrow, so call `require_pyarrow` before importing them."""

import importlib.util


def require_pyarrow(problem: str, error: type[Exception] = ImportError) -> None:
    if not importlib.util.find_spec("pyarrow"):
        raise error(f"{problem} without pyshard's `tables` extra: pip install pyarrow")
