"""Helpers that every layer uses, such as errors, argument checks, ranks and progress bars."""
