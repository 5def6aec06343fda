"""The chat's slash commands. Each function's docstring is its line in /help."""

import re
from collections.abc import Callable
from functools import partial
from typing import Any

from ...contracts.errors import ConfigError
from ...contracts.result import Result
from ...contracts.text import NO, YES
from ...core import Session
from ...core.rewind import rewind_in_detail
from ...core.session import runner_of
from ...folder.settings import hint
from ...providers.connect import is_bare_name
from ..output import one_line
from ..rewind_summary import describe_rewind
from .keyboard import ANSWER_PROMPT
from .open_chat import Chat
from .questions import TOO_EARLY

PATTERN = re.compile(r"/([\w-]+)(?:\s+(.*))?", re.DOTALL)  # so /etc/hosts is a message
_MODES = {
    "read-only": "nothing is changed",
    "ask": "changes and commands need your approval",
    "auto": "changes and commands in the workspace run without a question",
}
_MORE_HELP = {
    "/SKILL TEXT": "use that skill",
    "/exit": "leave; so does Ctrl-D",
    "!COMMAND": "run it yourself; the model sees its output with your next message",
    "@PATH": "attach a file, a folder's list or a picture; Tab completes it",
    "Enter": "send; during a turn, that steers it",
    "Alt-Enter": "start a new line; so does \\ and Enter",
    "Esc": "stop the turn; so does Ctrl-C",
    "Up, Ctrl-R": "recall earlier messages",
}


def find(chat: Chat, line: str) -> Callable[[], Result | None] | None:
    """Return the command that a line calls. A message or a skill has none."""
    if not (found := PATTERN.fullmatch(line)):
        return None
    if command := _COMMANDS.get(found[1]):
        return partial(command, chat, found[2] or "")
    if not chat.agent.skills.get_skill(found[1]):
        name = f"/{found[1]}"
        raise ConfigError(f"There is no command {name}. {hint(name, meanings(chat))}")
    return None


def meanings(chat: Chat) -> dict[str, str]:
    """Return what each command and skill does, by its name with the slash."""
    skills = {f"/{skill.name}": one_line(skill.description, 70) for skill in chat.agent.skills}
    return _own_meanings() | {"/exit": "leave"} | skills


def _own_meanings() -> dict[str, str]:
    return {f"/{name}": command.__doc__ or "" for name, command in _COMMANDS.items()}


def _load(chat: Chat, **changes: Any) -> None:
    with chat.keyboard.interruptible():  # a server may be slow to start
        chat.reload(**changes)


def _confirms(chat: Chat, question: str) -> bool:
    try:
        text, is_answer = chat.keyboard.answer(question)
    except (EOFError, KeyboardInterrupt):
        return False
    if text.lower() not in (*YES, *NO):
        chat.keyboard.put_back(text)
        return False
    if not is_answer:
        chat.view.inform(TOO_EARLY.format(text))
        return _confirms(chat, question)
    chat.echo(text, ANSWER_PROMPT)
    return text.lower() in YES


def _help(chat: Chat, _: str) -> None:
    """list these commands"""
    chat.view.table(_own_meanings() | _MORE_HELP)


def _skills(chat: Chat, _: str) -> None:
    """list the skills"""
    skills = {f"/{skill.name}": one_line(skill.description, 70) for skill in chat.agent.skills}
    chat.view.table(skills, "There are no skills.")


def _tools(chat: Chat, _: str) -> None:
    """list the tools"""
    tools = {tool.name: one_line(tool.description, 60) for tool in chat.agent.tool_registry}
    chat.view.table(tools, "There are no tools.")


def _model(chat: Chat, spec: str) -> None:
    """show the model, or change it with /model SPEC"""
    if spec:
        _load(chat, model=spec, base_url=chat.arguments.base_url if is_bare_name(spec) else None)
    chat.view.inform(f"The model is {chat.agent.llm.model}.")


def _mode(chat: Chat, mode: str) -> None:
    """show the mode, or change it to read-only, ask or auto"""
    if mode:
        if mode not in _MODES:
            raise ConfigError(f"There is no mode {mode}. {hint(mode, _MODES)}")
        if not chat.keyboard.live:
            raise ConfigError("Piped text cannot change the mode. Use --mode.")
        _load(chat, mode=mode)
    mode = chat.agent.config.mode or "ask"
    chat.view.inform(f"The mode is {mode}: {_MODES[mode]}.")


def _compact(chat: Chat, _: str) -> None:
    """summarise the conversation so far"""
    chat.session.compact()
    chat.view.inform("The conversation will be summarised before the next request.")


def _rewind(chat: Chat, event: str) -> None:
    """undo the last turn and its file changes, or go back to event N with /rewind N"""
    if event and not event.isdecimal():
        raise ConfigError("/rewind takes an event's number, as `minimal-agents show` lists them.")
    plan = rewind_in_detail(runner_of(chat.session), int(event) if event else None, dry_run=True)
    chat.view.diff(describe_rewind(plan, chat.session.id, done=False))
    if agreed := _confirms(chat, "Rewind? (y)es or (n)o"):
        chat.session.rewind(plan.report.to)
    chat.view.inform("Rewound." if agreed else "Nothing changed.")


def _reload(chat: Chat, _: str) -> None:
    """read config, tools, skills and servers again"""
    _load(chat)
    tools, skills = len([*chat.agent.tool_registry]), len(chat.agent.skills.list_skills())
    chat.view.inform(f"Loaded {tools} tools and {skills} skills.")


def _resume(chat: Chat, _: str) -> Result | None:
    """go on with a turn that was stopped or failed"""
    return chat.turn(Session.resume)


_COMMANDS: dict[str, Callable[[Chat, str], Result | None]] = {
    command.__name__[1:]: command
    for command in (_help, _skills, _tools, _model, _mode, _compact, _rewind, _reload, _resume)
}
