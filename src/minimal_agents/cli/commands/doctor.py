"""Checks a setup from end to end, and measures how its model should call tools and use scripts."""

import time
from argparse import Namespace
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from ...agents import MinimalAgent
from ...context.tokens import estimate, estimate_tools
from ...contracts.errors import AgentError, ConfigError, ModelError
from ...contracts.messages import LLMResponse
from ...contracts.text import redact
from ...core import AgentConfig, HelloAgentsLLM
from ...core.llm import fallback_models, model_of
from ...core.rule_check import rule_problems
from ...folder import assembly
from ...folder.settings import Settings
from ...log import views
from ...providers.calling import CALLINGS
from ...providers.connect import widen
from ...runtime.budget import price_of
from ...threads import block_on
from ...tools import Tool, ToolExample, tool
from ...tools.builtin import code_tool
from ...tools.builtin.files.workspace import Workspace
from ...tools.builtin.shell.explanations import remedy
from ...tools.builtin.shell.sandbox import Sandbox
from ..loading import Parts, load
from ..output import print_json, print_text, say
from ..settings import settings_for, store_for, with_menu

# A task, the tools that it needs, and what the answer must hold.
_PROBES: tuple[tuple[str, list[str], str], ...] = (
    ("Where is parcel 4417?", ["track_parcel"], "Tromso"),
    ("Who lives in flat 12?", ["find_tenant"], "Okafor"),
    ("包裹 9052 现在在哪里？", ["track_parcel"], "Lyon"),
    ("What is the capital of Italy?", [], "Rome"),
)
_SCRIPT_PROBE = "Use a script to add up the weights of parcels 1 to 30."
_WEIGHTS = {number: number**3 % 29 + 1 for number in range(1, 31)}  # a guess cannot pass
_PROBE_SECONDS = 120
# After any other fault, the same request without tools may still work.
_WHATEVER_IS_SENT = ("auth", "unreachable", "quota", "rate_limit")


class Finding(NamedTuple):
    name: str
    status: str  # ok, warning or error
    detail: str


def run(arguments: Namespace) -> int:
    findings = []
    for finding in _examine(arguments):
        findings.append(finding._replace(detail=redact(finding.detail)))
        if not arguments.json:
            print_text("{status:8}{name}: {detail}".format(**findings[-1]._asdict()))
    if arguments.json:
        print_json([finding._asdict() for finding in findings])
    return int(any(finding.status == "error" for finding in findings))


def _examine(arguments: Namespace) -> Iterator[Finding]:
    name = "store"
    try:
        store = store_for(arguments, create=True)
        yield Finding(name, "ok", f"{len(store.sessions())} sessions")
        name = "config"
        settings, _ = with_menu(assembly.with_model(settings_for(arguments)[0], say))
        with load(settings, store) as parts:
            yield from _loaded(parts)
            specs = [made.to_spec() for made in parts.tools]
        yield _sandbox(settings)
        name = "endpoint"
        llm = _first_choice(settings)
        endpoint, usual = _first_ping(llm, settings)
        yield endpoint
        for fallback in fallback_models(assembly.llm_for(settings)):
            try:
                yield _ping(f"fallback {fallback.model}", fallback)[0]
            except AgentError as error:
                yield Finding(f"fallback {fallback.model}", "error", str(error))
    except AgentError as error:
        yield Finding(name, "error", str(error))
        return
    if settings.max_cost is not None and not price_of(settings.prices, model_of(llm).name):
        yield Finding("prices", "error", f"max_cost is set, but {llm.model} has no price")
    calling = (usual or "native") if _is_auto(settings) else str(settings.calling)
    fixed = estimate(assembly.prompt_of(settings)) + estimate_tools(specs, calling)
    yield _context(settings.context_window, block_on(model_of(llm).window()), fixed)
    yield from _callings(settings, usual)


def _first_choice(settings: Settings) -> HelloAgentsLLM:
    """Return the model as a run would load it, but without fallbacks, which hide an outage."""
    llm = assembly.llm_for(settings.overridden({"fallbacks": ()}))
    widen(model_of(llm), settings.context_window)
    return llm


def _is_auto(settings: Settings) -> bool:
    return settings.calling in (None, "auto")


def _first_ping(llm: HelloAgentsLLM, settings: Settings) -> tuple[Finding, str]:
    """Check the endpoint. Also return the calling mode that `auto` chose, or "" if none was.

    Under `auto` the request offers tools, because only then does the reply name the mode.
    """
    if _is_auto(settings):
        try:
            finding, reply = _ping("endpoint", llm, _probe_tools())
            return finding, reply.calling
        except ModelError as error:
            if error.fault in _WHATEVER_IS_SENT:
                raise
    return _ping("endpoint", llm)[0], ""


def _ping(
    name: str, llm: HelloAgentsLLM, tools: Sequence[Tool] = ()
) -> tuple[Finding, LLMResponse]:
    began = time.monotonic()
    reply = _greet(llm, tools)
    took = time.monotonic() - began
    return Finding(name, "ok", f"{reply.model or llm.model} answered in {took:.1f} s"), reply


def _greet(llm: HelloAgentsLLM, tools: Sequence[Tool], **options: Any) -> LLMResponse:
    specs = [made.to_spec().to_dict() for made in tools]
    return llm.complete([{"role": "user", "content": "Say OK."}], specs, **options)


def _loaded(parts: Parts) -> Iterator[Finding]:
    settings, tools, skills = parts.settings, parts.tools, parts.skills
    agent = assembly.build_agent(settings, tools, skills)  # which checks prices and sub-agents
    yield Finding("config", "ok", f"{len(tools.sources)} tools, {len(skills.list_skills())} skills")
    yield Finding("menu", "ok", f"{settings.menu}; --menu chooses another")
    yield from (Finding("permissions", "warning", problem) for problem in rule_problems(agent))
    faults = [*tools.errors, *assembly.faults_of_skills(settings, skills, tools)]
    unfit = assembly.unfit_skills(settings, skills, tools)
    for fault in (fault for fault in faults if fault.name not in unfit):
        yield Finding(f"{fault.name} ({fault.source})", "error", fault.error)
    for server in settings.mcp_servers:
        if count := list(tools.sources.values()).count(f"MCP server {server.name}"):
            yield Finding(f"MCP server {server.name}", "ok", f"{count} tools")


def _sandbox(settings: Settings) -> Finding:
    if not settings.sandbox:
        return Finding("sandbox", "warning", "switched off, so commands can do whatever you can")
    if obstacle := Sandbox(Workspace(settings.workspace), settings.network).obstacle:
        detail = f"{obstacle}, so every command will ask first. {remedy(obstacle)}"
        return Finding("sandbox", "warning", detail)
    return Finding("sandbox", "ok", "bubblewrap works")


def _context(given: int | None, reported: int | None, fixed: int) -> Finding:
    used = f"the system prompt and tools take about {fixed:,}"
    if not (window := given or reported):
        status, detail = "warning", f"the window is unknown (see --context-window); {used}"
    elif fixed > window // 2:
        status = "error" if fixed >= window else "warning"
        detail = f"{window:,} tokens, and {used}; use a larger window or fewer tools"
    elif reported and reported < window:
        status, detail = "warning", f"set to {window:,} tokens, but the model may have {reported:,}"
    else:
        status, detail = "ok", f"{window:,} tokens; {used}"
    return Finding("context", status, detail)


def _callings(settings: Settings, usual: str) -> Iterator[Finding]:
    """Score each calling mode, and advise one. `usual` is the choice of `auto`, if it is known."""
    scores = {}
    for calling in CALLINGS:
        llm = _first_choice(settings.overridden({"calling": calling}))
        began = time.monotonic()
        solved, failures = zip(*(block_on(_try(llm, *probe)) for probe in _PROBES), strict=True)
        scores[calling] = sum(solved)
        detail = f"{scores[calling]} of {len(_PROBES)} tasks in {time.monotonic() - began:.0f} s"
        status = "ok" if scores[calling] > 1 else "warning"  # one task needs no tool
        yield Finding(f"{calling} calls", status, "; ".join(filter(None, (detail, max(failures)))))
    if (most := max(scores.values())) <= 1:
        yield Finding("advice", "error", "this model used no tool well in any way; try another")
        return
    # Four easy tasks cannot show what a thought gains on hard ones, so a tie goes to `auto`.
    leaders = [calling for calling, score in scores.items() if score == most]
    if len(leaders) > 1 and not _is_auto(settings):
        usual = _usual_calling(settings)
    best = usual if usual in leaders else leaders[0]
    yield (scripts := block_on(_try_script(_first_choice(settings.overridden({"calling": best})))))
    code = " --code" if scripts.status == "ok" else " --no-code" * settings.code
    yield Finding("advice", "ok", f"use --calling {best}{code}")


def _usual_calling(settings: Settings) -> str:
    """Return the calling mode that `auto` chooses for this model, or "" if the model fails."""
    llm = _first_choice(settings.overridden({"calling": "auto"}))
    try:
        return _greet(llm, _probe_tools(), max_tokens=1).calling
    except AgentError:
        return ""


async def _try_script(llm: HelloAgentsLLM) -> Finding:
    """Check whether the model can solve a task of many calls with a script."""

    @tool(risk="read")
    def weigh_parcel(number: int) -> int:
        """The weight of a parcel in kilograms."""
        return _WEIGHTS[number]

    try:
        tools = [weigh_parcel, run_code := code_tool()]
    except ConfigError as error:
        return Finding("scripts", "warning", f"not tried. {error}")
    called, answer, failure = await _converse(llm, _SCRIPT_PROBE, tools)
    if run_code.name in called and str(sum(_WEIGHTS.values())) in answer:
        return Finding("scripts", "ok", "solved a task of 30 calls with a script")
    detail = "did not solve a task of 30 calls with a script"
    return Finding("scripts", "warning", "; ".join(filter(None, (detail, failure))))


async def _try(llm: HelloAgentsLLM, task: str, needs: list[str], answer: str) -> tuple[bool, str]:
    """Whether the model solved the task, and the error if the run failed."""
    called, said, failure = await _converse(llm, task, _probe_tools())
    return called == needs and answer.lower() in said.lower(), failure


async def _converse(
    llm: HelloAgentsLLM, task: str, tools: list[Tool]
) -> tuple[list[str], str, str]:
    """Return the tools that a run called, its answer if it was done, and its error if it failed."""
    config = AgentConfig(max_tool_iterations=3, max_seconds=_PROBE_SECONDS)
    session = MinimalAgent("doctor", llm, tools=tools, config=config).session()
    result = await session.send(task)
    called = [call.tool for call, _ in views.tool_calls(views.runs(session.events()))]
    answer, failure = (result.text if result.status == end else "" for end in ("done", "failed"))
    return called, answer, failure


def _probe_tools() -> list[Tool]:
    parcel = ToolExample({"number": 7}, "Find parcel 7.", "It is in Cork.", "It is in Cork.")
    tenant = ToolExample({"flat": 3}, "Whose is flat 3?", "The Lund family", "The Lund family's.")

    @tool(risk="read", examples=[parcel])
    def track_parcel(number: int) -> str:
        """Where a parcel is."""
        return {4417: "It is in Tromso.", 9052: "It is in Lyon."}.get(number, "No such parcel.")

    @tool(risk="read", examples=[tenant])
    def find_tenant(flat: int) -> str:
        """Who lives in a flat."""
        return "The Okafor family" if flat == 12 else "Nobody"

    return [track_parcel, find_tenant]
