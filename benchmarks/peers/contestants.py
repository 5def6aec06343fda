"""The same agent in each framework. Each function returns one that runs it once."""

import json
import os


def minimal_agents(url, model, tools, turns):
    from minimal_agents import AgentConfig, HelloAgentsLLM, MinimalAgent

    llm, config = HelloAgentsLLM(model, base_url=url), AgentConfig(max_tool_iterations=turns)
    agent = MinimalAgent("benchmark", llm, tools=tools, config=config, store="log.db")

    async def run():
        return (await agent.session().send("Go.")).text

    return run


def minimal_agents_read_only(url, model, tools, turns):
    """A tool that is declared safe to repeat needs no sync to disk before it runs."""
    from minimal_agents import tool

    return minimal_agents(url, model, [tool(each, risk="read") for each in tools], turns)


def langgraph(url, model, tools, turns):
    from langchain.agents import create_agent
    from langchain_openai import ChatOpenAI

    agent = create_agent(ChatOpenAI(model=model, base_url=url), tools)

    async def run():
        state = await agent.ainvoke({"messages": [("user", "Go.")]}, {"recursion_limit": 3 * turns})
        return state["messages"][-1].content

    return run


def pydantic_ai(url, model, tools, turns):
    from pydantic_ai import Agent, UsageLimits
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    agent = Agent(OpenAIChatModel(model, provider=OpenAIProvider(base_url=url)), tools=tools)

    async def run():
        return (await agent.run("Go.", usage_limits=UsageLimits(request_limit=turns))).output

    return run


def openai_agents(url, model, tools, turns):
    from agents import Agent, OpenAIChatCompletionsModel, Runner, function_tool
    from openai import AsyncOpenAI

    llm = OpenAIChatCompletionsModel(model, AsyncOpenAI(base_url=url))
    agent = Agent("benchmark", model=llm, tools=[function_tool(tool) for tool in tools])

    async def run():
        return (await Runner.run(agent, "Go.", max_turns=turns)).final_output

    return run


def agno(url, model, tools, turns):
    from agno.agent import Agent
    from agno.models.openai import OpenAIChat

    agent = Agent(model=OpenAIChat(id=model, base_url=url), tools=tools, telemetry=False)

    async def run():
        return (await agent.arun("Go.", session_id=os.urandom(8).hex())).content

    return run


def bare_loop(url, model, tools, turns):
    """The floor: no streaming, validation, permission or log."""
    import aiohttp

    by_name = {tool.__name__: tool for tool in tools}
    schema = {"type": "object", "properties": {"n": {"type": "integer"}}}
    menu = [{"type": "function", "function": {"name": n, "parameters": schema}} for n in by_name]
    client = aiohttp.ClientSession()

    async def run():
        messages = [{"role": "user", "content": "Go."}]
        while True:
            body = {"model": model, "messages": messages, "tools": menu}
            async with client.post(f"{url}/chat/completions", json=body) as response:
                messages.append(reply := (await response.json())["choices"][0]["message"])
            if not reply.get("tool_calls"):
                return reply["content"]
            for call in reply["tool_calls"]:
                result = by_name[call["function"]["name"]](
                    **json.loads(call["function"]["arguments"])
                )
                messages.append({"role": "tool", "tool_call_id": call["id"], "content": result})

    return run
