"""The public surface, one fact a line. Run as a module, it adds new facts to surface.txt."""

import argparse
import dataclasses
import enum
import importlib
import inspect
from pathlib import Path
from typing import get_args

import msgspec

from minimal_agents import AgentBase
from minimal_agents.cli.arguments import parser, script_parser
from minimal_agents.contracts.events import AnyEvent, BackgroundCall, ListedCall, Notice
from minimal_agents.contracts.messages import Usage
from minimal_agents.contracts.model import Delta
from minimal_agents.contracts.store import SessionInfo
from minimal_agents.contracts.tools import ToolSpec
from minimal_agents.core.rewind import RewindReport
from minimal_agents.evals.cases import Case, FileChecks
from minimal_agents.folder.settings import Route, Server, Settings, SubAgent
from minimal_agents.log.views import RunView, StepView
from minimal_agents.server import app

LISTING = Path(__file__).with_name("surface.txt")
MODULES = ["", ".core", ".tools", ".tools.response", ".tools.errors", ".tools.builtin", ".skills"]
MODULES += [".events"]
MODULES += [".mcp", ".memory", ".folder", ".testing", ".server", ".telemetry", ".temporal"]
OTHERS = [
    (".core.agent_base", "AgentBase"),
    (".core.llm", "HelloAgentsLLM"),
    (".cli", "folder_main"),
]
# Public methods return these, or events hold them. Programs read their fields, and import none.
RECORDS = [BackgroundCall, ListedCall, Notice, RewindReport, RunView, SessionInfo, StepView]
RECORDS += [ToolSpec, Usage]
PROTECTED = ("_build_messages", "_resolve_skill_context", "_execute_tool_call", "_save_turn")
NOT_PROMISED = {"YAML Server: enabled"}  # it is read only because other programs write it


def exported():
    for path in MODULES:
        yield from (
            (path, name) for name in importlib.import_module(f"minimal_agents{path}").__all__
        )
    yield from OTHERS


def of_callable(name, function):
    declared = inspect.signature(function).parameters.values()
    parameters = [p for p in declared if p.name != "self" and not p.name.startswith("_")]
    starred = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
    required = [p.name for p in parameters if p.default is p.empty and p.kind not in starred]
    yield f"{'await ' * inspect.iscoroutinefunction(function)}{name}({', '.join(required)})"
    for place, p in enumerate(parameters):
        if p.name not in required:
            yield f"{name} takes {p.name}" + f" at {place}" * (p.kind == p.POSITIONAL_OR_KEYWORD)


def of_class(kind):
    name = kind.__name__
    if issubclass(kind, enum.Enum):
        yield from (f"{name}.{member.name} is {member.value}" for member in kind)
        return
    public = {name for _, name in exported()}
    bases = [b for b in kind.__bases__ if b.__name__ in public or issubclass(b, Exception)]
    yield from (f"{name} is a {base.__name__}" for base in bases)
    if issubclass(kind, msgspec.Struct):
        yield from of_callable(name, kind)
    elif inspect.isfunction(kind.__init__) and ("__init__" in vars(kind) or not bases):
        yield from of_callable(name, kind.__init__) if name != "ToolContext" else ()
    for member in set(dir(kind)).difference(*map(dir, bases)):
        if not member.startswith("_") or member in PROTECTED:
            value = getattr(kind, member)
            function = inspect.isfunction(value) or inspect.ismethod(value)
            yield from of_callable(f"{name}.{member}", value) if function else [f"{name}.{member}"]


def of_command(name, command):
    for action in command._actions:
        if isinstance(action, argparse._SubParsersAction):
            for word, inner in action.choices.items():
                yield from of_command(f"{name} {word}", inner)
            continue
        for flag in action.option_strings or [action.metavar]:
            yield from (f"{name} {flag} {choice}".strip() for choice in action.choices or [""])


def facts():
    for path, name in exported():
        value = getattr(importlib.import_module(f"minimal_agents{path}"), name)
        yield f"from minimal_agents{path} import {name}"
        if path != ".events":  # programs read these, and their fields are listed below
            yield from of_class(value) if isinstance(value, type) else of_callable(name, value)
    yield from of_command("minimal-agents", parser())
    yield from of_command("agent.py", script_parser())
    for kind in (Settings, Server, Route, SubAgent, Case, FileChecks):
        keys = {f"YAML {kind.__name__}: {field.name}" for field in dataclasses.fields(kind)}
        yield from keys - NOT_PROMISED
    for kind in RECORDS:
        yield from (f"{kind.__name__}.{name}" for name in dir(kind) if name[0] != "_")
    for kind in (*get_args(AnyEvent), *get_args(Delta)):
        yield from (f"event {kind.__struct_config__.tag}: {f}" for f in kind.__struct_fields__)
    service = app.Service(AgentBase("a", "m"))
    for route in app._operations(app.Api(service), app.OpenAIRoute(service)):
        inputs = ["", *route.options, *getattr(route.body, "__struct_fields__", ())]
        yield from (f"{route.method} {route.path} {given}".strip() for given in inputs)


def listed():
    return set(LISTING.read_text().splitlines())


if __name__ == "__main__":
    LISTING.write_text("".join(f"{fact}\n" for fact in sorted(listed() | set(facts()))))
