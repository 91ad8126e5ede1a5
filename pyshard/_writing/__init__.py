"""Writes tar shards for `Writer`, `pack` and `dataset.write`. Nothing here imports torch."""
