"""The `Store` interface, and one implementation for each kind of location."""
