"""Size-limited copies of shard bytes on disk: downloaded ranges and unpacked tars."""
