"""store-N.db and store-N.sql are in format N. Never rewrite them: add files for a new format."""

import shutil
from pathlib import Path

import psycopg
import pytest

HERE = Path(__file__).parent


@pytest.fixture
def version():
    """The format of the old store. A test module may override it."""
    return 1


@pytest.fixture
def old_sqlite(tmp_path, version):
    return shutil.copy(HERE / f"store-{version}.db", str(tmp_path))


@pytest.fixture
def old_postgres(postgres, version):
    with psycopg.connect(url := postgres.new_database()) as db:
        db.execute((HERE / f"store-{version}.sql").read_text("utf-8"))
        # The dump holds a dead writer's lease, which must be over whatever this clock says.
        db.execute("UPDATE minimal_agents.sessions SET lease = 'epoch'")
    return url


@pytest.fixture(params=["old_sqlite", "old_postgres"])
def old_store(request, version):
    return request.getfixturevalue(request.param)
