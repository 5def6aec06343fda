"""Agent folders that were made from an earlier template import `decode` from here."""

from ...decoding import decode

__all__ = ["decode"]
