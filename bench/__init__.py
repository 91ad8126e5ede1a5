"""Benchmarks of pyshard. `python -m bench` lists them."""
