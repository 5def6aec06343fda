"""Puts a pending question to the user."""

import re
from collections.abc import Callable, Coroutine
from dataclasses import replace
from functools import partial
from typing import Any

from ...contracts import events as ev
from ...contracts.result import Result
from ...contracts.tools import ToolError
from ...core import Session
from ...permission import shell
from ...permission.policy import command_of
from ...permission.rules import literal
from ...runtime.attempt import UNTRUSTED
from ..output import NO, is_consent
from .state import Chat

_REPLY = re.compile(r"([^\s,，:：]*)[\s,，:：]*(.*)")


def ask(chat: Chat, asked: ev.HumanAsked) -> Callable[[Session], Coroutine[Any, Any, Result]]:
    rules = _rules_for(chat, asked)
    chat.keyboard.discard_typed()
    chat.view.question(asked)
    if rules:
        chat.view.note(f"Always means, for this session: allow {', '.join(rules)}")
    words = " [words]" if asked.kind == "question" else ""
    choices = f"(y)es{words}, (n)o [reason]{', (a)lways' if rules else ''}: "
    while True:
        reply = _REPLY.match(chat.keyboard.line(choices))
        assert reply  # it matches the empty string
        word, rest = reply[1].lower(), reply[2]
        if word in NO:
            return partial(Session.deny, reason=rest, step=asked.step)
        if rules and not rest and word in ("a", "always", "总是"):
            _allow(chat, rules)
        elif not is_consent(word, rest, asked):
            continue
        return partial(Session.approve, step=asked.step, answer=rest)


def _rules_for(chat: Chat, asked: ev.HumanAsked) -> list[str]:
    """The narrowest rules that spare this question, or none if it would be asked in any case."""
    tool, config = chat.agent.tool_registry.get_tool(asked.tool), chat.agent.config
    if asked.kind != "approval" or tool is None:
        return []
    try:
        meaning = tool.meaning_of(asked.arguments)
    except ToolError:
        return []
    if (command := command_of(tool, meaning)) is not None:
        rules = [f"{tool.name}(command={literal(part)})" for part in shell.parse(command).parts]
    elif tool.zone == "files":
        rules = [f"{tool.name}(path={literal(meaning['path'])})"]
    else:
        rules = [tool.name]
    untrusted = chat.session._log.state().notes.get(UNTRUSTED, ())
    verdict = (
        replace(config, allow=[*config.allow, *rules])
        ._policy("ask")
        .judge(tool, meaning, untrusted)
    )
    return list(dict.fromkeys(rules)) if verdict.action == "allow" else []


def _allow(chat: Chat, rules: list[str]) -> None:
    chat.agent.config.allow = [*chat.agent.config.allow, *rules]
    remembered = chat.session._settings
    chat.session._settings = remembered | {"allow": [*remembered.get("allow", ()), *rules]}
