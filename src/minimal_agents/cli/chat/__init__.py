"""The `chat` command. Start reading at `conversation.py`."""
