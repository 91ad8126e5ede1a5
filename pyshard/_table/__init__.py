"""The contents of a dataset: shard indexes with their fields, and selections of samples."""
