"""Cases that test an agent. The `eval` command is their interface."""
