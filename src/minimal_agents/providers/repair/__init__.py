"""Repairs of requests that strict servers would refuse, and of replies that are malformed."""
