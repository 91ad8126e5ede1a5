"""Writing tars. Nothing here imports torch."""
