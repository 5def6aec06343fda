"""File tools, the workspace that confines them, and the snapshots that undo their changes."""
