"""Permissions: which tools the model sees, and which calls may run."""
