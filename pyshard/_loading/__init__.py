"""The loader, the iterable dataset and the samplers, which deliver a dataset in its order."""
