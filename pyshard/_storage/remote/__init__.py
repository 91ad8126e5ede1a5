"""Shards behind URLs. It does not import torch, nor a client before that is needed."""
