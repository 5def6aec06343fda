"""OpenAI's two wire formats, Chat Completions and Responses."""
