import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import BaseModel

from minimal_agents import ChecklistAgent, MinimalAgent, PlanAndExecuteAgent, ReActAgent, RunFailed
from minimal_agents.agents.plan import read_list
from minimal_agents.skills import SkillLoader, SkillResolver
from tests.support.scripts import call, calls, scripted, tool_names
from tests.support.ways import LOOK, PASSED, PAY, OwnBlocking, bank


def last_words(backend):
    return [request["messages"][-1]["content"] for request in backend.calls]


def test_react_offers_its_tools_first_and_finish_ends_the_run():
    ledger, long = [], "很长" * 20_000
    script = [call("Thought", reasoning="hm"), calls(call("Finish", answer=long), PAY), "next"]
    agent, backend = scripted(script, bank(ledger), ReActAgent)
    assert (agent.run("go"), ledger) == (long, [])
    assert tool_names(backend) == ["Thought", "Finish", "pay", "wire", "look"]
    assert (agent.run("more"), len(agent.history)) == ("next", 4)


def test_react_has_a_limit_of_its_own():
    script = [call("Thought", reasoning=str(n)) for n in range(3)] + ["Partial."]
    agent, _ = scripted(script, [], ReActAgent, max_tool_iterations=1, max_react_steps=3)
    with pytest.warns(UserWarning):
        assert agent.run("go") == "Partial."


def test_a_plan_of_two_steps_makes_four_calls():
    plan = '```json\n{"steps": ["Collect facts", "Summarize"]}\n```'
    script = [plan, "Facts collected.", "Draft summary.", "Final."]
    agent, backend = scripted(script, kind=PlanAndExecuteAgent)
    assert agent.run("T") == "Final."
    assert [[m["role"] for m in c["messages"]] for c in backend.calls] == [["system", "user"]] * 4
    assert last_words(backend)[1:] == [
        "Task: T\nCurrent step (1/2): Collect facts\nPrevious results:\nNone",
        "Task: T\nCurrent step (2/2): Summarize\nPrevious results:\n"
        "1. Collect facts => Facts collected.",
        "Original task: T\n- Collect facts: Facts collected.\n- Summarize: Draft summary.",
    ]
    assert [m.content for m in agent.history] == ["T", "Final."]


@pytest.mark.parametrize("no_plan", ["", "I cannot plan this.", '{"steps": []}'])
def test_with_no_plan_the_task_is_the_one_step(no_plan):
    agent, backend = scripted([no_plan, "did it", "ok"], kind=PlanAndExecuteAgent)
    assert agent.run("T {x}") == "ok"
    assert "Current step (1/1): T {x}" in last_words(backend)[1]


@pytest.mark.parametrize(
    "reply",
    [
        'Sure: {"steps": ["a", "b"]} ok?',
        '["a", "b"]',
        '{"steps": [{"id": 1, "description": "a"}, "b", " "]}',
        "Plan:\r\n1. a\r\n   - detail\r\n2) b\r\n3.5 is a number",
        "1、a\n（2）b",
        "第1步：a\n**Step 2:** b",
        "- a\n- [ ] b",
    ],
)
def test_a_list_is_read_however_it_is_written(reply):
    assert read_list(reply, "steps") == ["a", "b"]


@settings(derandomize=True, database=None)
@given(st.text('{}[]":,1.- \nsteps'))
def test_any_reply_gives_a_list_of_real_entries(reply):
    assert all(entry and entry == entry.strip() for entry in read_list(reply, "steps"))


@pytest.mark.parametrize(("everywhere", "applied"), [(False, [0, 1, 0, 0]), (True, [0, 1, 1, 0])])
def test_a_skill_applies_to_the_first_step_or_to_all(tmp_path, everywhere, applied):
    (tmp_path / "style").mkdir()
    (tmp_path / "style/SKILL.md").write_text("Write for $ARGUMENTS.")
    _, backend = scripted(["1. a\n2. b", "x", "y", "z"])
    skills = SkillResolver(SkillLoader(tmp_path))
    agent = PlanAndExecuteAgent("a", backend, skill_resolver=skills, skill_for_all_steps=everywhere)
    agent.run("T", skill="style", skill_args="kids")
    assert ["Write for kids." in c["messages"][0]["content"] for c in backend.calls] == applied


def test_a_checklist_retries_once_and_says_what_still_failed():
    failed = '{"passed": false, "feedback": "add a source"}'
    script = ['{"items": ["a", "b", "c"]}', "A", PASSED, "B", failed, "B2", failed, "Summary."]
    agent, backend = scripted(script, kind=ChecklistAgent, plan_max_steps=2)
    assert agent.run("T") == "Summary."
    assert "add a source" in last_words(backend)[5]
    assert last_words(backend)[-1].endswith("- [passed] a: A\n- [FAILED: add a source] b: B2")


class City(BaseModel):
    name: str
    people: int


OSLO = '{"name": "Oslo", "people": 7}'


@pytest.mark.parametrize(
    ("kind", "script"),
    [
        (MinimalAgent, [LOOK, '{"name": "Oslo"}', f"```json\n{OSLO}\n```"]),
        (
            ReActAgent,
            [call("Finish", answer="Oslo"), call("Finish", answer={"name": "Oslo", "people": 7})],
        ),
        (PlanAndExecuteAgent, ["1. a", "seven", OSLO]),
        (OwnBlocking, ["Oslo has seven.", OSLO]),
    ],
)
def test_an_output_type_gives_a_validated_value(kind, script):
    agent, backend = scripted(script, bank([]), kind)
    assert agent.run("go", output_type=City) == City(name="Oslo", people=7)
    assert len(backend.calls) == len(script)


def test_repair_of_an_output_is_bounded():
    agent, backend = scripted(['{"name": "Oslo"}'] * 9)
    with pytest.raises(RunFailed, match="people"):
        agent.run("go", output_type=City)
    assert len(backend.calls) == 3


async def test_an_output_type_survives_a_change_of_process(tmp_path):
    def session(script, **typed):
        backend = scripted(script)[1]
        return MinimalAgent("a", backend, tools=bank([]), store=tmp_path / "s", **typed).session(
            "s"
        )

    await session([call("wire", cents=1)], output_type=City).send("go")
    assert (await session([OSLO], output_type=City).approve()).output == City(name="Oslo", people=7)
    assert session([]).result.output == {"name": "Oslo", "people": 7}
