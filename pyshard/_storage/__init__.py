"""Where bytes live: names, the cache and servers. Nothing here imports torch."""
