"""Finds, reads and caches the files of a dataset. This package does not import torch."""
