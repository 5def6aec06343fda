import contextlib
import subprocess

import pytest

from tests.support.command import COMMAND
from tests.support.services import Temporal


@pytest.fixture
def temporal():
    with Temporal() as server:
        yield server


@pytest.fixture
def start_worker(temporal, tmp_path):
    with contextlib.ExitStack() as stack:
        log = stack.enter_context((tmp_path / "workers.log").open("a"))

        def start(*flags):
            line = [*COMMAND, "worker", "--temporal", temporal.address, *map(str, flags)]
            worker = stack.enter_context(subprocess.Popen(line, stderr=log, cwd=tmp_path))
            stack.callback(worker.kill)
            return worker

        yield start
