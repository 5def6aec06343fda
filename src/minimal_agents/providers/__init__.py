"""Models: wire formats, the embedded model and custom backends. They never run a tool."""
