"""Samples bound to fields, and selections of them."""
