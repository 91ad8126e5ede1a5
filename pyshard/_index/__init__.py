"""From the names of shards to their index. Nothing here imports torch."""
