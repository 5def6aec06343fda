import pytest

from minimal_agents import HelloAgentsLLM, MinimalAgent, ReActAgent, tool
from tests.support.model_server import ModelServer
from tests.support.scripts import call, results, scripted, tool_names


def many():
    filler = [tool(lambda: 0, name=f"filler_{n}", description="Does nothing.") for n in range(300)]
    invoice = tool(lambda: "¥42", name="lookup", description="按编号查询发票")
    return [*filler, invoice, tool(lambda: "sunny", name="sky", description="The weather today.")]


async def test_a_long_menu_keeps_what_suits_the_task_and_the_rest_is_found():
    script = [call("sky"), call("find_tools", query="weather"), call("sky"), "ok"]
    agent, backend = scripted(script, many(), ReActAgent, max_menu_tokens=400)
    session = agent.session()
    await session.send("这张发票多少钱")
    before, after = tool_names(backend, 0), tool_names(backend, 2)
    assert before[:2] + before[-2:] == ["Thought", "Finish", "lookup", "find_tools"]
    assert len(before) < 15
    assert after == [*before[:-1], "sky", "find_tools"]
    assert [result["status"] for result in results(backend)] == ["error", "success", "success"]
    await session.replay()


@pytest.mark.parametrize("loaded", [True, False])
async def test_the_window_that_the_server_reports_limits_the_tools(loaded, tmp_path):
    def agent():
        llm = HelloAgentsLLM(model="ollama:m", base_url=server.url)
        pay = tool(lambda: "paid", name="pay", description="Pay a bill.", confirm=True)
        return MinimalAgent("a", llm, tools=[*many()[-150:], pay], store=tmp_path / "s.db")

    def first_reply(body):
        server.pages["/api/ps"] = running
        return call("sky")

    running = {"models": [{"name": "m", "context_length": 2048}]}
    replies = [first_reply, call("find_tools", query="bill"), call("pay"), "ok"]
    with ModelServer(replies, {"/api/show": {}, "/api/ps": running if loaded else {}}) as server:
        assert (await agent().session("s").send("The weather?")).pending
        assert (await agent().session("s").approve()).text == "ok"
        server.visited.clear()
        await agent().session("s").replay()
    sizes = [len(body["tools"]) for body in server.requests]
    assert max(sizes[1:]) < 40 and sizes[0] == (sizes[1] if loaded else 151)
    assert not server.visited


def test_a_menu_within_its_budget_is_left_alone():
    agent, backend = scripted(["ok"], many()[-20:])
    agent.run("hi")
    assert tool_names(backend) == [made.name for made in agent.tool_registry]
