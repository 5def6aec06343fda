"""Tests that need something from outside: a program, a package or a model."""

import os

import pytest


def require(found, reason):
    """Skip without it, except in CI, where a skip would hide that the test never runs."""
    if found:
        return found
    if os.environ.get("CI", "").lower() == "true":
        pytest.fail(reason, pytrace=False)
    pytest.skip(reason)
