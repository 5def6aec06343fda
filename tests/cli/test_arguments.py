import re
import subprocess
import sys
from typing import get_args

import pytest

from minimal_agents import HelloAgentsLLM
from minimal_agents.cli.arguments import script_parser
from minimal_agents.contracts.model import Calling
from tests.support.model_server import ModelServer


def test_the_calling_flag_offers_exactly_the_calling_modes():
    offered = re.search(r"--calling \{(.*?)\}", script_parser().format_help())[1]
    assert tuple(offered.split(",")) == get_args(Calling)


@pytest.mark.parametrize("calling", get_args(Calling))
def test_each_offered_calling_mode_reaches_a_model(calling):
    tools = [{"type": "function", "function": {"name": "wait", "parameters": {}}}]
    with ModelServer(['{"answer": "OK"}']) as server:
        llm = HelloAgentsLLM("m", base_url=server.url, calling=calling)
        reply = llm.complete([{"role": "user", "content": "Say OK."}], tools)
    assert reply.calling == ("native" if calling == "auto" else calling)


def test_the_help_imports_nothing_heavy():
    line = [sys.executable, "-X", "importtime", "-m", "minimal_agents", "--help"]
    times = subprocess.run(line, capture_output=True, text=True, check=True).stderr
    imported = set(re.findall(r"(?m)\| +(\S+)$", times))
    assert "minimal_agents.cli.arguments" in imported
    assert not imported & {"minimal_agents.providers", "aiohttp", "msgspec"}
