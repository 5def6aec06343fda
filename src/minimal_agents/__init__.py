"""A small agent runtime in which every step is logged, gated and resumable."""
