"""Runs whose logs are kept in golden/. Run as a module, it writes the logs that are missing.

A golden log is never written again, because it stands for the logs that users already have.
"""

import asyncio
import re
from pathlib import Path

from minimal_agents import AgentConfig, MinimalAgent, ScriptedLLMBackend, tool
from minimal_agents.skills import Skill
from minimal_agents.testing import save_recording
from minimal_agents.tools import ToolContext
from tests.support.scripts import call, calls, scripted
from tests.support.ways import LOOK, PAY, WAYS, WIRE, OwnBlocking, bank

FOLDER = Path(__file__).with_name("golden")
SIDE_BY_SIDE = {"minimal", "own async", "sub-agents"}  # their steps may finish in any order


class Reader:
    """Reads 14 long records, then wires money. It reports two tokens for five characters."""

    def complete(self, messages, tools=None):
        usage = {"prompt_tokens": len(str(messages)) * 2 // 5, "completion_tokens": 9}
        last = messages[-1]["content"]
        read = int(found[1]) if (found := re.search(r"Record (\d+)", last)) else 0
        if messages[0]["content"].startswith("Write notes"):
            reply = {"content": "Notes."}
        elif "paid" in last:
            reply = {"content": "ok"}
        else:
            reply = call("record", n=read + 1) if read < 14 else WIRE
        return reply | {"usage": usage}


def compacting(kind):
    @tool(risk="read")
    def record(n: int) -> str:
        return f"Record {n}. " + "记录 filler " * (400 if n % 5 == 0 else 25)

    config = AgentConfig(context_window=2000, max_tool_iterations=30)
    return lambda tools: kind("a", Reader(), tools=[record, *tools], config=config)


def outside_content(tools):
    @tool(risk="read", untrusted=True)
    async def browse(url: str, context: ToolContext) -> str:
        context.note("last page", url)
        return await context.ask("Summarise the page.")

    post = tool(lambda: "sent", name="post", outbound=True)
    script = [call("browse", url="a.example"), "A page.", call("post"), "ok"]
    return scripted(script, [browse, post])[0]


def typed(tools):
    script = ["", calls(call("nope"), call("pay", cents="many")), WIRE, "seven", "7"]
    return MinimalAgent("a", ScriptedLLMBackend(script), tools=tools, output_type=int)


def limited(kind):
    return lambda tools: scripted([LOOK, WIRE, PAY, "Partly."], tools, kind, max_tool_calls=2)[0]


def many_tools(tools):
    spare = [tool(lambda: "", name=f"spare_{n}", description="Idle. " * 30) for n in range(12)]
    script = [call("find_tools", query="wire"), WIRE, "ok"]
    return scripted(script, [*spare, *tools], max_menu_tokens=200)[0]


def with_skill_and_memory(tools):
    skills = [Skill("abroad", body="Use wire.", keywords=["go"], tools=["wire"])]
    llm = ScriptedLLMBackend([WIRE, "ok"])
    return MinimalAgent("a", llm, tools=tools, skills=skills, memory=True)


SCENARIOS = WAYS | {
    "compaction": compacting(MinimalAgent),
    "blocking compaction": compacting(OwnBlocking),
    "outside content": outside_content,
    "typed": typed,
    "limit": limited(MinimalAgent),
    "blocking limit": limited(OwnBlocking),
    "many tools": many_tools,
    "skill and memory": with_skill_and_memory,
}


def path_of(name):
    return FOLDER / f"{name.replace(' ', '-')}.jsonl"


async def approve_all(session, result):
    while result.pending:
        result = await session.approve()
    return result


async def play(name):
    session = SCENARIOS[name](bank([])).session("s")
    await approve_all(session, await session.send("go"))
    return session


if __name__ == "__main__":
    for name in SCENARIOS:
        if not path_of(name).exists():
            save_recording(asyncio.run(play(name)), path_of(name))
