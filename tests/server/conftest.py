import pytest

from tests.support.command import served_by
from tests.support.model_server import ModelServer
from tests.support.obedient import Obedient
from tests.support.serving import Served


@pytest.fixture
def model():
    obedient = Obedient()
    with ModelServer(obedient) as server:
        server.go = obedient.go
        yield server
        obedient.go.set()


@pytest.fixture
def served(model, tmp_path):
    with Served(*served_by(model), "--no-sandbox", cwd=tmp_path) as server:
        yield server
