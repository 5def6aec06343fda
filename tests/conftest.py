import os

import pytest

from minimal_agents.stores.opening import open_store
from tests.support.clock import Clock
from tests.support.model_server import ModelServer
from tests.support.obedient import Obedient
from tests.support.services import Postgres


@pytest.fixture(autouse=True)
def own_environment(monkeypatch, tmp_path_factory):
    """No test may use the developer's model, keys or sessions."""
    for name in list(os.environ):
        if name.startswith("LLM_") or name.endswith(("_API_KEY", "_BASE_URL")):
            monkeypatch.delenv(name)
    for name in ("COLUMNS", "LINES"):  # they outrank the size of a test's own terminal
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("MINIMAL_AGENTS_HOME", str(tmp_path_factory.mktemp("home")))


@pytest.fixture(scope="session")
def postgres():
    with Postgres() as server:
        yield server


@pytest.fixture(params=["memory", "sqlite", "postgres"])
def any_store(request, tmp_path):
    if request.param == "postgres":
        return open_store(request.getfixturevalue("postgres").new_database())
    return open_store(tmp_path / "s.db" if request.param == "sqlite" else None)


@pytest.fixture
def clock(monkeypatch, tmp_path_factory):
    """The clock of schedules. It stands at 08:00 UTC on Monday, 7 January 2030."""
    made = Clock(tmp_path_factory.mktemp("clock") / "now", monkeypatch.setattr)
    made.set("08:00")
    monkeypatch.setenv("CLOCK", str(made.path))
    return made


@pytest.fixture
def model():
    """A provider whose model does what each message says."""
    obedient = Obedient()
    with ModelServer(obedient) as server:
        server.go = obedient.go
        yield server
        obedient.go.set()
