"""Think, act, finish."""

from minimal_agents import ReActAgent, ScriptedLLMBackend
from minimal_agents.tools.builtin import CalculatorTool

llm = ScriptedLLMBackend(
    [
        {"tool_calls": [{"name": "Thought", "arguments": {"reasoning": "Multiply them."}}]},
        {"tool_calls": [{"name": "calculator", "arguments": {"expression": "12 * 18"}}]},
        {"tool_calls": [{"name": "Finish", "arguments": {"answer": "They cost 216."}}]},
    ]
)
print(ReActAgent("clerk", llm, tools=[CalculatorTool()]).run("What do 12 tins at 18 cost?"))
