"""Gathers every tool that an agent's permission rules apply to, so the rules can be checked."""

import warnings
from collections.abc import Iterator, Sequence
from typing import Any

from ..blocking.adapter import overrides_run
from ..context.tool_selection import RUNTIME_TOOLS
from ..permission.policy import Policy
from ..permission.rules import Rule, why_never_matches
from ..runtime.scope import enclosing_scope
from ..skills.toolset import possible_tools
from ..tools.base import Tool
from .sub_agent import HandoffTo, SubAgent


def warn_of_rules(agent: Any, nested: bool) -> None:
    scope = enclosing_scope() if nested else None
    outer = [each.spec.policy for each in scope.agents] if scope else []
    for problem in rule_problems(agent, outer):
        warnings.warn(problem, stacklevel=1)  # one place, so Python shows each problem once


def rule_problems(agent: Any, outer: Sequence[Policy] = ()) -> list[str]:
    """Name each rule of an agent or its sub-agents that can never match, and say why.

    A sub-agent may repeat the rules of the agents above it, which also name tools that it lacks.
    So rules that are in the `outer` policies are not checked again.
    """
    problems, checked = [], {pair for policy in outer for pair in _rules_of(policy)}
    for owner in _with_sub_agents(agent, set()):
        if not (rules := [pair for pair in _rules_of(owner._policy()) if pair not in checked]):
            continue
        checked.update(rules)
        agents = list(_with_sub_agents(owner, set()))
        tools = [tool for each in agents for tool in _tools_of(each)]
        complete = not any(map(_runs_own_code, agents))
        for action, rule in rules:
            if why := why_never_matches(rule, tools, complete):
                problems.append(f"The rule {action} {rule.text} can never match: {why}")
    return problems


def _rules_of(policy: Policy) -> list[tuple[str, Rule]]:
    lists = {"deny": policy.deny, "ask": policy.ask, "allow": policy.allow}
    return [(action, rule) for action, rules in lists.items() for rule in rules]


def _with_sub_agents(agent: Any, seen: set[int]) -> Iterator[Any]:
    seen.add(id(agent))
    yield agent
    for tool in _tools_of(agent):
        if isinstance(tool, SubAgent | HandoffTo) and id(tool._agent) not in seen:
            yield from _with_sub_agents(tool._agent, seen)


def _tools_of(agent: Any) -> list[Tool]:
    """Include the tools that are switched off, and those of skills that are not active."""
    registered = map(agent.tool_registry.get_tool, agent.tool_registry.list_tools())
    return [*registered, *agent._loop_tools, *possible_tools(agent.skills), *RUNTIME_TOOLS]


def _runs_own_code(agent: Any) -> bool:
    """Whether the agent's `solve` or `run` is the user's, and so may bring tools of its own."""
    return overrides_run(type(agent)) or not agent.solve.__module__.startswith("minimal_agents.")
