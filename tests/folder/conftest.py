import sys

import pytest

from minimal_agents.folder import AgentFolder


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """A new agent folder, beside the current directory and an empty home."""
    for name in ("work", "home"):
        (tmp_path / name).mkdir()
    monkeypatch.chdir(tmp_path / "work")
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("OPEN_METEO_BASE_URL", "unset:")  # so that no test reaches the real service
    monkeypatch.setattr(sys, "path", [*sys.path])
    AgentFolder(tmp_path / "bot").create()
    return tmp_path / "bot"
