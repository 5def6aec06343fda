import pytest

from tests.support.command import served_by
from tests.support.serving import Served


@pytest.fixture
def served(model, tmp_path):
    with Served(*served_by(model), "--no-sandbox", cwd=tmp_path) as server:
        yield server
