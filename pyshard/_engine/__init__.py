"""From plans to batches."""
