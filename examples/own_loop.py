"""A way of working of your own: two drafts side by side, then a choice."""

from minimal_agents import AgentBase, Run, ScriptedLLMBackend


class BestOfTwo(AgentBase):
    async def solve(self, run: Run, task: str) -> str:
        drafts = await run.parallel(run.child("first").ask(task), run.child("second").ask(task))
        choice = await run.child("judge").ask(f"Which is best, 0 or 1? {drafts}", output_type=int)
        return drafts[choice]


llm = ScriptedLLMBackend(["The Corner Leaf", "The Corner Leaf", "1"])
print(BestOfTwo("namer", llm).run("Name a tea shop"))
