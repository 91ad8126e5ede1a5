"""The order of the samples in an epoch, and a loader's position in that order.

This layer works with indices only. It never reads a sample.
"""
