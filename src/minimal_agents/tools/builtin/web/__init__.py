"""The tool that reads web pages, and its allow list."""
