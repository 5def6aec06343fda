"""The store for writers on many machines. It needs the `postgres` extra."""
