"""Errors, argument checks, CPUs and progress bars."""
