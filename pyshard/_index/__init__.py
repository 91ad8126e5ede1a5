"""The index, which locates the samples in each shard. This package does not import torch."""
