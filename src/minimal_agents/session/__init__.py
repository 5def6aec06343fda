"""The log: its stores, and the state that is folded from it."""
