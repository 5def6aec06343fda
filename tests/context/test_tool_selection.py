from minimal_agents import ReActAgent, tool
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


def test_a_menu_within_its_budget_is_left_alone():
    agent, backend = scripted(["ok"], many()[-20:])
    agent.run("hi")
    assert tool_names(backend) == [made.name for made in agent.tool_registry]
