"""Lets plain, blocking code take steps: a subclass's own `run`, `llm.complete`, a nested agent."""
