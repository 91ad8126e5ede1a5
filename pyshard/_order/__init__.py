"""From a position in an epoch to a sample. It knows lengths, not datasets."""
