import pytest

from minimal_agents import ConfigError, RoutedAgent, ScriptedLLMBackend
from minimal_agents.skills import Skill, SkillLoader
from tests.support.scripts import tool_names
from tests.support.ways import bank


def make(script, tools=(), thinking=False, **more):
    backend = ScriptedLLMBackend(script)
    return RoutedAgent("a", backend, tools=tools, thinking=thinking, **more), backend


def said(backend, position=-1):
    return backend.calls[-1]["messages"][position]["content"]


async def test_it_thinks_briefly_then_calls_the_tool_without_asking_the_model():
    agent, backend = make(["想知道余额", "100 元"], bank([]), True, tool_routes={"look": ["余额"]})
    result = await agent.session().send("余额多少")
    assert (result.text, result.thinking, result.skill) == ("100 元", "想知道余额", None)
    assert [m["role"] for m in backend.calls[1]["messages"]] == ["system", "user"]
    assert "想知道余额" in said(backend, 0) and "100" not in said(backend, 0)
    assert said(backend).endswith("```\nlook(): 100\n```\n\n余额多少")


@pytest.mark.parametrize(
    ("route", "script", "paid"),
    [
        ({"arguments": {"cents": 3}}, [], [3]),
        ({"arguments": {"cents": 3}, "patterns": [r"(?P<cents>[0-9]+)分"]}, [], [12]),
        ({"patterns": [r"(?P<cents>\d+)分"]}, [], [12]),
        ({"patterns": [r"\$(?P<cents>\d+)"]}, ['{"cents": 7}'], [7]),
        ({}, ["I cannot say."], []),
    ],
)
def test_arguments_come_from_the_route_a_pattern_or_one_model_call(route, script, paid):
    ledger, routes = [], {"pay": {"keywords": ["付"], **route}}
    agent, _ = make([*script, "ok"], bank(ledger), tool_routes=routes)
    assert (agent.run("付１２分"), ledger) == ("ok", paid)


async def test_a_skill_gets_its_results_quoted_cut_and_outside_the_system_message():
    def find() -> str:
        return "``` {input} $ARGUMENTS " + "x" * 50_000

    skill = Skill("bills", body='As {"a": 1}: {input} End.', tools=[find])
    agent, backend = make(["ok"], skills=[skill], skill_keywords={"bills": ["发票"]})
    assert (await agent.session().send("查发票")).skill == "bills"
    assert said(backend).startswith('As {"a": 1}: \n') and said(backend).endswith("End.\n\n查发票")
    assert "``` {input} $ARGUMENTS" in said(backend).split("````")[1]
    assert len(said(backend)) < 13_000
    assert "xxx" not in said(backend, 0) and {"find", "read_artifact"} < set(tool_names(backend))


async def test_a_routed_call_passes_the_gates_and_a_refusal_reaches_the_loop():
    ledger, routes = [], {"wire": {"keywords": ["wire"], "arguments": {"cents": 1}}}
    agent, backend = make(["Not sent."], bank(ledger), tool_routes=routes)
    session = agent.session()
    assert (await session.send("Wire it")).status == "waiting"
    assert ((await session.deny("too much")).text, ledger) == ("Not sent.", [])
    assert "too much" in said(backend)


def test_without_a_usable_route_it_is_the_normal_loop():
    routes = {"absent": ["look"], "look": ["look"]}
    agent, backend = make(["a", "b"], bank([]), tool_routes=routes)
    agent.run("look")
    agent.run("overlook")
    assert said(backend) == "overlook"
    assert [m.content for m in agent.history] == ["look", "a", "overlook", "b"]


@pytest.mark.parametrize("route", [{"keyword": ["a"]}, {"patterns": ["("]}, [1], 5])
def test_a_bad_route_is_refused(route):
    with pytest.raises(ConfigError, match="look"):
        make([], tool_routes={"look": route})


def test_a_route_that_no_keyword_leads_to_gives_a_warning(recwarn):
    routes = {"pay": {"patterns": [r"(?P<cents>\d+)"]}}
    skills = [Skill("bills", tools=["pay"])]
    make([], bank([]), tool_routes=routes, skills=skills, skill_keywords={"bills": ["bill"]})
    assert list(recwarn) == []
    for more in ({}, {"skills": skills}):
        with pytest.warns(UserWarning, match="The route of pay is never taken"):
            make([], bank([]), tool_routes=routes, **more)


def test_a_skill_without_tools_gets_the_request_as_its_input_once():
    agent, backend = make(["ok"], skills=[Skill("t", body="Translate: {input}", keywords=["译"])])
    agent.run("译：茶")
    assert said(backend) == "Translate: 译：茶"


def test_a_skill_whose_arguments_are_not_found_leaves_its_tools_to_the_model():
    skill = Skill("bills", body="From this data: {input}", tools=["pay"], keywords=["付"])
    agent, backend = make(["I cannot say.", "How much?"], bank([]), skills=[skill])
    agent.run("付钱")
    assert "No tool has run" in said(backend) and said(backend).count("付钱") == 1
    assert "pay" in tool_names(backend)


def test_an_agents_keywords_outlast_a_reload_and_stay_out_of_a_shared_loader():
    loader = SkillLoader(Skill("t", body="Be brief."))
    agent, backend = make(["ok"], skills=loader, skill_keywords={"t": ["short"]})
    agent.skills.reload()
    agent.run("short please")
    assert said(backend).startswith("Be brief.") and loader.get_skill("t").keywords == ()
