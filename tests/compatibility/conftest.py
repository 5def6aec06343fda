"""store-1.db and store-1.sql are in format 1. Never rewrite them: add files for a new one."""

import shutil
from pathlib import Path

import psycopg
import pytest

HERE = Path(__file__).parent


@pytest.fixture
def old_sqlite(tmp_path):
    return shutil.copy(HERE / "store-1.db", str(tmp_path))


@pytest.fixture
def old_postgres(postgres):
    with psycopg.connect(url := postgres.new_database()) as db:
        db.execute((HERE / "store-1.sql").read_text("utf-8"))
        # The dump holds a dead writer's lease, which must be over whatever this clock says.
        db.execute("UPDATE minimal_agents.sessions SET lease = 'epoch'")
    return url


@pytest.fixture(params=["old_sqlite", "old_postgres"])
def old_store(request):
    return request.getfixturevalue(request.param)
