"""An agent that is just a folder."""
