"""One agent for each way of working. Each pays twice, and the second payment needs approval."""

import json

from minimal_agents import (
    AgentBase,
    ChecklistAgent,
    MinimalAgent,
    PlanAndExecuteAgent,
    ReActAgent,
    RoutedAgent,
    ScriptedLLMBackend,
    tool,
)
from minimal_agents.skills import Skill
from tests.support.scripts import call, calls

PAY, WIRE, LOOK = call("pay", cents=1), call("wire", cents=2), call("look")
PASSED = '{"passed": true, "feedback": ""}'


def bank(ledger):
    def pay(cents: int) -> str:
        ledger.append(cents)
        return "paid"

    look = tool(lambda: "100", name="look", risk="read")
    return [pay, tool(pay, name="wire", confirm=True), look]


class OwnAsync(AgentBase):
    async def solve(self, run, task):
        cents = await run.record("cents", lambda: 1)
        await run.parallel(run.child("a").call("pay", {"cents": cents}), run.child("b").loop(task))
        return await run.ask("Sum up") if await run.human("Sum up?") else "no"


class OwnBlocking(AgentBase):
    def run(self, input_text, *, skill=None, skill_args="", **options):
        messages = self._build_messages(input_text, self._resolve_skill_context(skill, skill_args))
        while True:
            reply = self.llm.complete(messages, self.tool_registry.to_openai_tools(), **options)
            if not reply.tool_calls:
                self._save_turn(input_text, reply.content)
                return reply.content
            asked = [
                {"id": c.id, "function": {"name": c.name, "arguments": json.dumps(c.arguments)}}
                for c in reply.tool_calls
            ]
            messages.append({"role": "assistant", "content": reply.content, "tool_calls": asked})
            for c in reply.tool_calls:
                try:
                    text = self._execute_tool_call(c.name, c.arguments)
                except Exception as error:
                    text = str(error)
                messages.append({"role": "tool", "tool_call_id": c.id, "content": text})


class Nesting(AgentBase):
    def run(self, input_text):
        worker = MinimalAgent("worker", self.llm, tool_registry=self.tool_registry)
        return worker.run(input_text) + worker.run("again")


def team(tools):
    one = MinimalAgent("one", ScriptedLLMBackend([PAY, "1"]), tools=tools)
    two = OwnBlocking("two", ScriptedLLMBackend([LOOK, WIRE, "2"]), tools=tools)
    both = calls(call("one", task="pay"), call("two", task="wire"))
    return MinimalAgent("boss", ScriptedLLMBackend([both, "ok"]), tools=[one, two])


def routed(tools):
    script = ["They want to pay.", '{"cents": 1}', call("load_skill", name="abroad"), WIRE, "ok"]
    skills = [Skill("home", body="{input}", tools=["pay"]), Skill("abroad", tools=["wire"])]
    llm = ScriptedLLMBackend(script)
    return RoutedAgent("a", llm, tools=tools, skills=skills, skill_keywords={"home": ["go"]})


def playing(kind, script):
    return lambda tools: kind("a", ScriptedLLMBackend(script), tools=tools)


WAYS = {
    "minimal": playing(MinimalAgent, [calls(LOOK, LOOK, PAY, WIRE), "ok"]),
    "react": playing(
        ReActAgent, [call("Thought", reasoning="hm"), PAY, calls(WIRE, call("Finish", answer="ok"))]
    ),
    "plan": playing(PlanAndExecuteAgent, ["1. pay\n2. wire", PAY, "paid", WIRE, "wired", "ok"]),
    "checklist": playing(
        ChecklistAgent, ['{"items": ["a"]}', PAY, "x", '{"passed": false}', WIRE, "y", PASSED, "ok"]
    ),
    "routed": routed,
    "own async": playing(OwnAsync, [WIRE, "wired", "ok"]),
    "own blocking": playing(OwnBlocking, [calls(PAY, WIRE), "ok"]),
    "nested": playing(Nesting, [PAY, "o", WIRE, "k"]),
    "sub-agents": team,
}
