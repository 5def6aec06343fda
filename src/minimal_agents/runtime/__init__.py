"""Advances a run. Read `runner.py` first, then `run.py`, `loop.py` and the two kinds of call."""
