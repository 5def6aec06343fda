import pytest

from minimal_agents import AgentConfig, MinimalAgent, ScriptedLLMBackend, StoreError, tool
from minimal_agents.testing import assert_replays, save_recording
from tests.support.scripts import call, scripted
from tests.support.ways import WAYS, OwnAsync, bank


async def record(agent, path):
    session = agent.session()
    result = await session.send("go")
    while result.pending:
        result = await session.approve()
    save_recording(session, path)
    return session


@pytest.mark.parametrize("way", WAYS)
async def test_every_way_replays_with_no_model_and_no_effect(way, tmp_path):
    await record(WAYS[way](bank([])), tmp_path / "run.jsonl")
    ledger = []
    agent = WAYS[way](bank(ledger))
    assert_replays(agent, tmp_path / "run.jsonl")
    assert (ledger, agent.llm.backend.calls) == ([], [])


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda a: setattr(a, "system_prompt", "Be terse."), "1.1: the system prompt.*Be terse"),
        (lambda a: a.tool_registry.unregister("look"), "1.1: the tools changed"),
        (lambda a: setattr(a.tool_registry.get_tool("pay"), "confirm", True), "1.4: the verdict"),
        (lambda a: setattr(a, "__class__", OwnAsync), "1.1: the log has a model call"),
        (lambda a: setattr(a, "config", AgentConfig(mode="read-only")), "1.1: the tools changed"),
    ],
    ids=["prompt", "tools", "policy", "code", "mode"],
)
async def test_the_first_step_that_differs_is_named(change, named, tmp_path):
    await record(WAYS["minimal"](bank([])), tmp_path / "run.jsonl")
    agent = WAYS["minimal"](bank([]))
    change(agent)
    with pytest.raises(AssertionError, match=named):
        assert_replays(agent, tmp_path / "run.jsonl")


async def test_a_change_inside_a_sub_agent_or_to_the_answer_is_seen(tmp_path):
    await record(WAYS["sub-agents"](bank([])), tmp_path / "team.jsonl")
    boss = WAYS["sub-agents"](bank([]))
    boss.tool_registry.get_tool("one")._agent.system_prompt = "New."
    with pytest.raises(AssertionError, match=r"1\.2\.1\.1: the system prompt"):
        assert_replays(boss, tmp_path / "team.jsonl")

    class Loud(MinimalAgent):
        async def solve(self, run, task):
            return (await run.loop(task)).upper()

    await record(scripted(["ok"])[0], tmp_path / "run.jsonl")
    with pytest.raises(AssertionError, match="now done with 'OK'"):
        assert_replays(Loud("a", ScriptedLLMBackend([])), tmp_path / "run.jsonl")


async def test_several_runs_replay_however_they_ended(tmp_path):
    script = ["one", call("look"), call("pay", cents=1), "partial", call("wire", cents=2)]
    agent, _ = scripted(script, bank([]), max_tool_iterations=2)
    session = agent.session()
    statuses = [(await session.send(text)).status for text in "abc"]
    session.cancel()
    assert [*statuses, (await session.send("d")).status] == ["done", "limit", "waiting", "failed"]
    before = session.events()
    await session.replay()
    assert session.events() == before


async def test_a_recording_reads_as_windows_saves_it_and_damage_is_named(tmp_path):
    path = tmp_path / "run.jsonl"
    await record(scripted(["你\u2028好"])[0], path)
    text = path.read_text("utf-8")
    path.write_text(text + "\n", "utf-16", newline="\r\n")
    assert_replays(scripted([])[0], path)
    path.write_text(text[:-20], "utf-8")
    with pytest.raises(StoreError, match="event 5 cannot be read"):
        assert_replays(scripted([])[0], path)


async def test_a_recording_outlives_new_examples_but_not_a_new_description(tmp_path):
    def agent(**settings):
        look = tool(lambda city: "Rain", name="look", risk="read", **settings)
        return scripted([call("look", city="Oslo"), "Rain."], [look])[0]

    session = agent(examples=[{"city": "Lima"}]).session()
    await session.send("Weather?")
    save_recording(session, path := tmp_path / "recording.jsonl")
    assert_replays(agent(examples=[{"city": "Rome"}]), path)
    with pytest.raises(AssertionError, match="tool definitions changed"):
        assert_replays(agent(description="Look."), path)
