"""What a type checker must infer. test_docs.py has mypy check this file; it is never run."""

from typing import Any, Literal, assert_type

from pydantic import BaseModel

from minimal_agents import (
    AgentBase,
    MinimalAgent,
    PlanAndExecuteAgent,
    ReActAgent,
    RoutedAgent,
    Run,
    events,
)
from minimal_agents.server import create_app
from minimal_agents.testing import crash_everywhere


class Query(BaseModel):
    sql: str


class Own(AgentBase[Query]):
    async def solve(self, run: Run, task: str) -> Query:
        assert_type(await run.ask(task, temperature=0), str)
        assert_type(await run.ask(task, output_type=list[int]), list[int])
        assert_type(await run.ask(task, output_type=Literal["a", "b"]), Literal["a", "b"])
        assert_type(await run.ask(task, output_type={"type": "object"}), Any)
        return await run.loop(task, output_type=Query)


async def answers() -> None:
    plain, typed = MinimalAgent("a", "m"), MinimalAgent("a", "m", output_type=Query)
    assert_type(plain.run("x", skill="s"), str)
    assert_type(plain.run("x", output_type=Query), Query)
    assert_type(typed.run("x"), Query)
    assert_type(ReActAgent("a", "m", output_type=Query | int).run("x"), Query | int)
    assert_type(PlanAndExecuteAgent("a", "m", output_type=Query).run("x"), Query)
    assert_type(RoutedAgent("a", "m", output_type=Query).run("x"), Query)
    assert_type((await typed.session().send("x", when_busy="queue")).output, Query | None)
    assert_type((await typed.session().approve()).output, Query | None)
    assert_type((await plain.session().send("x", output_type=int)).output, int | None)
    create_app(MinimalAgent("a", "m", tools=[typed], output_type=Query), token="t")
    crash_everywhere(lambda: typed, "x")


async def narrowing(agent: MinimalAgent) -> None:
    async for event in agent.session().stream("x"):
        if event.type == "text_delta":
            assert_type(event, events.TextDelta)
        elif isinstance(event, events.ToolProposed):
            assert_type(event.tool, str)
    for stored in agent.session().events():
        match stored:
            case events.RunEnded(text=text):
                assert_type(text, str)
