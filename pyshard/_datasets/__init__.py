"""What users open and combine: datasets, filters and mixes."""
