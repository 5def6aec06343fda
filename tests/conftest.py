import os

import pytest


@pytest.fixture(autouse=True)
def own_environment(monkeypatch, tmp_path_factory):
    """No test may use the developer's model, keys or sessions."""
    for name in list(os.environ):
        if name.startswith("LLM_") or name.endswith(("_API_KEY", "_BASE_URL")):
            monkeypatch.delenv(name)
    monkeypatch.setenv("MINIMAL_AGENTS_HOME", str(tmp_path_factory.mktemp("home")))
