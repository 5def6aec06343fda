"""Short ways to write what a scripted model says, and to read what it was told."""

import json

from minimal_agents import AgentConfig, MinimalAgent, ScriptedLLMBackend


def call(name, /, **arguments):
    return {"tool_calls": [{"id": "c1", "name": name, "arguments": arguments}]}


def calls(*replies):
    """Several calls in one reply. They share an id, as some servers' calls do."""
    return {"tool_calls": [reply["tool_calls"][0] for reply in replies]}


def scripted(replies, tools=(), kind=MinimalAgent, store=None, **config):
    backend = ScriptedLLMBackend(replies)
    agent = kind("test", backend, tools=tools, store=store, config=AgentConfig(**config))
    return agent, backend


def results(backend, request=-1):
    """The tool results in a request, decoded."""
    messages = backend.calls[request]["messages"]
    return [json.loads(m["content"]) for m in messages if m["role"] == "tool"]


def tool_names(backend, request=-1):
    return [tool["function"]["name"] for tool in backend.calls[request]["tools"] or ()]


def of_type(session, kind):
    return [event for event in session.events() if event.type == kind]
