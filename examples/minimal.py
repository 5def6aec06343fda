"""Ask the model and run its calls. A spec such as "deepseek:deepseek-flash" can replace `llm`."""

from minimal_agents import MinimalAgent, ScriptedLLMBackend


def weather(city: str) -> str:
    """Current weather in a city."""
    return f"Rain in {city}"


llm = ScriptedLLMBackend(
    [{"tool_calls": [{"name": "weather", "arguments": {"city": "Oslo"}}]}, "Take an umbrella."]
)
print(MinimalAgent("guide", llm, tools=[weather]).run("What should I bring to Oslo?"))
