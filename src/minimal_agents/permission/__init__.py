"""The two gates: what the model sees, and what may run."""
