"""Reads and decodes the samples that a loader has chosen, and combines them into batches."""
