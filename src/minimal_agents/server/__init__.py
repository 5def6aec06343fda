"""An agent over HTTP: a page, a JSON API, an OpenAI-compatible route and MCP."""

from .app import create_app

__all__ = ["create_app"]
