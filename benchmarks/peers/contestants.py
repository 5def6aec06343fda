"""The same agent in each framework. Each function returns one that runs it once.

Those that store their runs use the file log.db, and can also resume a session by its id.
"""

import os


def minimal_agents(url, model, tools, turns):
    from minimal_agents import AgentConfig, HelloAgentsLLM, MinimalAgent

    llm, config = HelloAgentsLLM(model, base_url=url), AgentConfig(max_tool_iterations=turns)
    agent = MinimalAgent("benchmark", llm, tools=tools, config=config, store="log.db")

    async def run(id=None, resume=False):
        session = agent.session(id)
        return (await (session.resume() if resume else session.send("Go."))).text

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


def langgraph_sqlite(url, model, tools, turns, state_schema=None):
    import aiosqlite
    from langchain.agents import create_agent
    from langchain_openai import ChatOpenAI
    from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver

    llm = ChatOpenAI(model=model, base_url=url)
    saver = AsyncSqliteSaver(aiosqlite.connect(os.path.abspath("log.db")))
    agent = create_agent(llm, tools, checkpointer=saver, state_schema=state_schema)

    async def run(id="one", resume=False):
        given = None if resume else {"messages": [("user", "Go.")]}
        config = {"recursion_limit": 3 * turns, "configurable": {"thread_id": id}}
        return (await agent.ainvoke(given, config, durability="sync"))["messages"][-1].content

    return run


def langgraph_sqlite_delta(url, model, tools, turns):
    """`DeltaChannel`, which is in beta, keeps the whole history out of most checkpoints."""
    from typing import Annotated

    from langchain.agents import AgentState
    from langgraph.channels.delta import DeltaChannel
    from langgraph.graph.message import _messages_delta_reducer

    class State(AgentState):
        messages: Annotated[list, DeltaChannel(_messages_delta_reducer)]

    return langgraph_sqlite(url, model, tools, turns, State)


def pydantic_ai_dbos(url, model, tools, turns):
    """DBOS makes each model call a step. A function tool is one only if it is declared so."""
    from dbos import DBOS, SetWorkflowID
    from pydantic_ai import Agent, UsageLimits
    from pydantic_ai.durable_exec.dbos import DBOSDurability
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    DBOS.destroy(destroy_registry=True)  # that of the warm-up
    store = f"sqlite:///{os.path.abspath('log.db')}"
    DBOS(config={"name": "benchmark", "system_database_url": store, "log_level": "ERROR"})
    llm = OpenAIChatModel(model, provider=OpenAIProvider(base_url=url))
    steps = [DBOS.step()(tool) for tool in tools]
    agent = Agent(llm, name="benchmark", tools=steps, capabilities=[DBOSDurability()])

    @DBOS.workflow()
    async def solve():
        return (await agent.run("Go.", usage_limits=UsageLimits(request_limit=turns))).output

    DBOS.launch()  # it also resumes the workflows that were cut short

    async def run(id="one", resume=False):
        if resume:
            return await (await DBOS.retrieve_workflow_async(id)).get_result()
        with SetWorkflowID(id):
            return await solve()

    return run


def bare_loop(url, model, tools, turns, level):
    """The floor. See `floor.py` for the levels."""
    import floor

    return floor.Loop(url, model, tools, level).run
