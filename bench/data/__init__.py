"""The work that loaders are given, and the shards that it is made of."""
