"""Slash commands. A function's docstring is its line in /help."""

import re
from collections.abc import Callable
from functools import partial

from ...contracts.errors import ConfigError
from ...contracts.result import Result
from ...core import Session
from ...folder.config_file import hint
from ...providers.connect import is_bare_name
from ..commands.manage import describe_rewind
from ..output import YES, one_line, print_text
from .state import Chat

_COMMAND = re.compile(r"/([\w-]+)(?:\s+(.*))?", re.DOTALL)  # so /etc/hosts is a message
_MORE = """/SKILL TEXT  use that skill
/exit        leave; so does Ctrl-D
Ctrl-C stops a turn. Alt-Enter, or \\ and Enter, starts a new line. Up recalls earlier messages."""


def _help(chat: Chat, _: str) -> None:
    """list these commands"""
    print_text("".join(f"/{name:11} {do.__doc__}\n" for name, do in _COMMANDS.items()) + _MORE)


def _skills(chat: Chat, _: str) -> None:
    """list the skills"""
    lines = [f"/{skill.name}  {one_line(skill.description, 70)}" for skill in chat.agent.skills]
    print_text("\n".join(lines) or "There are no skills.")


def _tools(chat: Chat, _: str) -> None:
    """list the tools"""
    lines = [
        f"{tool.name:18} {one_line(tool.description, 60)}" for tool in chat.agent.tool_registry
    ]
    print_text("\n".join(lines) or "There are no tools.")


def _model(chat: Chat, spec: str) -> None:
    """show the model, or change it with /model SPEC"""
    if spec:
        chat.reload(model=spec, base_url=chat.arguments.base_url if is_bare_name(spec) else None)
    chat.view.note(f"The model is {chat.agent.llm.model}.")


def _compact(chat: Chat, _: str) -> None:
    """summarise the conversation so far"""
    chat.session.compact()
    chat.view.note("The conversation will be summarised before the next request.")


def _rewind(chat: Chat, event: str) -> None:
    """undo the last turn and its file changes, or go back to event N with /rewind N"""
    if event and not event.isdecimal():
        raise ConfigError("/rewind takes an event's number, as `minimal-agents show` lists them.")
    plan = chat.session.rewind(int(event) if event else None, dry_run=True)
    print_text(describe_rewind(plan, done=False))
    try:
        agreed = chat.keyboard.line("Rewind? (y)es, (n)o: ").lower() in YES
    except EOFError:
        agreed = False
    if agreed:
        chat.session.rewind(plan.to)
    chat.view.note("Rewound." if agreed else "Nothing changed.")


def _reload(chat: Chat, _: str) -> None:
    """read config, tools, skills and servers again"""
    chat.reload()
    tools, skills = len([*chat.agent.tool_registry]), len(chat.agent.skills.list_skills())
    chat.view.note(f"Loaded {tools} tools and {skills} skills.")


def _resume(chat: Chat, _: str) -> Result | None:
    """go on with a turn that was stopped or failed"""
    return chat.turn(Session.resume)


_COMMANDS: dict[str, Callable[[Chat, str], Result | None]] = {
    command.__name__[1:]: command
    for command in (_help, _skills, _tools, _model, _compact, _rewind, _reload, _resume)
}


def names(chat: Chat) -> list[str]:
    return [f"/{name}" for name in (*_COMMANDS, "exit", *chat.agent.skills.list_skills())]


def named_in(line: str, chat: Chat) -> Callable[[], Result | None] | None:
    """The command that a line stands for. None for a message, which may call a skill."""
    if not (found := _COMMAND.fullmatch(line)):
        return None
    if command := _COMMANDS.get(found[1]):
        return partial(command, chat, found[2] or "")
    if not chat.agent.skills.get_skill(found[1]):
        raise ConfigError(f"There is no command /{found[1]}. {hint(f'/{found[1]}', names(chat))}")
    return None
