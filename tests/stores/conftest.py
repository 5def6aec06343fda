import contextlib

import pytest

from minimal_agents.stores import nonblocking


@pytest.fixture(params=["sqlite", "postgres"])
def location(request, tmp_path):
    """The path or URL of a new store that several processes can open."""
    if request.param == "postgres":
        return request.getfixturevalue("postgres").new_database()
    return str(tmp_path / "s.db")


@pytest.fixture
def impatient(monkeypatch):
    """A context in which operations give up after a moment, and not after seconds."""

    @contextlib.contextmanager
    def shortened():
        with monkeypatch.context() as patch:
            patch.setattr(nonblocking, "DEADLINE_SECONDS", 0.4)
            for store in ("sqlite", "postgres"):
                patch.setattr(f"minimal_agents.stores.{store}.store.RELEASE_SECONDS", 0.2)
            yield

    return shortened
