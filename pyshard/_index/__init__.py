"""Which samples a shard holds. Nothing here imports torch."""
