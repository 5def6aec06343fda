"""The journal, the loop and the tool pipeline: the only writer of events."""
