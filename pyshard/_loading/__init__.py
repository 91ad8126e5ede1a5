"""`Loader`, `IterableShardDataset` and the samplers, which iterate over a dataset."""
