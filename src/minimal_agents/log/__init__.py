"""A session's events: the journal that writes them, and the state and views made from them."""
