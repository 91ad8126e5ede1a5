"""Reads and decodes the samples that an order has chosen, and combines them into batches."""
