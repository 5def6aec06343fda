"""Plan, run each step, summarise."""

from minimal_agents import PlanAndExecuteAgent, ScriptedLLMBackend

llm = ScriptedLLMBackend(
    [
        '{"steps": ["Choose a tea", "Say how to brew it"]}',
        "Longjing.",
        "Two minutes at 80 degrees.",
        "Brew Longjing for two minutes at 80 degrees.",
    ]
)
print(PlanAndExecuteAgent("planner", llm).run("Recommend a green tea"))
