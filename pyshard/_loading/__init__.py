"""The three ways to load: a loader, an iterable dataset and a sampler."""
