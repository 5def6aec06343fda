"""One agent as another's tool, and a typed answer."""

from pydantic import BaseModel

from minimal_agents import MinimalAgent, ScriptedLLMBackend


class Tea(BaseModel):
    name: str
    origin: str


expert = MinimalAgent("expert", ScriptedLLMBackend(["Japan."]), system_prompt="You know about tea.")
llm = ScriptedLLMBackend(
    [
        {"tool_calls": [{"name": "expert", "arguments": {"task": "Where is Sencha from?"}}]},
        '{"name": "Sencha", "origin": "Japan"}',
    ]
)
print(MinimalAgent("buyer", llm, tools=[expert], output_type=Tea).run("Describe Sencha"))
