"""Shards behind URLs. It does not import torch, and imports obstore only when it needs it."""
