"""Results that are computed from every sample of a dataset: filters and field values."""
