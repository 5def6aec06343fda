"""The command tool and its sandbox."""
