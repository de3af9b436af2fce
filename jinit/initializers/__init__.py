"""`(key, shape, dtype) -> array`. Nothing in this package knows about models."""
