"""A real model, downloaded and converted on first use, behind the real command."""

import json
import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from minimal_agents.contracts.errors import ModelError
from minimal_agents.providers.embedded.weights import locate
from tests.support.programs import require

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
SAMPLE = Path(__file__).parent.parent / "examples" / "data"


@pytest.fixture
def command(tmp_path):
    require(find_spec("xllamacpp"), "the local extra is not installed")
    try:
        locate(MODEL)
    except ModelError as error:
        require(False, str(error))

    def run(*arguments):
        program = [sys.executable, "-c", "from minimal_agents.cli import main; main()"]
        environment = os.environ | {"MINIMAL_AGENTS_HOME": str(tmp_path)}
        done = subprocess.run(
            [*program, *arguments, "--json"], env=environment, capture_output=True, text=True
        )
        assert done.stdout, done.stderr
        return [json.loads(line) for line in done.stdout.splitlines()]

    return run


@pytest.mark.timeout(1200)  # the first run downloads 0.7 GB
def test_a_real_model_calls_a_tool_and_answers_from_its_result(command):
    task = "What is 4817 * 263?"
    (result,) = command("run", task, "--workspace", str(SAMPLE), "--model", f"local:{MODEL}")
    log = command("show", result["session"])
    proposed = next(event for event in log if event["type"] == "tool_proposed")
    finished = next(event for event in log if event["type"] == "tool_finished")
    assert proposed["tool"] == "calculator"
    assert finished["response"]["data"]["result"] == 4817 * 263
    assert result["status"] == "done"
    assert str(4817 * 263) in result["text"].replace(",", "")
