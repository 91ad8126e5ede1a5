"""What a dataset consists of: its indexed shards, the fields to read, and the samples it uses."""
