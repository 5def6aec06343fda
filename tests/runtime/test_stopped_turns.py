"""A run that is stopped or forked keeps its request and the text that was already streamed."""

import asyncio

import pytest

from minimal_agents import (
    ChecklistAgent,
    HelloAgentsLLM,
    MinimalAgent,
    PlanAndExecuteAgent,
    ReActAgent,
    RoutedAgent,
    RunCancelled,
)
from minimal_agents.contracts.messages import LLMResponse
from minimal_agents.contracts.model import Retrying, TextDelta
from tests.support.ways import OwnBlocking

KINDS = [MinimalAgent, ReActAgent, PlanAndExecuteAgent, ChecklistAgent, RoutedAgent, OwnBlocking]


class Stalling(HelloAgentsLLM):
    """Its first reply stops in the middle. Later ones end at once."""

    name = "stalling"

    def __init__(self):
        super().__init__(model="m")
        self.requests, self.stalled = [], asyncio.Event()

    def _model(self):
        return self

    async def window(self):
        return None

    async def respond(self, request, emit):
        self.requests.append(" | ".join(message.content for message in request.messages))
        if len(self.requests) == 1:
            for delta in (TextDelta("A false start"), Retrying("cut"), TextDelta("Oolong is")):
                emit(delta)
            self.stalled.set()
            await asyncio.sleep(60)
        return LLMResponse('{"passed": true}')

    def saw_the_stopped_turn(self):
        seen = [text for text in self.requests[1:] if "Which tea?" in text and "Oolong is" in text]
        return bool(seen) and not any("false start" in text for text in self.requests)


@pytest.mark.parametrize("how", ["cancel", "fork", "cancel and fork"])
@pytest.mark.parametrize("kind", KINDS)
async def test_the_next_message_reaches_a_model_that_knows_the_question(kind, how):
    llm = Stalling()
    following = session = kind("a", llm).session()
    sending = asyncio.ensure_future(session.send("Which tea?"))
    await llm.stalled.wait()
    if how == "fork":
        following = session.fork()
    session.cancel()
    await sending
    if how == "cancel and fork":
        following = session.fork()
    assert (await following.send("Go on.")).status == "done"
    assert llm.saw_the_stopped_turn()


def test_agent_run_keeps_a_stopped_turn_too():
    agent = MinimalAgent("a", llm := Stalling())
    llm.stalled.set = lambda: agent._own_session.cancel()
    with pytest.raises(RunCancelled):
        agent.run("Which tea?")
    agent.run("Go on.")
    assert llm.saw_the_stopped_turn()
    assert [turn.content for turn in agent.history][::2] == ["Which tea?", "Go on."]
