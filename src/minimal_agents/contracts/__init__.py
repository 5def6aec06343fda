"""Frozen data and protocols that every other package shares. No I/O."""
