"""A rule that can never match is reported, and no other."""

import re
import warnings
from typing import Literal

import pytest

from minimal_agents import AgentBase, AgentConfig, MinimalAgent, ReActAgent, ScriptedLLMBackend
from minimal_agents.cli import main
from minimal_agents.skills import Skill
from minimal_agents.tools import tool
from tests.support.command import served_by
from tests.support.model_server import ModelServer, error
from tests.support.scripts import call


@tool(zone="money")
def refund(order: str, cents: int | None, force: bool = False, to: Literal["card"] = "card"):
    return "ok"


def wipe():
    return "ok"


def shell(command: str):
    return "ok"


def post(text: str, **headers):
    return "ok"


def warned(agent):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        agent.run("go")
    return sorted({str(w.message) for w in caught if w.category is UserWarning})


def shop(kind=MinimalAgent, tools=(refund, wipe, shell, post), script=(), skills=None, **rules):
    backend = ScriptedLLMBackend([*script, "ok"])
    return kind("shop", backend, tools=tools, skills=skills, config=AgentConfig(**rules))


@pytest.mark.parametrize("action", ["allow", "ask", "deny"])
@pytest.mark.parametrize(
    ("rule", "why"),
    [
        ("refnud", "Did you mean refund?"),
        ("pay_*", "no tool with that name"),
        ("zone:mony", "Did you mean money?"),
        ("refund(amount=*)", "no argument amount"),
        ("shell(cmd=rm *)", "no argument cmd"),
        ("refund(cents>5000)", "cannot compare"),
        ("zone:money(amount >= 5)", "cannot compare"),
        ("refund(cents=>5000)", "cannot compare"),
        ("refund(order==A1)", "cannot compare"),
        ("refund(order!=A1)", "cannot compare"),
        ("refund(order=A1, cents=5)", "one argument"),
        ("refund(force=True)", "no value of force"),
        ("refund(to=cash)", "no value of to"),
        ("wipe(*)", "no arguments"),
    ],
)
def test_a_rule_that_can_never_match_is_named(action, rule, why):
    (warning,) = warned(shop(**{action: [rule]}))
    assert re.match(f"The rule {action} {re.escape(rule)} can never match.*{why}", warning)


def test_rules_that_may_match_give_no_warning():
    rules = ["re*", "refund(A*)", "refund(cents=5*)", "refund(cents=null)", "refund(force=true)"]
    rules += ["*(to=card)", "zone:money", "shell(CI=1 make *)", "shell(cat > *)", "post(host=*)"]
    rules += ["read_artifact", "find_tools", "mcp_clock_*", "zone:mcp", "Finish", "wipe"]
    agent = shop(ReActAgent, ask=rules)
    agent.tool_registry.disable("wipe")
    assert warned(agent) == []


def test_the_tools_of_skills_and_sub_agents_count():
    rules = ["refund(cents=5)", "wipe", "load_skill(name=tidy)", "zone:skills", "post"]
    clerk = shop(tools=[refund], ask=rules, deny=["refnud"])
    skills = [Skill(name="tidy", description="Tidy up.", body="Wipe.", tools=[tool(wipe)])]
    agent = shop(tools=[clerk], script=[call("shop", task="go")], skills=skills, ask=rules)
    agent.tool_registry.register_tool(post)
    (warning,) = warned(agent)
    assert "deny refnud" in warning


def test_an_agents_own_code_may_bring_more_tools():
    class Own(AgentBase):
        async def solve(self, run, task):
            return await run.loop(task, tools=[wipe])

    (warning,) = warned(shop(Own, tools=[refund], deny=["wipe", "refnud"]))
    assert "deny refnud" in warning


def test_the_command_and_doctor_show_it_once(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "config.yaml").write_text(
        "builtin_tools: [read_file]\npermissions: {deny: [raed_file, read_file(path=*.key)]}"
    )
    with ModelServer(["ok", error(401, "Bad key")]) as server:
        for words in (["run", "go"], ["doctor"]):
            with warnings.catch_warnings(record=True) as caught:
                main([*words, "--agent", ".", *served_by(server)])
            shown = "".join([*capfd.readouterr(), *(str(w.message) for w in caught)])
            assert re.findall("The rule (.*?) can never", shown) == ["deny raed_file"]
